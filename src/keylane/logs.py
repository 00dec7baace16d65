"""Logs go to standard error: in colour on a terminal, otherwise as one JSON line an event."""

import logging
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

import structlog
from structlog.typing import EventDict, Processor

from keylane.printable import printable
from keylane.scrubbing import ScrubbedStream, scrubber, unscrubbed

MAX_DEPTH = 8  # of a field's lists and dicts; what lies deeper is logged as text
MAX_EXCEPTIONS = 10  # of one chain or group

log = logging.getLogger("keylane")


def configure_logs(level: int = logging.INFO) -> None:
    """Lines from `logging` get the same form: a library's from warnings up, and users' from INFO.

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
                _add_run,
                *stamps,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
        )
    )
    # `journal.logs` marks the records of users' code.
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or "keylane" in vars(record))
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _log_uncaught_exceptions()


def _add_run(_logger: object, _method: str, event: EventDict) -> EventDict:
    event.update(vars(event["_record"]).get("keylane", {}))
    return event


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


def _log_uncaught_exceptions() -> None:
    """Log the type and place of what nobody catches in a task, callback, thread or finaliser.

    Python would print its message and a callback's arguments, and either may quote a payload.
    """
    earlier_hook = sys.unraisablehook

    def in_finaliser(raised: "sys.UnraisableHookArgs") -> None:
        if raised.exc_type is KeyboardInterrupt:  # a stop signal, which must not be lost
            earlier_hook(raised)
        else:
            log.error("Exception in a finaliser", exc_info=raised.exc_value)

    def in_thread(raised: threading.ExceptHookArgs) -> None:
        if raised.exc_type is not SystemExit:
            log.error("Exception in a thread", exc_info=raised.exc_value)

    sys.unraisablehook, threading.excepthook = in_finaliser, in_thread
    # Every event loop reports to `asyncio`, also one that a tool makes for itself.
    for logger in (log, logging.getLogger("asyncio"), logging.getLogger("concurrent.futures")):
        logger.addFilter(_without_values)


def _without_values(record: logging.LogRecord) -> bool:
    record.msg, record.args = re.split(r"[\n(<]", record.getMessage())[0].strip(), None
    if record.exc_info and (error := record.exc_info[1]) is not None:
        trace = "\n".join(_bare_traceback(error, []))
        record.exc_info, record.exc_text = None, trace
        vars(record)["exception"] = trace
    return True


def _bare_traceback(error: BaseException, seen: list[BaseException]) -> Iterator[str]:
    """A traceback with no message, after those of its cause and of a group's members."""
    if len(seen) >= MAX_EXCEPTIONS or any(error is each for each in seen):
        return
    seen.append(error)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    context = None if error.__suppress_context__ else error.__context__
    for earlier in (error.__cause__, context, *members):
        if earlier is not None:
            yield from _bare_traceback(earlier, seen)
    frames = "".join(traceback.format_tb(error.__traceback__))
    yield f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
