"""Runs as the commands and the API list them."""

from datetime import datetime
from typing import Literal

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
