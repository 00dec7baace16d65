"""Looking at code that is running, and interrupting it."""

import ctypes
import gc
import sys
import threading
import traceback
from traceback import FrameSummary
from types import FrameType

from keylane.journal.logs import in_project

_DEBUGGERS = ("/bdb.py", "/pydevd.py")


def current() -> dict[int, FrameType]:
    """Each thread's frame. Python 3.11 may collect garbage while it has the threads locked for
    this, and a finalizer that lets one start or end then freezes the process.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def files_of(frame: FrameType | None) -> list[str]:
    """Innermost first."""
    return [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)] if frame else []


def in_debugger(frame: FrameType | None) -> bool:
    return any(file.endswith(_DEBUGGERS) for file in files_of(frame))


def runs_project(frame: FrameType | None) -> bool:
    return any(map(in_project, files_of(frame)))


def users_frames(frame: FrameType) -> list[FrameSummary]:
    """From the project's first on, if it has one. This reads no file, so it keeps the GIL."""
    places = ((each.f_code, line) for each, line in reversed([*traceback.walk_stack(frame)]))
    frames = [FrameSummary(c.co_filename, line, c.co_name, lookup_line=False) for c, line in places]
    return frames[next((n for n, each in enumerate(frames) if in_project(each.filename)), 0) :]


def threads_in_project() -> set[int]:
    """Those that run the project's code, or are timers."""
    timers = {each.ident or 0 for each in threading.enumerate() if type(each) is threading.Timer}
    return timers | {id for id, frame in current().items() if runs_project(frame)}


def raise_in(thread: int, error: type[BaseException]) -> None:
    """At the next Python code that the thread runs."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
