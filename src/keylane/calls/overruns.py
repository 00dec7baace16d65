"""Interrupts users' code that holds the worker's own loop: a workflow's, or a validator.

Someone looks at the loop's thread at intervals. Only those looks count as time, so a process that
was frozen, or kept from the GIL by another thread, accuses nobody.
"""

from traceback import FrameSummary
from types import FrameType
from typing import NamedTuple, Protocol

from keylane.calls import frames
from keylane.errors import StepFailed
from keylane.journal.failures import stack_of
from keylane.journal.logs import in_project

LOOKS_TO_UNWIND = 2  # for the `finally` blocks of code that has overrun
# An exception in these could leave a record, or a module that other runs need, half made.
_UNINTERRUPTIBLE = (
    "keylane/journal/record.py",
    "keylane/journal/recorder.py",
    "<frozen importlib._bootstrap>",
)


class Overrun(NamedTuple):
    error: str
    frames: list[FrameSummary]

    @property
    def stack(self) -> str:
        return stack_of(self.frames)


class Interrupted(BaseException):
    """Raised in a workflow that has overrun. No `except Exception` catches it."""


class DidNotYield(StepFailed):
    """Raised in any other of the project's code."""


class Replaying(Protocol):
    overrun: Overrun | None

    def stop_for(self, overrun: Overrun) -> None: ...


class Turns:
    """What the worker's loop is at. Whatever shows that it advances raises the `count`."""

    count = 0
    replaying: Replaying | None = None


turns = Turns()


def limit_for(lease: float) -> float:
    return lease / 3


def interval_for(lease: float) -> float:
    """Between two looks. With the three that notice a stall, the limit is under half a lease."""
    return min(lease / 40, 0.25)


class OverrunWatch:
    last: Overrun | None = None  # outside a workflow, where no run reports it

    def __init__(self, lease: float) -> None:
        self._limit, self.interval = limit_for(lease), interval_for(lease)
        self._count = 0
        self._looks = 0.0
        self._stack: list[FrameSummary] = []

    @property
    def stalled(self) -> float:
        """Seconds."""
        return self._looks * self.interval

    def advances(self, frame: FrameType | None, weight: float = 1) -> bool:
        """Look at the loop's thread, and say whether it is well. A look may count for less."""
        if turns.count != self._count or frames.in_debugger(frame):
            self._count, self._looks, self._stack = turns.count, 0, []
            return True
        self._looks += weight
        if frame and frames.runs_project(frame):
            self._stack = frames.users_frames(frame)
        return False

    def interruption(self, frame: FrameType | None) -> BaseException | None:
        """What to raise in that thread now, after a look at which it did not advance."""
        replaying = turns.replaying
        unwinding = replaying and replaying.overrun and self._looks >= LOOKS_TO_UNWIND
        if not self._stack or not (unwinding or self.stalled >= self._limit):
            return None
        if any(file.endswith(_UNINTERRUPTIBLE) for file in _beneath_project(frame)):
            return None
        held = f"did not yield within {self._limit:.3g} s"
        if replaying:
            advice = "Move slow or blocking work into a function, and call that with `run.call`"
            replaying.stop_for(Overrun(f"the workflow {held}. {advice}", self._stack))
        if not frames.runs_project(frame):
            return None
        if replaying:
            return Interrupted()
        self.last = Overrun(f"the project's code {held}", self._stack)
        return DidNotYield(self.last.error)


def _beneath_project(frame: FrameType | None) -> list[str]:
    """The files that the project's outermost frame has called into."""
    files = frames.files_of(frame)
    while files and not in_project(files[-1]):
        files.pop()
    return files
