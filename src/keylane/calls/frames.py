"""Looking at code that is running, and interrupting it."""

import ctypes
import traceback
from pathlib import PurePath
from types import FrameType

from keylane.journal.failures import stack_of
from keylane.journal.logs import in_project

_DEBUGGERS = ("bdb", "pydevd")


def files_of(frame: FrameType | None) -> list[str]:
    """Innermost first."""
    return [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)] if frame else []


def in_debugger(frame: FrameType | None) -> bool:
    return any(PurePath(file).stem in _DEBUGGERS for file in files_of(frame))


def runs_project(frame: FrameType | None) -> bool:
    return any(map(in_project, files_of(frame)))


def users_stack(frame: FrameType) -> str:
    """From the project's first frame on, if it has one."""
    frames = traceback.extract_stack(frame)
    first = next((n for n, each in enumerate(frames) if in_project(each.filename)), 0)
    return stack_of(frames[first:])


def raise_in(thread: int, error: type[BaseException]) -> None:
    """At the next Python code that the thread runs."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
