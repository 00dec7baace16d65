"""Logs the exceptions that nobody catches: in a task, a callback, a thread or a finaliser.

Python would print their messages and the arguments of callbacks, and either may quote a payload.
Only their types and places are logged.
"""

import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterator

MAX_EXCEPTIONS = 10  # of one chain or group

log = logging.getLogger("keylane")


def log_uncaught_exceptions() -> None:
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
        trace = "\n".join(_outline(error, []))
        record.exc_info, record.exc_text = None, trace
        vars(record)["exception"] = trace
    return True


def _outline(error: BaseException, seen: list[BaseException]) -> Iterator[str]:
    """A traceback with no message, after those of its cause and of a group's members."""
    if len(seen) >= MAX_EXCEPTIONS or any(error is each for each in seen):
        return
    seen.append(error)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    context = None if error.__suppress_context__ else error.__context__
    for earlier in (error.__cause__, context, *members):
        if earlier is not None:
            yield from _outline(earlier, seen)
    frames = "".join(traceback.format_tb(error.__traceback__))
    yield f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
