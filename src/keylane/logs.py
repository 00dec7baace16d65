"""Logs go to standard error: in colour on a terminal, otherwise as one JSON line an event."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

from keylane.printable import printable


def configure_logs(level: int = logging.INFO) -> None:
    """Libraries and users' tools that use `logging` get the same form, from warnings up."""
    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    renderers: list[Processor] = (
        [_escape, structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if sys.stderr.isatty()
        else [structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, *stamps, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *stamps],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
        )
    )
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)


def _escape(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Keep escape sequences from the terminal. Only a traceback may have several lines."""
    for name, value in event.items():
        if name == "exception":
            event[name] = "\n".join(f"  {printable(line)}" for line in str(value).split("\n"))
        elif isinstance(value, str):
            event[name] = printable(value)
    return event
