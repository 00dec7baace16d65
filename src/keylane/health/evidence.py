"""The pure fold of a run's receipts into its evidence.

Each part keeps the greatest of what it was given, so the order of arrival does not matter, and
neither do duplicates. Where times are equal, the less reassuring receipt is the greater.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, TypeVar

from msgspec import Struct

from keylane import clock
from keylane.health.facts import F, Fact, Facts, ProgressHistory
from keylane.messages.receipts import (
    KEYLESS,
    RUNTIME,
    UNSTARTED_WAIT,
    WORKER_WAIT,
    Acknowledged,
    Awaited,
    Deliverable,
    Effect,
    Heartbeat,
    Progress,
    Receipt,
    Status,
    Wait,
)
from keylane.messages.results import ENDED
from keylane.messages.verdicts import EffectState, Remedy, RunStatus, VerdictName

T = TypeVar("T")

# With these, the largest evidence fits in one Kafka record.
MAX_EFFECTS = MAX_WAITS = 10_500
MAX_CHECKS = MAX_PARENTS = 500

_STAGE = {"queued": 0, "running": 1, "completed": 2, "cancelled": 2, "failed": 2}
_SEVERITY = {"queued": 0, "running": 0, "completed": 0, "cancelled": 1, "failed": 2}

VERIFIED, NONE, ATTEMPTED, UNKNOWN = -1, 0, 1, 2
EFFECT_CONCERN: dict[EffectState, int] = {
    "verified": VERIFIED,
    "none": NONE,
    "attempted": ATTEMPTED,
    "unknown": UNKNOWN,
}
RETRY, RECONCILE_FIRST, NO_REMEDY = 0, 1, 2
_CAUTION: dict[Remedy | None, int] = {
    "retry": RETRY,
    "reconcile_first": RECONCILE_FIRST,
    None: NO_REMEDY,
}
# A complete wait's concern is its deadline, negated: the sooner it ends, the less it reassures.
CLOSED, INCOMPLETE, TROUBLED = 0, 1, 2
DELIVERED, WAITING, REJECTED, UNWRITABLE = 0, 1, 2, 3


class EffectFact(Fact):
    target: str
    evidence: str
    caution: int = NO_REMEDY


class RecordFact(Fact):
    topic: str


class WaitFact(Fact):
    owner: str
    deadline: int
    resume_token: str
    trouble: str = ""  # of the child that it is for


class Awaiter(Struct, array_like=True, order=True, gc=False):
    """A run that awaits this one, and its wait."""

    at: datetime
    workflow_id: str
    run_id: str
    wait_id: str


class CheckFact(Fact):
    """Its concern is 1 if it failed. Without a confidence, that is below zero."""

    confidence: float
    evidence: str


class Evidence(Struct, array_like=True, gc=False):
    """All that a verdict rests on. A status's optional fields carry the time they were set."""

    latest_at: datetime | None = None
    heard_at: datetime | None = None
    status: RunStatus | None = None
    status_at: datetime | None = None
    behind: tuple[datetime, str] | None = None
    stuck_after: tuple[datetime, float] | None = None
    deadline: tuple[datetime, datetime] | None = None
    expects: tuple[datetime, tuple[str, ...]] | None = None
    heartbeat_timeout: tuple[datetime, float] | None = None
    effects: Facts[EffectFact] | None = None
    checks: Facts[CheckFact] | None = None
    progress: tuple[datetime, str, int | float | str] | None = None
    pairs: ProgressHistory | None = None
    heartbeat_at: datetime | None = None
    waits: Facts[WaitFact] | None = None
    judgements: Facts[CheckFact] | None = None
    acknowledged: tuple[datetime, VerdictName, str] | None = None
    deserted: tuple[datetime, bool] | None = None  # whether it was last found to have no worker
    unanswered: tuple[datetime, tuple[str, ...]] | None = None
    restarted_at: datetime | None = None
    resolution: tuple[datetime, tuple[bool, str]] | None = None  # whether proven, and by which run
    # The last record that it emitted to each topic, and each that was rejected.
    records: Facts[RecordFact] | None = None
    continued_in: tuple[datetime, str] | None = None
    overdue: tuple[datetime, str] | None = None  # why it should have started
    parents: dict[str, Awaiter] | None = None  # several, if it has collected their events
    outliving: Facts[WaitFact] | None = None  # the waits that stay open after its end


