"""The records on the `health` topic."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

EffectState = Literal["none", "attempted", "verified", "unknown"]


class _Receipt(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", gc=False):
    v: Literal[1]
    workflow_id: str
    run_id: str
    at: datetime


class Status(_Receipt, frozen=True, kw_only=True, tag="status"):
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    behind: str | None = None
    deadline: datetime | None = None
    expects: tuple[str, ...] | None = None
    stuck_after: float | None = None
    heartbeat_timeout: float | None = None


class Heartbeat(_Receipt, frozen=True, kw_only=True, tag="heartbeat"):
    pass


class Progress(_Receipt, frozen=True, kw_only=True, tag="progress"):
    milestone: str
    value: int | float | str


class Wait(_Receipt, frozen=True, kw_only=True, tag="wait"):
    wait_id: str
    state: Literal["open", "closed"]
    owner: str | None = None
    deadline: datetime | None = None
    resume_token: str | None = None


class Effect(_Receipt, frozen=True, kw_only=True, tag="effect"):
    operation_id: str
    target: str
    state: EffectState
    evidence: str | None = None


class Deliverable(_Receipt, frozen=True, kw_only=True, tag="deliverable"):
    check: str
    passed: bool
    method: Literal["deterministic", "judged"]
    confidence: float | None = None
    evidence: str | None = None


Receipt = Status | Heartbeat | Progress | Wait | Effect | Deliverable


def receipt_key(workflow_id: str, run_id: str) -> bytes:
    """The Kafka key of a run's receipts and verdicts."""
    return f"{workflow_id}/{run_id}".encode()
