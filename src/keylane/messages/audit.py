"""One run in full, as `keylane runs show` and the API give it."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from keylane.messages.results import RunUsage, Source, TokenUsage
from keylane.messages.runs import ChildStatus, ListedStatus, RunRef
from keylane.messages.standing import Hold, NotBefore, PendingRequest


class StepDetail(Struct, frozen=True):
    step: int
    kind: str
    name: str
    status: str
    attempts: int
    operation_id: str | None
    started_at: datetime
    ended_at: datetime | None
    input: Any
    output: Any
    error: str | None
    object: str | None  # whose method was called


class ConversationLine(Struct, frozen=True, kw_only=True):
    """A message, a request to a model, a model's tool call, or a guardrail's check."""

    step: int
    role: Literal["user", "assistant", "tool", "summary", "guardrail", "judge"]
    name: str | None = None  # of the tool or the guardrail
    status: str
    content: Any = None  # the text, or the tool's result
    arguments: Any = None
    files: list[str] = []
    error: str | None = None
    artifact: str | None = None  # the SHA-256 of the one that holds the content
    usage: TokenUsage | None = None
    at: datetime | None = None


class EffectDetail(Struct, frozen=True):
    operation_id: str | None
    target: str
    state: str
    evidence: str | None
    declared: str | None
    attempts: int
    inherited_from: str | None
    request: Any
    result: Any
    standing: Literal["in_question", "undone", "stale", "disputed"] | None


class WaitDetail(Struct, frozen=True):
    resume_token: str
    kind: str
    state: Literal["open", "closed"]
    owner: str | None
    opened_at: datetime
    deadline: datetime | None
    outcome: str | None
    decided_by: str | None
    decided_at: datetime | None
    reason: str | None
    detail: dict[str, Any] | None


class ArtifactDetail(Struct, frozen=True):
    v: Literal[1]
    run_id: str
    sha256: str
    size: int
    name: str | None


class HistoryLine(Struct, frozen=True):
    at: datetime
    event: str
    checkpoint: int | None
    worker: int | None
    detail: dict[str, Any]


class TracebackDetail(Struct, frozen=True):
    at: datetime
    step: int | None
    source: str
    text: str


class LoggedLine(Struct, frozen=True):
    at: datetime
    level: str
    run_id: str
    agent_name: str
    step: int | None
    step_name: str | None
    logger: str
    text: str


class EventDetail(Struct, frozen=True):
    run_id: Annotated[str, Meta(description="The one that its sender was given.")]
    received_at: datetime
    source: Source | None


class RunDetail(RunRef, frozen=True):
    status: ListedStatus
    key: str | None
    tenant: str | None
    priority: float
    behind: str | None
    waits_for: list[Hold]
    why_waiting: str | None
    not_before: NotBefore
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    deployment: str | None
    lease_owner: int | None
    workers: int | None  # the live ones that have its agent, until the run has ended
    checkpoint_version: int
    current_step: int | None
    quarantine: list[str] | None
    retried_as: str | None
    resolved_by: str | None
    parent_run_id: str | None
    root_run_id: Annotated[str | None, Meta(description="The first of its ancestors.")]
    children: Annotated[dict[ChildStatus, int], Meta(description="How many have each status.")]
    recovered: bool
    actions: Annotated[int, Meta(description="How many were taken on it. Give it as `seen`.")]
    pending: PendingRequest | None
    sessions: list[str]
    source: Source | None
    trace_id: Annotated[str | None, Meta(description="If its spans are exported.")]
    collected_into: Annotated[str | None, Meta(description="The run that has its event.")]
    events: Annotated[list[EventDetail], Meta(description="Those under the payload's `_events`.")]
    payload: Any
    context: dict[str, Any]
    output: Any
    error: str | None
    token_usage: RunUsage
    conversation: list[ConversationLine]
    steps: list[StepDetail]
    effects: list[EffectDetail]
    waits: list[WaitDetail]
    artifacts: list[ArtifactDetail]
    history: list[HistoryLine]
    tracebacks: list[TracebackDetail]