def fold(evidence: Evidence, receipts: Sequence[Receipt]) -> Evidence:
    """Add receipts of one run, as `read_receipt` gives them, to its evidence, in place."""
    for receipt in reversed(receipts):  # Newest first leaves the least to replace.
        at = receipt.at
        add, sender = _HANDLERS[type(receipt)]
        if type(receipt) is Wait and (receipt.wait_id, receipt.owner) == (WORKER_WAIT, RUNTIME):
            add, sender = _worker_wait, "observer"
        elif type(receipt) is Wait and receipt.trouble is not None:
            sender = "observer" if receipt.wait_id == UNSTARTED_WAIT else "bystander"
        elif type(receipt) is Wait and receipt.outlives:
            sender = "observer"
        add(evidence, receipt)
        if sender == "run" and (evidence.heard_at is None or at > evidence.heard_at):
            evidence.heard_at = at
        if sender != "bystander" and (evidence.latest_at is None or at > evidence.latest_at):
            evidence.latest_at = at
    _trim(evidence)
    return evidence


def _status(evidence: Evidence, receipt: Status) -> None:
    if receipt.restarted_at is not None:
        _restart(evidence, receipt.restarted_at)
    at, new, old = receipt.at, receipt.status, evidence.status
    is_void = evidence.restarted_at and new in ENDED and at < evidence.restarted_at
    if not is_void and (
        old is None
        or _STAGE[new] > _STAGE[old]
        or (_STAGE[new], at, _SEVERITY[new]) > (_STAGE[old], evidence.status_at, _SEVERITY[old])
    ):
        evidence.status, evidence.status_at = new, at
    if receipt.behind is not None:
        evidence.behind = _later_or_less(evidence.behind, at, receipt.behind)
    if receipt.deadline is not None:
        evidence.deadline = _later_or_less(evidence.deadline, at, receipt.deadline)
    if receipt.stuck_after is not None:
        evidence.stuck_after = _later_or_less(evidence.stuck_after, at, receipt.stuck_after)
    if receipt.heartbeat_timeout is not None:
        timeout = receipt.heartbeat_timeout
        evidence.heartbeat_timeout = _later_or_less(evidence.heartbeat_timeout, at, timeout)
    if receipt.expects is not None:
        names, known = receipt.expects, evidence.expects
        if known is None or (at, len(names), names) > (known[0], len(known[1]), known[1]):
            evidence.expects = (at, names)
    if receipt.unanswered is not None:
        evidence.unanswered = _later_or_less(evidence.unanswered, at, receipt.unanswered)
    if receipt.continued_in is not None:
        evidence.continued_in = _later_or_less(evidence.continued_in, at, receipt.continued_in)
    if receipt.overdue is not None:
        overdue = at, receipt.overdue
        evidence.overdue = max(overdue, evidence.overdue or overdue)
    if receipt.resolved_by is not None:
        resolution = (receipt.proven and bool(receipt.resolved_by), receipt.resolved_by)
        evidence.resolution = _later_or_less(evidence.resolution, at, resolution)


def _restart(evidence: Evidence, at: datetime) -> None:
    evidence.restarted_at = max(at, evidence.restarted_at or at)
    if evidence.status in ENDED and evidence.status_at and evidence.status_at < at:
        evidence.status = evidence.status_at = None


def _later_or_less(old: tuple[datetime, Any] | None, at: datetime, value: T) -> tuple[datetime, T]:
    if old is None or at > old[0] or (at == old[0] and value < old[1]):
        return (at, value)
    return old


def _heartbeat(evidence: Evidence, receipt: Heartbeat) -> None:
    if evidence.heartbeat_at is None or receipt.at > evidence.heartbeat_at:
        evidence.heartbeat_at = receipt.at


def _progress(evidence: Evidence, receipt: Progress) -> None:
    new, old = (receipt.at, receipt.milestone, receipt.value), evidence.progress
    if old is None or new[0] > old[0] or (new[0] == old[0] and repr(new) > repr(old)):
        evidence.progress = new
    if evidence.status in ENDED:
        return
    if evidence.pairs is None:
        evidence.pairs = ProgressHistory({})
    evidence.pairs.add(receipt.milestone, receipt.value, receipt.at)


