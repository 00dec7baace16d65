"""A step's wait for its turn in a rate limit.

The step is parked, so its run gives up its slot and its clock stops. The store keeps the line, and
notifies a run when a place is free for it. So one stored wait covers a line of any length.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from keylane import metrics
from keylane.calls.limits import Denied, Granted, Limit, Place
from keylane.engine.step import Abandoned, Owner, Step
from keylane.journal import entries as e


class Paused(Exception):
    """The provider has asked for a pause, and the step has somewhere else to go."""


class _Line:
    """One run's steps that want one limit.

    A notification wakes them all. Once one is denied, those in line behind it need not ask.
    """

    def __init__(self) -> None:
        self._asking = asyncio.Lock()
        self._denied: tuple[e.StepState, int, int, Denied] | None = None  # with `seen`, `since`
        self.pausable = False  # as the store was last told

    async def ask(self, step: Step, limit: Limit, since: int) -> tuple[int, Granted | Denied]:
        """The answer, after the number of notifications that the run had had before it."""
        async with self._asking:
            seen, record = step.execution.notifications, step.recorder.record
            if self._denied and self.pausable == record.pausable and _valid_wait(step, limit):
                other, seen_then, earlier, denied = self._denied
                if seen_then == seen and earlier < since and _open_wait(step, other):
                    return seen, denied
            self.pausable, run_id = record.pausable, record.event.run_id
            answer = await step.host.limits.ask(limit, step.id, run_id, since, self.pausable)
            if isinstance(answer, Denied):
                self._denied = step.state, seen, since, answer
            return seen, answer


_lines: WeakKeyDictionary[Owner, dict[str, _Line]] = WeakKeyDictionary()


def is_in_line(step: Step) -> e.Opened | None:
    """Its open wait for a limit, which a deploy may since have changed or removed."""
    return _open_wait(step, step.state)


def _open_wait(step: Step, of: e.StepState) -> e.Opened | None:
    wait = step.recorder.record.waits.get(of.wait or "")
    return wait.opened if wait and wait.opened.limit and not wait.decision else None


@asynccontextmanager
async def turn(
    step: Step, limit: Limit, *, isolated: bool = False, unless_paused: bool = False
) -> AsyncIterator[None]:
    """Hold a place for one call. If that comes too late for it, it raises `NotMade`."""
    limits = step.host.limits
    try:
        granted = await _wait(step, limit, isolated, unless_paused)
    except (Abandoned, Paused):
        await limits.leave(step.id)
        _end_wait(step, e.WITHDRAWN)
        raise
    _end_wait(step, e.Decision(v=1, outcome="expired", at=granted.at))
    step.place = place = Place(limits, limit, granted)
    try:
        yield
    finally:
        step.place = None
        place.release()


async def _wait(step: Step, limit: Limit, isolated: bool, unless_paused: bool) -> Granted:
    recorder = step.recorder
    # A cancelled run has only so long to undo its work, so it goes first.
    since = 0 if step.unattended else step.state.asked.at
    line = _lines.setdefault(step.execution, defaultdict(_Line))[limit.name]
    while True:
        await step.boundary()
        if isolated:  # first, since starting a process may take longer than a place lasts
            await step.reserve_process()
        seen, answer = await line.ask(step, limit, since)
        if isinstance(answer, Granted):
            return answer
        if answer.paused and unless_paused:
            raise Paused
        if line.pausable != recorder.record.pausable:  # another step has made a call meanwhile
            continue
        if line.pausable:
            step.execution.note_pausable_wait()
        if not (wait := _valid_wait(step, limit)):
            if not is_in_line(step):
                metrics.RATE_LIMIT_WAITS.labels(recorder.record.event.agent, limit.name).inc()
            _end_wait(step, e.WITHDRAWN)
            token, words = recorder.unique("limit"), limit.words(answer.paused)
            recorder.open_wait(step.state, token, "backoff", None, answer.deadline, limit=words)
        deadline = (wait and wait.deadline) or answer.deadline
        await step.await_notification(seen, min(deadline, answer.until))


def _valid_wait(step: Step, limit: Limit) -> e.Opened | None:
    """Its open wait, if that is for this limit as it is now, and is not overdue."""
    wait, words = is_in_line(step), (limit.words(paused=True), limit.words(paused=False))
    return wait if wait and wait.limit in words and (wait.deadline or 0) > step.host.now() else None


def _end_wait(step: Step, decision: e.Decision) -> None:
    if wait := is_in_line(step):
        step.recorder.close_wait(wait.token, decision)
