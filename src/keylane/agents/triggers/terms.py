"""What a trigger's arguments ask for, and the answers to it."""

from contextlib import suppress
from typing import Any, NamedTuple

from keylane.clock import SECOND, to_datetime
from keylane.engine.children.links import Outcome
from keylane.engine.execution import Execution
from keylane.engine.step import Step
from keylane.engine.waits import MAX_WAIT_SECONDS
from keylane.errors import ArgumentError, StepFailed
from keylane.ids import time_of
from keylane.journal.values import decode, encode
from keylane.project.builtin.triggers import TRIGGERS, Answer

MAX_DAYS_AHEAD = 30
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Terms(NamedTuple):
    agent: str
    payload: bytes
    patience: int | None = None  # how long to wait for its end, if at all
    delay: int | None = None
    at: int | None = None

    @property
    def is_scheduled(self) -> bool:
        return self.delay is not None or self.at is not None

    async def ask(self, execution: Execution, step: Step, link: str) -> str:
        """Start the child with the next commit, or join it. Returns its run id."""
        now = step.host.now()
        due = now + self.delay if self.delay else self.at or 0
        if self.is_scheduled and not 0 < due - now <= MAX_DAYS_AHEAD * _UNITS["d"] * SECOND:
            if earlier := await step.host.child_id(link):  # its time has come since
                return earlier
            raise StepFailed(
                f"{self.agent} was not scheduled: the time must be in the future, and at most "
                f"{MAX_DAYS_AHEAD} days ahead. A unix_timestamp is in seconds, and is now "
                f"{now // SECOND}"
            )
        awaited = self.patience is not None
        return await execution.children.ask(
            step, link, self.agent, self.payload, awaited=awaited, due=due, is_new=False
        )

    def started(self, run_id: str) -> Answer:
        if not self.is_scheduled:
            return {"run_id": run_id}
        at = to_datetime(time_of(run_id)).isoformat()
        return {"run_id": run_id, "scheduled_at": at, "status": "scheduled"}


def terms_of(name: str, arguments: bytes) -> Terms:
    """Raises `StepFailed`."""
    tool = TRIGGERS[name]
    try:
        given = tool.defaults | tool.bind(decode(arguments))
    except ArgumentError as error:
        raise StepFailed(str(error)) from None
    terms = Terms(given["agent_name"], _payload(given["payload"]))
    if "delay" in given:
        return _scheduled(terms, given["delay"], given["unix_timestamp"])
    if not given["wait_for_response"]:
        return terms
    if not 0 < (seconds := given["timeout_seconds"]) <= MAX_WAIT_SECONDS:
        raise StepFailed("timeout_seconds must be above 0, and at most 100 years")
    return terms._replace(patience=_microseconds(seconds))


def _microseconds(seconds: float) -> int:
    return round(max(-MAX_WAIT_SECONDS, min(seconds, MAX_WAIT_SECONDS)) * SECOND)


def _scheduled(terms: Terms, delay: dict[str, float] | None, timestamp: float | None) -> Terms:
    if (delay is None) == (timestamp is None):
        raise StepFailed("give exactly one of delay and unix_timestamp")
    if delay is None:
        return terms._replace(at=_microseconds(timestamp or 0))
    if (
        delay.keys() - _UNITS.keys()
        or min(delay.values(), default=0) < 0
        or not any(delay.values())
    ):
        raise StepFailed('a delay has only d, h, m and s, and is positive, as {"h": 2, "m": 30} is')
    return terms._replace(delay=_microseconds(sum(_UNITS[unit] * n for unit, n in delay.items())))


def _payload(given: Any) -> bytes:
    """Text may be the JSON of an object or a list. All but an object goes under `message`."""
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            given = decode(given)
    return encode(given if isinstance(given, dict) else {"message": given}, "the payload")


async def answer_now(
    execution: Execution, link: str, run_id: str, deadline: int
) -> Answer | Outcome | None:
    """None while there is reason to wait on, and the outcome itself if that is a refusal."""
    children = execution.children
    if outcome := await children.look(link):
        if outcome.status == "refused":
            return outcome
        response = decode(execution.values.json(outcome.output))
        answer = {"run_id": outcome.run_id, "status": outcome.status, "response": response}
        return answer | {"error": outcome.error} if outcome.error else answer
    if await children.awaits_approval(link):
        return {"run_id": run_id, "status": "awaiting_approval", "response": None}
    if deadline <= execution.host.now():
        error = "It has not ended within timeout_seconds, and goes on."
        return {"run_id": run_id, "status": "timeout", "response": None, "error": error}
    return None
