"""The steps in which a run waits: for a time, a person or a signal."""

import asyncio
from typing import Any

from keylane.clock import SECOND
from keylane.engine.replay import Replay
from keylane.engine.step import Step
from keylane.errors import Rejected, WaitTimeout
from keylane.journal import entries as e
from keylane.journal.values import encode, request_digest

MAX_WAIT_SECONDS = 100 * 365 * 86400
MAX_NAME_LENGTH = 200
RECHECK_SECONDS = 0.002
# What each kind of `DecisionStep` raises at its deadline, and what the message calls it.
_ON_EXPIRY: dict[e.WaitKind, tuple[type[Exception], str]] = {
    "approval": (Rejected, "the approval"),
    "signal": (WaitTimeout, "the signal {name!r}"),
}


def microseconds(seconds: float, what: str) -> int:
    if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_WAIT_SECONDS):
        raise ValueError(f"{what} must be a number of seconds, from 0 up to 100 years")
    return int(seconds * SECOND)


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"{what} must be printable text of 1 to {MAX_NAME_LENGTH} characters")


class Sleeps:
    """Ends a run's sleeps in the order in which they would have ended had a worker been there.

    A run that resumes late finds several things due at once. Without this, the timer of an
    `asyncio.wait_for` would beat a shorter sleep, or a decision that came in time.
    """

    def __init__(self, steps: dict[int, Step]) -> None:
        self._steps = steps
        self._due: list[tuple[int, int, asyncio.Future[None]]] = []

    def ask(self, replay: Replay, seconds: float) -> asyncio.Future[Any]:
        duration = microseconds(seconds, "a sleep")

        async def sleep(step: Step) -> None:
            asked, loop = step.state.asked, step.execution.loop
            deadline = asked.at + duration
            await step.pause(step.state.wait or step.recorder.unique("sleep"), "sleep", deadline)
            if not self._due:
                loop.call_soon(self._release)
            self._due.append((deadline, asked.step, turn := loop.create_future()))
            await turn

        return replay.ask("sleep", "", sleep)

    def _release(self) -> None:
        self._due = [due for due in self._due if not due[2].cancelled()]
        busy = (step.state.asked.kind for step in self._steps.values() if step.mode == "busy")
        if self._due and any(kind in e.DECIDED_OUTSIDE for kind in busy):
            asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._release)
            return
        due, self._due = self._due, []
        for _, _, turn in sorted(due):
            turn.set_result(None)


class DecisionStep:
    """An approval or a signal. Its token and deadline are known as soon as it is asked for."""

    def __init__(
        self,
        replay: Replay,
        kind: e.WaitKind,
        name: str,
        owner: str | None,
        timeout: float,
        detail: dict[str, Any],
    ) -> None:
        duration = microseconds(timeout, "timeout")
        if owner is not None:
            check_name(owner, "owner")
        encode(detail, "the request")  # refused now, where the run's code can catch it
        recorder, record = replay.recorder, replay.recorder.record
        # A deploy may reword the detail, but may not change what is decided on: its `arguments`.
        covered = request_digest(encode(detail.get("arguments"), "the arguments"))
        stored = replay.upcoming()
        self.decided = replay.ask(kind, name, self._perform, covered)
        state = stored or record.steps[-1]
        self.token = state.wait or recorder.unique(kind)
        if not state.wait and not state.finished and not replay.divergence:
            deadline = recorder.now() + duration
            recorder.open_wait(state, self.token, kind, owner, deadline, name, detail)
        self.deadline = record.waits[state.wait].opened.deadline if state.wait else None
        self._kind, self._name = kind, name

    async def _perform(self, step: Step) -> Any:
        decision = await step.decision(self.token)
        step.recorder.close_wait(self.token, decision)
        match decision.outcome:
            case "signalled":
                return decision.value
            case "approved":
                return {"by": decision.by, "reason": decision.reason}
            case "rejected":
                reason = f": {decision.reason}" if decision.reason else ""
                raise Rejected(f"the approval was rejected by {decision.by}{reason}")
        expired, subject = _ON_EXPIRY[self._kind]
        raise expired(f"{subject.format(name=self._name)} did not come before its deadline")
