"""The steps in which a run waits: for a time, a person or a signal."""

import asyncio
from collections.abc import Callable
from typing import Any

from keylane.clock import SECOND
from keylane.engine.large.open_steps import OpenSteps
from keylane.engine.replay import Replay
from keylane.engine.signals import taking
from keylane.engine.step import NO_PERSON, Abandoned, Step
from keylane.errors import Rejected, StepFailed, WaitTimeout
from keylane.journal import entries as e
from keylane.journal.requests import Request
from keylane.journal.values import encode, request_digest

MAX_WAIT_SECONDS = 100 * 365 * 86400
MAX_NAME_LENGTH = 200
RECHECK_SECONDS = 0.002
_ENDED_OUTSIDE = (*e.DECIDED_OUTSIDE, e.AGENT)
_NO_REQUEST = request_digest(b"null")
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

    def __init__(self, steps: OpenSteps, looking: Callable[[], bool]) -> None:
        """`looking` says whether the run is asking which of its waits are decided."""
        self._steps, self._looking = steps, looking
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
        busy = (step.state.asked.kind for step in self._steps.busy.values())
        deciding = self._looking() or any(kind in _ENDED_OUTSIDE for kind in busy)
        if self._due and (deciding or self._wake_earlier()):
            asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._release)
            return
        due, self._due = self._due, []
        for _, _, turn in sorted(due):
            turn.set_result(None)

    def _wake_earlier(self) -> bool:
        """Those that were not yet due when they looked, just before a later one found it was."""
        latest, found = max(deadline for deadline, _, _ in self._due), False
        for step in (*self._steps.busy.values(), *self._steps.due_before(latest)):
            if step.state.asked.kind == "sleep" and step.state.wait:
                wait = step.recorder.record.waits[step.state.wait]
                if not wait.decision and (wait.opened.deadline or 0) < latest:
                    step.wake()
                    found = True
        return found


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
        request: Request | None = None,
        go_on: Callable[[e.Decision], bool] | None = None,
        wording: str | None = None,
    ) -> None:
        """A deploy may not change the `request` that is decided, or else an approval's wording.

        `go_on` is asked about an approval that is not given. If it says yes, nothing is raised.
        `wording` stands for what is shown beside a `request`, and is recorded with the wait.
        """
        duration = microseconds(timeout, "timeout")
        if owner is not None:
            check_name(owner, "owner")
        encode(detail, "the request")  # refused now, where the run's code can catch it
        recorder, record = replay.recorder, replay.recorder.record
        stored = replay.upcoming()
        self.decided = replay.ask(kind, name, self._perform, request or _NO_REQUEST)
        state = stored or record.steps[-1]
        self.token = state.wait or recorder.unique(kind)
        opened = record.waits[state.wait].opened if state.wait else None
        self.deadline = opened.deadline if opened else recorder.now() + duration
        self._kind, self._name, self._owner, self._detail = kind, name, owner, detail
        self._go_on = go_on
        bare = kind == "approval" and not request
        if bare:
            wording = request_digest(encode(detail["message"], "the message"))
        self._wording = wording
        if (
            bare
            and opened
            and (opened.owner != owner or opened.wording not in (None, self._wording))
        ):
            replay.reworded = replay.reworded or (
                f"step {opened.step} was an approval with another message or owner. A migration "
                "would take its decision for the new one"
            )
        self._unread = replay.waits.take_unread

    async def _decision(self, step: Step) -> e.Decision:
        if not step.state.wait:
            if step.abandoned:
                raise Abandoned
            if step.unattended:
                raise StepFailed(NO_PERSON)
            if self._kind == "signal":
                self._detail = taking.terms_of(step.recorder.record)
            terms = self._kind, self._owner, self.deadline, self._name, self._detail
            step.recorder.open_wait(step.state, self.token, *terms, wording=self._wording)
        try:
            return await step.decision(self.token)
        except Abandoned:
            if step.cancelled:
                raise
        # The wait's row says which came first: a decision, or the code's dropping of the wait.
        step.recorder.offer(self.token, e.WITHDRAWN)
        decision = await step.stored_decision(self.token)
        if not decision or decision.outcome not in e.ACCEPTED:
            raise Abandoned
        await step.values.fetch(decision.value)
        return decision

    async def _perform(self, step: Step) -> Any:
        if not (step.state.wait or step.abandoned) and (unread := self._unread(step.state)):
            return unread
        decision = await self._decision(step)
        step.recorder.close_wait(self.token, decision)
        match decision.outcome:
            case "signalled":
                return decision.value
            case "approved":
                return {"by": decision.by, "reason": decision.reason}
            case _ if self._go_on and self._go_on(decision):
                return None
            case "rejected":
                reason = f": {decision.reason}" if decision.reason else ""
                raise Rejected(f"the approval was rejected by {decision.by}{reason}")
        expired, subject = _ON_EXPIRY[self._kind]
        raise expired(f"{subject.format(name=self._name)} did not come before its deadline")
