"""Approvals, signals and unknown effects, as the commands and the API show them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from keylane.clock import from_datetime
from keylane.messages.results import Source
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
    defaults: Annotated[
        dict[str, Any], Meta(description="What the tool will use where `arguments` has nothing.")
    ] = {}
    key: str | None = None
    blocks: Annotated[
        bool | UnsetType,
        Meta(description="Only as false: its run goes on, and its decision starts a linked run."),
    ] = UNSET


class DecidedApproval(_Wait, frozen=True, omit_defaults=True):
    outcome: Literal["approved", "rejected", "withdrawn"]
    linked_run: Annotated[str | None, Meta(description="The run that the decision starts.")] = None


class AwaitedSignal(_Wait, frozen=True):
    name: str
    key: str | None = None


class SentSignal(Struct, frozen=True):
    run_id: str
    name: str
    awaited: bool


class KeySignal(Struct, frozen=True, kw_only=True):
    """A signal for a key."""

    signal_id: str
    agent_name: str
    key: str | None
    name: str
    state: Annotated[
        Literal["sent", "kept", "delivered", "taken", "expired", "erased"],
        Meta(description="`sent`: it is still in Kafka. `delivered`: its run has yet to read it."),
    ]
    run_id: Annotated[str | None, Meta(description="Once it is delivered or taken.")] = None
    by: str | None
    sent_at: datetime
    expires_at: Annotated[datetime | None, Meta(description="Until it is taken.")] = None
    source: Source | None = None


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
    takes_result: Annotated[
        bool, Meta(description="A step gets the result that is given, now or in a retry.")
    ] = True
    remedy: Annotated[
        Literal["retry", "reconcile_first"] | None,
        Meta(description="How a retry of its run would settle it with no person."),
    ] = None
    run_to_retry: Annotated[str | None, Meta(description="The failed run, for a `remedy`.")] = None
    attempt: Annotated[
        int | None, Meta(description="The one in doubt, from 1. Null if `question` is `stands`.")
    ] = None
    not_happened_by: Annotated[
        str | None, Meta(description="Who last said that an earlier attempt did not happen.")
    ] = None


class ResolvedEffect(RunRef, frozen=True, omit_defaults=True):
    operation_id: str
    state: Literal["verified", "none"]
    evidence: Literal["operator"]
    target: str
    warning: Annotated[str | None, Meta(description="Only if a step now gets null.")] = None
