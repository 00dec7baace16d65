"""Catches workflow code that does I/O, reads the clock or draws random numbers outside a step."""

import asyncio
import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from keylane.engine.replay_loop import ReplayLoop

_IO = "does I/O. Move that into a function, and use run.call"
_CLOCK = "reads the clock. Use run.now()"
_RANDOM = "draws a random value. Use run.uuid(), or do it in a step"
_FILES = "open stat lstat listdir scandir mkdir rmdir remove unlink rename replace system"

_VIOLATIONS = {
    "time.sleep": "blocks its worker. Use run.sleep",
    "posix.urandom": _RANDOM,
    **dict.fromkeys(("datetime.now", "datetime.utcnow", "date.today", "datetime.today"), _CLOCK),
    **{f"time.{name}": _CLOCK for name in ("time", "time_ns", "monotonic", "perf_counter")},
    **{f"posix.{name}": _IO for name in _FILES.split()},
    **{f"socket.{name}": _IO for name in ("connect", "send", "sendall", "sendto")},
    **dict.fromkeys(("io.open", "_io.open", "_posixsubprocess.fork_exec", "_sqlite3.connect"), _IO),
}
# What these do on the workflow's behalf is safe to do again.
_HARMLESS = ("keylane", "importlib", "_frozen_importlib", "logging", "structlog", "traceback")


@contextmanager
def watching(project: Path, found: list[str]) -> Iterator[None]:
    def see(frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or not isinstance(asyncio._get_running_loop(), ReplayLoop):
            return
        violation = _violation(function)
        if violation and (place := _place(frame, project)) and f"{place} {violation}" not in found:
            found.append(f"{place} {violation}")

    before, collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # what a collection calls would seem to be called by the workflow
    sys.setprofile(see)
    try:
        yield
    finally:
        sys.setprofile(before)
        if collecting:
            gc.enable()


def _violation(function: Any) -> str | None:
    if function.__self__ is random.random.__self__:  # type: ignore[attr-defined]
        return _RANDOM
    module = function.__module__
    return _VIOLATIONS.get(f"{module}.{function.__name__}" if module else function.__qualname__)


def _place(frame: FrameType | None, project: Path) -> str | None:
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] not in _HARMLESS:
        file = Path(frame.f_code.co_filename)
        if file.is_relative_to(project) and "site-packages" not in file.parts:
            importing = frame.f_code.co_name == "<module>"
            return None if importing else f"{file.relative_to(project)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
