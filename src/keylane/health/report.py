"""Evidence and a finding, as the public record."""

from collections.abc import Iterable
from datetime import datetime

from keylane import clock
from keylane.health.evidence import CLOSED, EFFECT_CONCERN, CheckMark, Evidence, WaitMark, fold
from keylane.health.marks import Marks
from keylane.health.rules import Finding, acknowledged_by, verdict
from keylane.messages.receipts import Receipt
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
    verdicts = []
    for (workflow_id, run_id), own in runs.items():
        evidence = fold(Evidence(), own)
        if evidence.latest_at:
            finding = verdict(evidence, now)
            by = acknowledged_by(evidence, finding)
            verdicts.append(report(workflow_id, run_id, evidence, finding, now, by))
    return verdicts


def report(
    workflow_id: str,
    run_id: str,
    evidence: Evidence,
    finding: Finding,
    at: datetime,
    acknowledged_by: str | None,
) -> Verdict:
    return Verdict(
        v=1,
        run_id=run_id,
        workflow_id=workflow_id,
        verdict=finding.verdict,
        reason=finding.reason,
        action=finding.action,
        evidence=_summary(evidence),
        at=at,
        acknowledged_by=acknowledged_by,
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
    if evidence.progress:
        summary.progress = ProgressSeen(*evidence.progress)
    if evidence.waits:
        summary.wait = _wait(*evidence.waits.latest())
    if evidence.effects:
        name, mark = evidence.effects.latest()
        state = _EFFECT_STATE[mark.concern]
        summary.effect = EffectSeen(mark.at, name, mark.target, state, mark.evidence or None)
    if evidence.checks:
        summary.deliverable = _deliverable(evidence.checks, "deterministic")
    elif evidence.judgements:
        summary.deliverable = _deliverable(evidence.judgements, "judged")
    return summary


def _wait(name: str, mark: WaitMark) -> WaitSeen:
    return WaitSeen(
        mark.at,
        name,
        "closed" if mark.concern == CLOSED else "open",
        mark.owner or None,
        clock.to_datetime(mark.deadline) if mark.deadline else None,
        mark.resume_token or None,
    )


def _deliverable(checks: Marks[CheckMark], method: Method) -> DeliverableSeen:
    name, mark = checks.latest()
    confidence = mark.confidence if mark.confidence >= 0 else None
    passed = not mark.concern
    return DeliverableSeen(mark.at, name, passed, method, confidence, mark.evidence or None)
