"""The verdict on a run's evidence at a moment. The first rule that applies gives it."""

from datetime import datetime, timedelta

from msgspec import Struct

from keylane import clock
from keylane.health import reasons
from keylane.health.evidence import ATTEMPTED, UNKNOWN, VERIFIED, Evidence
from keylane.messages.reading import EARLIEST
from keylane.messages.results import ENDED
from keylane.messages.verdicts import VerdictName

DEFAULT_STUCK_AFTER = 300.0
_TICK = timedelta(microseconds=1)
# Stands for the time of a receipt that never came.
_NEVER = EARLIEST - timedelta(days=200 * 365)

RECONCILE = "reconcile; do not retry"
COMPARE = "compare the evidence"


class Finding(Struct, gc=False):
    """`until` is the next moment at which time alone could change it."""

    verdict: VerdictName
    action: str
    reason: str
    until: datetime | None = None


def verdict(evidence: Evidence, now: datetime) -> Finding:
    if evidence.status in ENDED:
        return _uncertain_effect(evidence, "the run has ended") or _ended(evidence, now)
    if evidence.status == "queued" and not evidence.effects:
        return _queued(evidence)  # No limit applies, so spare the arithmetic.
    limits = _limits(evidence, now)
    silence = "the run is silent" if now >= limits.silent else None
    finding = _uncertain_effect(evidence, silence) or _live(evidence, limits, now)
    finding.until = limits.next_after(now)
    return finding


def _uncertain_effect(evidence: Evidence, nobody_reports: str | None) -> Finding | None:
    effects = evidence.effects
    if effects is None:
        return None
    unsettled = effects.open()
    if unsettled and (unknown := [name for name, state in unsettled if state == UNKNOWN]):
        return Finding("uncertain_effect", RECONCILE, reasons.unknown(effects, unknown))
    if unsettled and nobody_reports:
        reason = reasons.attempted(effects, [name for name, _ in unsettled], nobody_reports)
        return Finding("uncertain_effect", RECONCILE, reason)
    if effects.overflowed:
        return Finding("uncertain_effect", RECONCILE, "too many effects were unsettled to track")
    return None


def _ended(evidence: Evidence, now: datetime) -> Finding:
    status, checks, judgements = evidence.status, evidence.checks, evidence.judgements
    failed = checks.open() if checks else []
    all_passed = checks is not None and not failed and not checks.overflowed
    missing = _missing_checks(evidence)
    overdue = _after(evidence.status_at, _stuck_after(evidence)) if missing else None

    if status == "cancelled":
        return Finding("cancelled", "none", "the run was cancelled")
    if status == "failed" and all_passed:
        return Finding("uncertain", COMPARE, "the run failed, yet its checks passed")
    if status == "failed":
        return Finding("failed", "read the error", "the run failed")
    if checks and not all_passed:
        return Finding("false_success", "reopen", reasons.failed_checks(failed))
    if overdue and now >= overdue:
        return Finding("false_success", "reopen", reasons.missing_checks(missing, "never came"))
    if all_passed and not missing:
        return Finding("healthy_complete", "close, with the evidence", "every check passed")
    if not checks and judgements and (doubts := judgements.open()):
        return Finding("uncertain", COMPARE, reasons.doubted(judgements, doubts), overdue)
    reason = reasons.missing_checks(missing, "is awaited") if missing else reasons.UNCHECKED
    return Finding("unverified", "add or await a check", reason, overdue)


class _Limits(Struct, gc=False):
    """The first moment at which each of these holds, unless another receipt comes."""

    silent: datetime
    stalled: datetime
    late: datetime | None
    wait_over: datetime
    verified_long_ago: datetime

    def next_after(self, now: datetime) -> datetime | None:
        moments = (self.silent, self.stalled, self.late, self.wait_over, self.verified_long_ago)
        return min([moment for moment in moments if moment and moment > now], default=None)


def _live(evidence: Evidence, limits: _Limits, now: datetime) -> Finding:
    silent, stalled = now >= limits.silent, now >= limits.stalled
    late = limits.late is not None and now >= limits.late

    if evidence.status == "queued":
        return _queued(evidence)
    if evidence.waits and now < limits.wait_over:
        action = "route to the owner, or wait until the deadline"
        return Finding("waiting", action, reasons.waiting(evidence.waits, limits.wait_over))
    if silent and now < limits.verified_long_ago:
        reason = "the run is silent, yet an effect was verified recently"
        return Finding("uncertain", "check the reporting path", reason)
    if not (stalled or silent or late):
        return Finding("working", "leave it alone", "the run is making progress")
    reason = reasons.stuck(evidence, late=late, silent=silent)
    return Finding("stuck", "investigate, then one bounded recovery", reason)


def _queued(evidence: Evidence) -> Finding:
    behind = evidence.behind[1] if evidence.behind else None
    return Finding("queued", "none", f"behind run {behind}" if behind else "not started yet")


def _limits(evidence: Evidence, now: datetime) -> _Limits:
    stuck_after = _stuck_after(evidence)
    timeout = evidence.heartbeat_timeout[1] if evidence.heartbeat_timeout else stuck_after
    silent = _after(evidence.heard_at, timeout)
    verified_at, wait_over = None, _NEVER
    if evidence.effects and now >= silent:
        verified_at = evidence.effects.last_time(VERIFIED)
    if evidence.waits:
        wait_over = clock.to_datetime(-evidence.waits.least_concern())
    return _Limits(
        silent=silent,
        stalled=_after(_advanced_at(evidence), stuck_after),
        late=evidence.deadline[1] + _TICK if evidence.deadline else None,
        wait_over=wait_over,
        verified_long_ago=_after(verified_at, stuck_after),
    )


def _advanced_at(evidence: Evidence) -> datetime:
    started = evidence.status_at if evidence.status == "running" else None
    reported = evidence.pairs.advanced_at() if evidence.pairs else None
    return max(started or _NEVER, reported or _NEVER)


def _missing_checks(evidence: Evidence) -> list[str]:
    if evidence.expects is None:
        return []
    checks = evidence.checks
    return [name for name in evidence.expects[1] if not (checks and checks.has(name))]


def _stuck_after(evidence: Evidence) -> float:
    return evidence.stuck_after[1] if evidence.stuck_after else DEFAULT_STUCK_AFTER


def _after(at: datetime | None, seconds: float) -> datetime:
    """The first moment that is not within so many seconds of `at`."""
    return at + timedelta(0, seconds, 1) if at else _NEVER


def acknowledged_by(evidence: Evidence, finding: Finding) -> str | None:
    """Who acknowledged this verdict, if the receipts show that it has held ever since."""
    if evidence.acknowledged is None:
        return None
    at, seen, by = evidence.acknowledged
    if not by or seen != finding.verdict or verdict(evidence, at).verdict != seen:
        return None
    grounds = [evidence.status_at or _NEVER]
    if seen == "uncertain_effect" and evidence.effects:
        grounds = [evidence.effects.last_time(ATTEMPTED, UNKNOWN) or _NEVER]
    elif seen == "stuck" and evidence.waits:
        grounds.append(evidence.waits.latest()[1].at)
    return by if all(ground <= at for ground in grounds) else None
