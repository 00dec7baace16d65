"""Runs as the commands and the API list them, and what acting on them answers."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

ListedStatus = Literal[
    "queued", "running", "waiting", "quarantined", "completed", "failed", "cancelled"
]


class RunRef(Struct, frozen=True):
    run_id: str
    agent_name: str


class RunSummary(RunRef, frozen=True):
    status: ListedStatus
    key: str | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    error: str | None


class QuarantinedRun(RunRef, frozen=True):
    key: str | None
    created_at: datetime
    quarantine: list[str]


class RunState(RunRef, frozen=True):
    """What decides which actions are safe for a run."""

    status: ListedStatus
    key: str | None
    quarantine: list[str] | None
    retried_as: str | None
    recovered: bool
    unknown_effects: list[dict[str, Any]]


class RunChange(RunRef, frozen=True, omit_defaults=True):
    """The run after an action. After a retry or a reopening, the linked run."""

    status: ListedStatus
    cancel_requested: bool = False
    retry_of: str | None = None


class RefusedRun(Struct, frozen=True):
    run_id: str
    error: str


class BulkChange(Struct, frozen=True):
    items: list[RunChange]
    refused: list[RefusedRun]
    more: bool  # whether a limit left others out
