"""The steps in which a run waits: for a time, a person or a signal."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from keylane.clock import SECOND
from keylane.engine.step import Step
from keylane.errors import Rejected, WaitTimeout
from keylane.journal import entries as e
from keylane.journal.values import encode, request_digest

if TYPE_CHECKING:
    from keylane.engine.execution import Execution

MAX_WAIT_SECONDS = 100 * 365 * 86400
MAX_NAME_LENGTH = 200


def microseconds(seconds: float, what: str) -> int:
    if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_WAIT_SECONDS):
        raise ValueError(f"{what} must be a number of seconds, from 0 up to 100 years")
    return int(seconds * SECOND)


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"{what} must be printable text of 1 to {MAX_NAME_LENGTH} characters")


def sleep_step(execution: Execution, seconds: float) -> asyncio.Future[Any]:
    duration = microseconds(seconds, "a sleep")

    async def sleep(step: Step) -> None:
        token = step.state.wait or execution.replay.unique("sleep")
        deadline = step.state.asked.at + duration
        await step.pause(token, "sleep", deadline)
        await execution.due_timers.turn(step, deadline)

    return execution.replay.ask("sleep", "", sleep)


class Wait:
    """An approval or a signal. Its token and deadline are known as soon as it is asked for."""

    def __init__(
        self,
        execution: Execution,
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
        replay, record = execution.replay, execution.record
        # The message may be reworded by a deploy; what is being approved may not change.
        covered = request_digest(encode(detail.get("arguments"), "the arguments"))
        stored = replay.upcoming()
        self.decided = replay.ask(kind, name, self._perform, covered)
        state = stored or record.steps[-1]
        self.token = state.wait or replay.unique(kind)
        if not state.wait and not state.finished and not replay.divergence:
            deadline = execution.host.now() + duration
            execution.recorder.open_wait(state, self.token, kind, owner, deadline, name, detail)
        self.deadline = record.waits[state.wait].opened.deadline if state.wait else None
        self._subject = f"the signal {name!r}" if kind == "signal" else "the approval"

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
        expired = WaitTimeout if step.state.asked.kind == "signal" else Rejected
        raise expired(f"{self._subject} did not come before its deadline")
