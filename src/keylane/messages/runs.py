"""Runs as the commands and the API list them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

ListedStatus = Literal[
    "queued", "running", "waiting", "quarantined", "completed", "failed", "cancelled"
]

ChildStatus = Literal[ListedStatus, "delayed", "arriving", "refused", "removed"]


class RunRef(Struct, frozen=True):
    run_id: str
    agent_name: str


class NoResult(Struct, frozen=True):
    """The run has not ended yet."""

    run_id: str


class RunSummary(RunRef, frozen=True):
    status: ListedStatus
    key: str | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    error: str | None
    deployment: str | None = None  # the last one that ran it
    retried_as: str | None = None
    resolved_by: str | None = None  # the linked run that succeeded
    tenant: str | None = None


class ChildSummary(RunRef, frozen=True):
    """A run that another has asked for. `run_id` is the one that the parent was given."""

    status: ChildStatus
    awaited: bool  # the parent waits for it now
    key: str | None
    answered_by: str | None  # its retry, or the run that has its event. The status is that one's
    asked_at: datetime
    due_at: datetime | None  # while it is delayed
    ended_at: datetime | None
    error: str | None


class QuarantinedRun(RunRef, frozen=True):
    key: str | None
    created_at: datetime
    quarantine: list[str]
    actions: int = 0
    tenant: str | None = None


class FailureGroup(Struct, frozen=True):
    """An agent's unresolved failures whose errors differ only in ids, numbers or quoted values."""

    agent_name: str
    cause: str
    runs: int
    retried: int  # how many of them have a linked run, which has not succeeded yet
    failed_at: datetime  # the latest
    run_id: str  # the newest run
    error: str | None  # and its error


class TenantCost(Struct, frozen=True):
    """What a tenant's ended runs have asked of models."""

    tenant: str | None
    runs: int  # those that made a request
    input_tokens: int
    output_tokens: int
    cost: float  # in US dollars, without the unpriced requests
    unpriced_requests: int
