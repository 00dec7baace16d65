"""Approvals, signals and unknown effects, as the commands and the API show them."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from keylane.clock import from_datetime
from keylane.messages.runs import RunRef

NULL_RESULT = "With no result the step gets null, for good: a retry would take that null too."


class _Listed:
    __slots__ = ()
    opened_at: datetime
    resume_token: str

    @property
    def cursor(self) -> str:
        """Its place in a list, which holds after the wait itself is deleted."""
        return f"{from_datetime(self.opened_at)}-{self.resume_token}"


class _Wait(Struct, _Listed, frozen=True):
    resume_token: str
    run_id: str
    agent_name: str
    owner: str | None
    opened_at: datetime
    deadline: datetime | None


class OpenApproval(_Wait, frozen=True):
    message: str
    tool: str | None
    arguments: Any
    defaults: dict[str, Any] = {}  # that the tool will use for what `arguments` leaves out
    key: str | None = None


class DecidedApproval(_Wait, frozen=True):
    outcome: Literal["approved", "rejected"]


class AwaitedSignal(_Wait, frozen=True):
    name: str
    key: str | None = None


class SentSignal(Struct, frozen=True):
    run_id: str
    name: str
    awaited: bool


class UnknownEffect(Struct, _Listed, frozen=True):
    operation_id: str
    run_id: str
    agent_name: str
    state: Literal["unknown"]
    opened_at: datetime
    resume_token: str
    target: str
    request: Any
    error: str | None
    question: Literal["happened", "stands"] = "happened"  # the latter, of an effect in a retry
    object: str | None = None  # whose method was called
    context_fields: list[str] = []  # that the tool sets in its context
    key: str | None = None
    takes_result: bool = True  # a step gets the result that is given for it, now or in a retry


class ResolvedEffect(RunRef, frozen=True, omit_defaults=True):
    operation_id: str
    state: Literal["verified", "none"]
    evidence: Literal["operator"]
    target: str
    warning: str | None = None