def _wait(evidence: Evidence, receipt: Wait) -> None:
    owner, token = (receipt.owner or "").strip(), (receipt.resume_token or "").strip()
    deadline = clock.from_datetime(receipt.deadline) if receipt.deadline else 0
    if receipt.state == "closed":
        concern = CLOSED
    elif receipt.trouble:
        concern = TROUBLED
    else:
        concern = -deadline if owner and deadline and token else INCOMPLETE
    fact = WaitFact(receipt.at, concern, owner, deadline, token, receipt.trouble or "")
    if receipt.outlives:
        evidence.outliving = _with(evidence.outliving, receipt.wait_id, fact)
    else:
        evidence.waits = _with(evidence.waits, receipt.wait_id, fact)


def _awaited(evidence: Evidence, receipt: Awaited) -> None:
    new = Awaiter(receipt.at, receipt.parent_workflow_id, receipt.parent_run_id, receipt.wait_id)
    name, known = f"{new.run_id} {new.wait_id}", evidence.parents or {}
    known[name], evidence.parents = max(new, known.get(name, new)), known
    if len(known) > MAX_PARENTS:
        del known[min(known, key=known.__getitem__)]


def _worker_wait(evidence: Evidence, receipt: Wait) -> None:
    new = (receipt.at, receipt.state == "open")
    evidence.deserted = max(new, evidence.deserted or new)


def _effect(evidence: Evidence, receipt: Effect) -> None:
    concern = EFFECT_CONCERN[receipt.state]
    caution = _CAUTION[receipt.remedy]
    fact = EffectFact(receipt.at, concern, receipt.target, receipt.evidence or "", caution)
    evidence.effects = _with(evidence.effects, receipt.operation_id, fact)
    if receipt.delivery:
        _delivery(evidence, receipt)


def _delivery(evidence: Evidence, receipt: Effect) -> None:
    at, topic, delivery = receipt.at, receipt.target, receipt.delivery
    if delivery != "replayed":
        fact = RecordFact(at, WAITING if delivery == "waiting" else DELIVERED, topic)
        evidence.records = _with(evidence.records, f"to {topic}", fact)
    if delivery in ("rejected", "replayed"):
        rejected = UNWRITABLE if receipt.evidence == KEYLESS else REJECTED
        fact = RecordFact(at, rejected if delivery == "rejected" else DELIVERED, topic)
        evidence.records = _with(evidence.records, receipt.operation_id, fact)


def _deliverable(evidence: Evidence, receipt: Deliverable) -> None:
    confidence = -1.0 if receipt.confidence is None else receipt.confidence
    fact = CheckFact(receipt.at, 0 if receipt.passed else 1, confidence, receipt.evidence or "")
    if receipt.method == "deterministic":
        evidence.checks = _with(evidence.checks, receipt.check, fact)
    else:
        evidence.judgements = _with(evidence.judgements, receipt.check, fact)


def _with(facts: Facts[F] | None, name: str, fact: F) -> Facts[F]:
    if facts is None:
        return Facts({name: fact})
    facts.add(name, fact)
    return facts


def _acknowledged(evidence: Evidence, receipt: Acknowledged) -> None:
    new = (receipt.at, receipt.verdict, receipt.by)
    evidence.acknowledged = max(new, evidence.acknowledged or new)


# How each kind of receipt is added, and who sends it. Only the run itself ends a silence, and
# what a bystander says makes no run.
_HANDLERS: dict[type, tuple[Any, Literal["run", "observer", "bystander"]]] = {
    Status: (_status, "run"),
    Heartbeat: (_heartbeat, "run"),
    Progress: (_progress, "run"),
    Wait: (_wait, "run"),
    Effect: (_effect, "observer"),
    Deliverable: (_deliverable, "observer"),
    Acknowledged: (_acknowledged, "bystander"),
    Awaited: (_awaited, "bystander"),
}


def _trim(evidence: Evidence) -> None:
    if evidence.status in ENDED:
        evidence.pairs = None
    elif evidence.pairs:
        evidence.pairs.trim()
    if evidence.effects:
        evidence.effects.trim(MAX_EFFECTS)
    if evidence.waits:
        evidence.waits.trim(MAX_WAITS, valid_last=True)
    if evidence.outliving:
        evidence.outliving.trim(MAX_CHECKS)
    if evidence.checks:
        evidence.checks.trim(MAX_CHECKS)
    if evidence.judgements:
        evidence.judgements.trim(MAX_CHECKS)
    if evidence.records:
        evidence.records.trim(MAX_CHECKS)
