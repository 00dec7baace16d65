"""Evidence and its assessment, as the public record."""

from collections.abc import Iterable
from datetime import datetime

from keylane import clock
from keylane.health import parents
from keylane.health.evidence import CLOSED, EFFECT_CONCERN, CheckFact, Evidence, WaitFact, fold
from keylane.health.facts import Facts
from keylane.health.rules import Assessment, acknowledged_by, verdict
from keylane.messages.receipts import WHILE_HEALTHY, Receipt
from keylane.messages.results import ENDED
from keylane.messages.verdicts import (
    DeliverableSeen,
    EffectSeen,
    Method,
    ProgressSeen,
    Summary,
    Verdict,
    WaitSeen,
)

_EFFECT_STATE = {concern: state for state, concern in EFFECT_CONCERN.items()}


def judge(receipts: Iterable[Receipt], now: datetime) -> list[Verdict]:
    """The verdict on every run that these receipts tell of."""
    runs: dict[tuple[str, str], list[Receipt]] = {}
    for receipt in receipts:
        runs.setdefault((receipt.workflow_id, receipt.run_id), []).append(receipt)
    family = {ids: fold(Evidence(), own) for ids, own in runs.items()}
    parents.tell_all(family, now)
    verdicts = []
    for (workflow_id, run_id), evidence in family.items():
        if evidence.latest_at:
            assessment = verdict(evidence, now)
            by = acknowledged_by(evidence, assessment)
            verdicts.append(report(workflow_id, run_id, evidence, assessment, now, by))
    return verdicts


def report(
    workflow_id: str,
    run_id: str,
    evidence: Evidence,
    assessment: Assessment,
    at: datetime,
    acknowledged_by: str | None,
) -> Verdict:
    return Verdict(
        v=1,
        run_id=run_id,
        workflow_id=workflow_id,
        verdict=assessment.verdict,
        reason=assessment.reason,
        action=assessment.action,
        evidence=_summary(evidence),
        at=at,
        acknowledged_by=acknowledged_by,
        resolved_by=assessment.resolved_by,
        continued_in=assessment.continued_in,
    )


def _summary(evidence: Evidence) -> Summary:
    summary = Summary(evidence.status or "running", evidence.status_at)
    summary.heartbeat_at = evidence.heartbeat_at
    if evidence.behind and evidence.status == "queued":
        summary.behind = evidence.behind[1]
    if evidence.deadline:
        summary.deadline = evidence.deadline[1]
    if evidence.expects:
        summary.expects = evidence.expects[1]
    if evidence.unanswered and not summary.expects:
        summary.expects = evidence.unanswered[1]
    if evidence.progress:
        summary.progress = ProgressSeen(*evidence.progress)
    if evidence.outliving and (evidence.status in ENDED or not evidence.waits):
        waits = evidence.outliving.detailed
        name = max(waits, key=lambda it: (waits[it].concern != CLOSED, waits[it], it))
        summary.wait = _wait(name, waits[name])
    elif evidence.waits:
        summary.wait = _wait(*evidence.waits.latest())
    if evidence.effects:
        name, fact = evidence.effects.latest()
        state = _EFFECT_STATE[fact.concern]
        summary.effect = EffectSeen(fact.at, name, fact.target, state, fact.evidence or None)
    if evidence.checks:
        summary.deliverable = _deliverable(evidence.checks, "deterministic")
    elif evidence.judgements:
        summary.deliverable = _deliverable(evidence.judgements, "judged")
    return summary


def _wait(name: str, fact: WaitFact) -> WaitSeen:
    deadline = clock.to_datetime(fact.deadline) if fact.deadline else None
    return WaitSeen(
        fact.at,
        name,
        "closed" if fact.concern == CLOSED else "open",
        fact.owner or None,
        None if deadline == WHILE_HEALTHY else deadline,
        fact.resume_token or None,
    )


def _deliverable(checks: Facts[CheckFact], method: Method) -> DeliverableSeen:
    name, fact = checks.latest()
    confidence = fact.confidence if fact.confidence >= 0 else None
    passed = not fact.concern
    return DeliverableSeen(fact.at, name, passed, method, confidence, fact.evidence or None)
