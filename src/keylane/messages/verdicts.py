"""The record on the `verdicts` topic, and the answer to acknowledging one."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

VerdictName = Literal[
    "uncertain_effect",
    "false_success",
    "stuck",
    "uncertain",
    "failed",
    "waiting",
    "working",
    "queued",
    "unverified",
    "cancelled",
    "healthy_complete",
]
RunStatus = Literal["queued", "running", "completed", "failed", "cancelled"]
EffectState = Literal["none", "attempted", "verified", "unknown"]
# A resolved or continued run is counted and listed as that alone, and so is an acknowledged one.
Listed = Literal[VerdictName, "resolved", "continued"]
Counted = Literal[Listed, "acknowledged"]
# How a retry settles an unknown effect: by the same idempotency key, or by asking its destination.
Remedy = Literal["retry", "reconcile_first"]
Method = Literal["deterministic", "judged"]

NEEDS_PERSON: frozenset[VerdictName] = frozenset(
    {"uncertain_effect", "false_success", "stuck", "uncertain"}
)
ACKNOWLEDGEABLE: frozenset[VerdictName] = NEEDS_PERSON | {"failed"}
NO_WORKER = "no worker is alive"  # a reason, or the start of one


class ProgressSeen(Struct, omit_defaults=True, gc=False):
    at: datetime
    milestone: str
    value: int | float | str


class WaitSeen(Struct, omit_defaults=True, gc=False):
    at: datetime
    wait_id: str
    state: Literal["open", "closed"]
    owner: str | None = None
    deadline: datetime | None = None
    resume_token: str | None = None


class EffectSeen(Struct, omit_defaults=True, gc=False):
    at: datetime
    operation_id: str
    target: str
    state: EffectState
    evidence: str | None = None


class DeliverableSeen(Struct, omit_defaults=True, gc=False):
    at: datetime
    check: str
    passed: bool
    method: Method
    confidence: float | None = None
    evidence: str | None = None


class Summary(Struct, omit_defaults=True, gc=False):
    """The run's status, and its latest receipt of each kind. What it has not sent is left out."""

    status: RunStatus
    status_at: datetime | None = None
    behind: str | None = None
    deadline: datetime | None = None
    expects: tuple[str, ...] | None = None
    heartbeat_at: datetime | None = None
    progress: ProgressSeen | None = None
    wait: WaitSeen | None = None
    effect: EffectSeen | None = None
    deliverable: DeliverableSeen | None = None


class Verdict(Struct, kw_only=True, omit_defaults=True, gc=False):
    """How a run is doing, why, and what is safe to do. `at` is when this verdict was reached."""

    v: Literal[1]
    run_id: str
    workflow_id: str
    verdict: VerdictName
    reason: str
    action: str
    evidence: Summary
    at: datetime
    acknowledged_by: str | None = None
    resolved_by: str | None = None
    continued_in: str | None = None

    @property
    def listed_as(self) -> Listed:
        if self.continued_in:
            return "continued"
        return "resolved" if self.resolved_by else self.verdict

    @property
    def needs_person(self) -> bool:
        return self.verdict in NEEDS_PERSON and not (self.acknowledged_by or self.resolved_by)


class Acknowledgement(Struct, frozen=True):
    workflow_id: str
    run_id: str
    verdict: VerdictName
    acknowledged_by: str


class BulkAcknowledgement(Struct, frozen=True):
    """`count` verdicts were acknowledged, or would be. None was reached after `until`."""

    verdict: VerdictName
    count: int
    until: datetime
    dry_run: bool
    message: str
