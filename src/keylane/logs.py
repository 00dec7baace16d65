"""Logs go to standard error: in colour on a terminal, otherwise as one JSON line an event."""

import logging
import sys
from collections.abc import Callable

import structlog
from structlog.typing import EventDict, Processor

from keylane.printable import printable
from keylane.scrubbing import ScrubbedStream, scrubber, unscrubbed
from keylane.uncaught import log_uncaught_exceptions

MAX_DEPTH = 8  # of a field's lists and dicts; what lies deeper is logged as text


def configure_logs(level: int = logging.INFO) -> None:
    """Libraries and users' tools that use `logging` get the same form, from warnings up.

    Whatever the process logs or prints from now on is scrubbed of secrets.
    """
    # Log lines are scrubbed field by field, which cannot break their JSON.
    stream = unscrubbed(sys.stderr)
    sys.stdout, sys.stderr = ScrubbedStream(sys.stdout), ScrubbedStream(sys.stderr)
    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        _scrub,
    ]
    renderers: list[Processor] = (
        [_escape, structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if stream.isatty()
        else [structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, *stamps, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.stdlib.add_logger_name,
                structlog.stdlib.ExtraAdder(["exception"]),
                *stamps,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
        )
    )
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    log_uncaught_exceptions()


def _scrub(_logger: object, _method: str, event: EventDict) -> EventDict:
    scrub = scrubber()
    for name, value in event.items():
        if name not in ("_record", "_from_structlog"):
            event[name] = _scrubbed(value, scrub, MAX_DEPTH)
    return event


def _scrubbed(value: object, scrub: Callable[[str], str], depth: int) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if depth and isinstance(value, list | tuple):
        return [_scrubbed(each, scrub, depth - 1) for each in value]
    if depth and isinstance(value, dict):
        return {scrub(str(name)): _scrubbed(each, scrub, depth - 1) for name, each in value.items()}
    return scrub(value if isinstance(value, str) else repr(value))


def _escape(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Keep escape sequences from the terminal. Only a traceback may have several lines."""
    for name, value in event.items():
        if name == "exception":
            event[name] = "\n".join(f"  {printable(line)}" for line in str(value).split("\n"))
        elif isinstance(value, str):
            event[name] = printable(value)
    return event
