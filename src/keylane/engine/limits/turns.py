"""A step's wait for its turn in a rate limit.

The step is parked, so its run gives up its slot and its clock stops. The store keeps the line, and
notifies a run when a place is free for it. So one stored wait covers a line of any length.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from keylane import metrics
from keylane.calls.limits import Granted, Limit, Place
from keylane.engine.step import Abandoned, Step
from keylane.journal import entries as e


class Paused(Exception):
    """The provider has asked for a pause, and the step has somewhere else to go."""


def is_in_line(step: Step) -> e.Opened | None:
    """Its open wait for a limit, which a deploy may since have changed or removed."""
    wait = step.recorder.record.waits.get(step.state.wait or "")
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
    host, recorder, event = step.host, step.recorder, step.recorder.record.event
    # A cancelled run has only so long to undo its work, so it goes first.
    since = 0 if step.unattended else step.state.asked.at
    while True:
        await step.boundary()
        if isolated:  # first, since starting a process may take longer than a place lasts
            await step.reserve_process()
        seen = step.execution.notifications
        answer = await host.limits.ask(limit, step.id, event.run_id, since)
        if isinstance(answer, Granted):
            return answer
        if answer.paused and unless_paused:
            raise Paused
        wait, words = is_in_line(step), limit.words(answer.paused)
        if wait and (wait.deadline or 0) > host.now() and wait.limit in _all_words(limit):
            until = min(wait.deadline or 0, answer.until)
        else:
            _end_wait(step, e.WITHDRAWN)
            token, until = recorder.unique("limit"), answer.until
            recorder.open_wait(step.state, token, "backoff", None, until, limit=words)
            if not wait:
                metrics.RATE_LIMIT_WAITS.labels(event.agent, limit.name).inc()
        await step.await_notification(seen, until)


def _all_words(limit: Limit) -> tuple[str, str]:
    return limit.words(paused=True), limit.words(paused=False)


def _end_wait(step: Step, decision: e.Decision) -> None:
    if wait := is_in_line(step):
        step.recorder.close_wait(wait.token, decision)
