"""The records on the `health` topic. Any system may write them."""

from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import unquote

from msgspec import Meta, Struct

from keylane.messages.verdicts import EffectState as EffectState
from keylane.messages.verdicts import Method, Remedy, RunStatus, VerdictName

MAX_RECEIPT_BYTES = 16 * 1024
MAX_SECONDS = 100 * 365 * 86400
# The check that a cancelled run fails if it has not taken back what it did.
COMPENSATION = "compensation"
# While this wait is open with this owner, the run is quarantined.
QUARANTINE_WAIT, QUARANTINE_OWNER = "quarantine", "operator"
# While this wait is open with this owner, no worker is alive to go on with the run.
WORKER_WAIT, RUNTIME = "worker", "keylane"
# The owner of a wait for a rate limit is this, and then that limit in words.
LIMIT_OWNER = f"{RUNTIME}, for "
# The owner of a wait for a child is this, and then the child's id. It has no deadline of its own.
CHILD_OWNER = "child run "
WHILE_HEALTHY = datetime(2200, 1, 1, tzinfo=UTC)
# This wait is open, with its trouble, while a child that the run awaits cannot start.
UNSTARTED_WAIT = "unstarted child"
# The evidence of a rejected record that its topic will never take.
KEYLESS = "it has no key, which a compacted topic needs"
# Receipts under this workflow id tell of ticks that have had no run. No agent has such a name.
SCHEDULES = "keylane.schedules"
# How the `overdue` of ticks that will never run begins.
SKIPPED = "the schedule skipped"

Delivery = Literal["waiting", "written", "rejected", "replayed"]
Id = Annotated[str, Meta(min_length=1, max_length=1000)]
Name = Annotated[str, Meta(min_length=1)]
Time = Annotated[datetime, Meta(tz=True)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class _Receipt(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", gc=False):
    v: Literal[1]
    workflow_id: Id
    run_id: Id
    at: Time


class Status(_Receipt, frozen=True, kw_only=True, tag="status"):
    """Where the run stands. An optional field holds until a later status sets it again."""

    status: RunStatus
    behind: str | None = None
    deadline: Time | None = None
    expects: tuple[Name, ...] | None = None
    stuck_after: Seconds | None = None
    heartbeat_timeout: Seconds | None = None
    unanswered: Annotated[
        tuple[Name, ...] | None, Meta(description="Checks that could not be made.")
    ] = None
    restarted_at: Annotated[
        Time | None, Meta(description="An end before this time no longer counts.")
    ] = None
    resolved_by: Annotated[
        str | None, Meta(description="The run that succeeded in this one's place. Empty for none.")
    ] = None
    proven: Annotated[bool, Meta(description="That run passed a deterministic check.")] = False
    continued_in: Annotated[
        str | None, Meta(description="The run that has taken over this cancelled run's work.")
    ] = None
    overdue: Annotated[
        str | None, Meta(description="Why a queued run should have started. Empty for no reason.")
    ] = None
    erased: Annotated[
        bool, Meta(description="Its record was erased, so only its unsettled effects are kept.")
    ] = False


class Heartbeat(_Receipt, frozen=True, kw_only=True, tag="heartbeat"):
    """The run is alive. This is not progress."""


class Progress(_Receipt, frozen=True, kw_only=True, tag="progress"):
    """It counts as progress if the run has not reported this milestone and value before."""

    milestone: str
    value: Whole | float | str


class Wait(_Receipt, frozen=True, kw_only=True, tag="wait"):
    """An open wait is valid while it has an owner, a deadline ahead and a resume token."""

    wait_id: Name
    state: Literal["open", "closed"]
    owner: str | None = None
    deadline: Time | None = None
    resume_token: str | None = None
    outlives: Annotated[
        bool,
        Meta(description="The run goes on and ends without it. Say so when closing it, too."),
    ] = False
    trouble: Annotated[
        str | None,
        Meta(description="Keylane's word on an awaited child: what is wrong. Empty for nothing."),
    ] = None


class Awaited(_Receipt, frozen=True, kw_only=True, tag="awaited"):
    """Another run has opened a wait for this one, at this very time, and is as well as it is."""

    parent_workflow_id: Id
    parent_run_id: Id
    wait_id: Name


class Effect(_Receipt, frozen=True, kw_only=True, tag="effect"):
    """What is known of one write to the outside world."""

    operation_id: Name
    target: str
    state: EffectState
    evidence: str | None = None
    remedy: Annotated[
        Remedy | None, Meta(description="How a retry of the run would settle it, if unknown.")
    ] = None
    delivery: Annotated[
        Delivery | None,
        Meta(description="Where an emitted record is. A run's records for a target go in order."),
    ] = None


class Deliverable(_Receipt, frozen=True, kw_only=True, tag="deliverable"):
    """The outcome of a check on what the run delivered."""

    check: Name
    passed: bool
    method: Method
    confidence: Annotated[float, Meta(ge=0, le=1)] | None = None
    evidence: str | None = None


class Acknowledged(_Receipt, frozen=True, kw_only=True, tag="acknowledged"):
    """A person has seen the run's verdict. That holds until the verdict changes."""

    verdict: VerdictName
    by: Name


Receipt = Status | Heartbeat | Progress | Wait | Awaited | Effect | Deliverable | Acknowledged


def receipt_key(workflow_id: str, run_id: str) -> bytes:
    """The Kafka key of a run's receipts and verdicts. Its first slash parts the two ids."""
    return f"{workflow_id.replace('%', '%25').replace('/', '%2F')}/{run_id}".encode()


def split_key(key: str) -> tuple[str, str]:
    """The workflow id and run id in a `receipt_key`."""
    workflow_id, _, run_id = key.partition("/")
    return unquote(workflow_id), run_id
