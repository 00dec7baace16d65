"""The verdict on a run's evidence at a moment. The first rule that applies gives it.

No reason holds an age, which would change with every moment.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from keylane import clock
from keylane.health.evidence import (
    ATTEMPTED,
    CLOSED,
    NO_REMEDY,
    RECONCILE_FIRST,
    REJECTED,
    RETRY,
    TROUBLED,
    UNKNOWN,
    UNWRITABLE,
    VERIFIED,
    WAITING,
    CheckFact,
    EffectFact,
    Evidence,
    WaitFact,
)
from keylane.health.facts import Facts
from keylane.messages.reading import EARLIEST
from keylane.messages.receipts import (
    CHILD_OWNER,
    COMPENSATION,
    LIMIT_OWNER,
    QUARANTINE_OWNER,
    QUARANTINE_WAIT,
    SKIPPED,
    WHILE_HEALTHY,
)
from keylane.messages.results import ENDED
from keylane.messages.verdicts import NO_WORKER, VerdictName

DEFAULT_STUCK_AFTER = 300.0
_TICK = timedelta(microseconds=1)
# Stands for the time of a receipt that never came.
_NEVER = EARLIEST - timedelta(days=200 * 365)
_AWAITING = -clock.from_datetime(WHILE_HEALTHY)  # the concern of a wait for a healthy child

COMPARE = "compare the evidence"
_SAFE_RETRIES = {
    RETRY: "retry, which is safe: the call keeps its idempotency key",
    RECONCILE_FIRST: "retry, which is safe: it reconciles first",
}


class Assessment(Struct, gc=False):
    """`until` is the next moment at which time alone could change it."""

    verdict: VerdictName
    action: str
    reason: str
    until: datetime | None = None
    resolved_by: str | None = None
    continued_in: str | None = None
    trouble: str | None = None  # of the descendant that makes it stuck


def verdict(evidence: Evidence, now: datetime) -> Assessment:
    if evidence.status in ENDED:
        doubt = _uncertain_effect(evidence, "the run has ended")
        found = doubt or _unless_resolved(evidence, _ended(evidence, now))
        found = _unless_undelivered(evidence, found, now) if evidence.records else found
        return _unless_undecided(evidence, found, now) if evidence.outliving else found
    if _deserted_at(evidence):
        stuck = Assessment("stuck", "start a worker", NO_WORKER)
        return _uncertain_effect(evidence, NO_WORKER) or stuck
    if evidence.status == "queued" and not evidence.effects:
        return _queued(evidence)  # No limit applies, so spare the arithmetic.
    limits = _limits(evidence, now)
    silence = "the run is silent" if now >= limits.silent else None
    assessment = _uncertain_effect(evidence, silence) or _live(evidence, limits, now)
    assessment.until = limits.next_after(now)
    return assessment


def _deserted_at(evidence: Evidence) -> datetime | None:
    """When it was found to have no worker, unless it has been heard from since."""
    at, deserted = evidence.deserted or (_NEVER, False)
    return at if deserted and at >= (evidence.heard_at or _NEVER) else None


def _uncertain_effect(evidence: Evidence, circumstance: str | None) -> Assessment | None:
    effects = evidence.effects
    if effects is None:
        return None
    unsettled = effects.open()
    if unsettled and (unknown := [name for name, state in unsettled if state == UNKNOWN]):
        reason = f"it is unknown whether {_name_effects(effects, unknown)} happened"
        if evidence.status == "failed" and (action := _SAFE_RETRIES.get(_caution(effects))):
            return Assessment("uncertain_effect", action, f"the run failed, and {reason}")
    elif unsettled and circumstance:
        attempted = _name_effects(effects, [name for name, _ in unsettled])
        reason = f"{circumstance}, with {attempted} attempted and not verified"
    elif effects.overflowed:
        reason = "too many effects were unsettled to track"
    else:
        return None
    return Assessment("uncertain_effect", "reconcile; do not retry", reason)


def _caution(effects: Facts[EffectFact]) -> int:
    """The most that any unsettled effect calls for."""
    if effects.overflowed:
        return NO_REMEDY
    return max(effects.detailed[name].caution if name else NO_REMEDY for name, _ in effects.open())


def _unless_resolved(evidence: Evidence, found: Assessment) -> Assessment:
    if evidence.resolution is None or found.verdict not in ("failed", "false_success", "uncertain"):
        return found
    proven, by = evidence.resolution[1]
    if by and (evidence.status == "failed" or (evidence.status == "completed" and proven)):
        return Assessment(found.verdict, "none", f"{found.reason}; resolved by run {by}", None, by)
    return found


def _unless_undelivered(evidence: Evidence, found: Assessment, now: datetime) -> Assessment:
    """A run is not well while a topic lacks one of its records. A worse verdict stands."""
    records = evidence.records
    calm = found.resolved_by or found.verdict in ("healthy_complete", "unverified", "cancelled")
    if not (records and calm and (missing := records.open())):
        return found
    worst = max(concern for _, concern in missing)
    names = {name and records.detailed[name].topic for name, it in missing if it == worst}
    topics = _name_some("topic", list(names))
    if worst == UNWRITABLE:
        reason = f"the run has ended, but {topics} rejected a record that it emitted with no key"
        return Assessment("uncertain", "dismiss the dead letter, and acknowledge", reason)
    if worst == REJECTED:
        reason = f"the run has ended, but {topics} rejected a record that it emitted"
        return Assessment("uncertain", "replay the dead letter, or acknowledge", reason)
    reason = f"the run has ended, but a record that it emitted still waits for {topics}"
    overdue = _after(records.last_time(WAITING), _stuck_after(evidence))
    if now >= overdue:
        return Assessment("uncertain", "create the topic, or allow writes to it", reason)
    if found.verdict == "healthy_complete":
        found = Assessment("unverified", "none", reason)
    found.until = min(overdue, found.until or overdue)
    return found


def _unless_undecided(evidence: Evidence, found: Assessment, now: datetime) -> Assessment:
    """A run is not well while a wait that outlives it is open. A worse verdict stands."""
    waits = evidence.outliving
    if not (waits and (found.resolved_by or found.verdict in ("healthy_complete", "unverified"))):
        return found
    if (concern := waits.least_concern()) >= CLOSED and not waits.open():
        return found
    deadline = clock.to_datetime(-concern) if concern < CLOSED else None
    overdue = _after(deadline, _stuck_after(evidence))  # whoever closes it needs a moment
    if not deadline or now >= overdue:
        reason = "the run has ended, and one of its waits is overdue or incomplete"
        return Assessment("uncertain", "start a worker, or close the wait", reason)
    waiting = _waiting(waits, deadline)
    waiting.reason = f"the run has ended, and {waiting.reason}"
    waiting.until = min(overdue, found.until or overdue)
    return waiting


def _ended(evidence: Evidence, now: datetime) -> Assessment:
    status, checks, judgements = evidence.status, evidence.checks, evidence.judgements
    failed = checks.open() if checks else []
    all_passed = checks is not None and not failed and not checks.overflowed
    missing = _unconfirmed(evidence, evidence.expects)
    unanswered = _unconfirmed(evidence, evidence.unanswered, judgements)
    judged = [name for name in missing if judgements and judgements.has(name)]
    awaited = [name for name in missing if name not in judged and name not in unanswered]
    overdue = _after(evidence.status_at, _stuck_after(evidence)) if awaited else None

    if status == "cancelled" and any(name == COMPENSATION for name, _ in failed):
        reason = "the run was cancelled, and its compensation is unfinished"
        return Assessment("uncertain", "read the error, and finish it by hand", reason)
    if status == "cancelled" and evidence.continued_in and (into := evidence.continued_in[1]):
        return Assessment("cancelled", "none", f"its work goes on in run {into}", continued_in=into)
    if status == "cancelled":
        return Assessment("cancelled", "none", "the run was cancelled")
    if status == "failed" and all_passed:
        return Assessment("uncertain", COMPARE, "the run failed, yet its checks passed")
    if status == "failed":
        return Assessment("failed", "read the error", "the run failed")
    if checks and not all_passed:
        names = _name_some("check", [name for name, _ in failed])
        return Assessment("false_success", "reopen", f"the run completed, but {names} failed")
    if overdue and now >= overdue:
        return Assessment("false_success", "reopen", _missing_reason(awaited, "never came"))
    if all_passed and not (missing or unanswered):
        return Assessment("healthy_complete", "close, with the evidence", "every check passed")
    if (judged or not checks) and judgements and (doubts := judgements.open()):
        return Assessment("uncertain", COMPARE, _doubted_reason(judgements, doubts), overdue)
    if unanswered:
        reason = f"the run completed, but {_name_some('check', unanswered)} could not be made"
        return Assessment("unverified", "check again", reason, overdue)
    unchecked = "the run completed, and no deterministic check has confirmed it"
    if checks:
        unchecked = f"the run completed, and {_name_some('check', judged)} is only a judgement"
    reason = _missing_reason(awaited, "is awaited") if awaited else unchecked
    return Assessment("unverified", "add or await a check", reason, overdue)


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


def _live(evidence: Evidence, limits: _Limits, now: datetime) -> Assessment:
    silent, stalled = now >= limits.silent, now >= limits.stalled
    late = limits.late is not None and now >= limits.late

    if evidence.status == "queued":
        return _queued(evidence)
    if evidence.waits and not _is_quarantined(evidence) and (held := _by_child(evidence.waits)):
        return held
    if evidence.waits and now < limits.wait_over:
        return _waiting(evidence.waits, limits.wait_over)
    if silent and now < limits.verified_long_ago:
        reason = "the run is silent, yet an effect was verified recently"
        return Assessment("uncertain", "check the reporting path", reason)
    if not (stalled or silent or late):
        return Assessment("working", "leave it alone", "the run is making progress")
    if _is_quarantined(evidence):
        return Assessment("stuck", "migrate, replan or abort", "the run is quarantined")
    reason = _stuck_reason(evidence, late=late, silent=silent)
    return Assessment("stuck", "investigate, then one bounded recovery", reason)


def _by_child(waits: Facts[WaitFact]) -> Assessment | None:
    """One child in trouble is enough, however well the others are."""
    named = [(it.owner, it.trouble) for it in waits.detailed.values() if it.concern == TROUBLED]
    if named:
        owner, trouble = min(named)
        own = trouble.startswith(f"run {owner.removeprefix(CHILD_OWNER)} ")
        reason = f"its child {trouble}" if own else f"its {owner} is held up, because {trouble}"
        return Assessment("stuck", "see to the run that is named", reason, trouble=trouble)
    if waits.older and waits.older.open and any(it == TROUBLED for _, it in waits.open()):
        return Assessment("stuck", "see to its children", "a child that it awaits is not healthy")
    return None


def _is_quarantined(evidence: Evidence) -> bool:
    wait = evidence.waits.detailed.get(QUARANTINE_WAIT) if evidence.waits else None
    return bool(wait and wait.concern != CLOSED and wait.owner == QUARANTINE_OWNER)


def _queued(evidence: Evidence) -> Assessment:
    if evidence.overdue and (reason := evidence.overdue[1]):
        if reason.startswith(SKIPPED):
            return Assessment("stuck", "send what is still needed, and acknowledge", reason)
        return Assessment("stuck", "check the scheduler and the workers", reason)
    behind = evidence.behind[1] if evidence.behind else None
    return Assessment("queued", "none", f"behind run {behind}" if behind else "not started yet")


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


def _unconfirmed(
    evidence: Evidence,
    named: tuple[datetime, tuple[str, ...]] | None,
    also: Facts[CheckFact] | None = None,
) -> list[str]:
    """Those of the named checks that have no deterministic result, nor one in `also`."""
    if named is None:
        return []
    known = [facts for facts in (evidence.checks, also) if facts]
    return [name for name in named[1] if not any(facts.has(name) for facts in known)]


def _stuck_after(evidence: Evidence) -> float:
    return evidence.stuck_after[1] if evidence.stuck_after else DEFAULT_STUCK_AFTER


def _after(at: datetime | None, seconds: float) -> datetime:
    """The first moment that is not within so many seconds of `at`."""
    return at + timedelta(0, seconds, 1) if at else _NEVER


def acknowledged_by(evidence: Evidence, assessment: Assessment) -> str | None:
    """Who acknowledged this verdict, if the receipts show that it has held ever since."""
    if evidence.acknowledged is None:
        return None
    at, seen, by = evidence.acknowledged
    if not by or seen != assessment.verdict or verdict(evidence, at).verdict != seen:
        return None
    times = [evidence.status_at or _NEVER]
    if seen == "uncertain_effect" and evidence.effects:
        times = [evidence.effects.last_time(ATTEMPTED, UNKNOWN) or _NEVER]
    elif seen == "stuck":
        times.append(_deserted_at(evidence) or _NEVER)
        if evidence.waits:
            times.append(evidence.waits.latest()[1].at)
    return by if all(time <= at for time in times) else None


def _name_effects(effects: Facts[EffectFact], names: Sequence[str | None]) -> str:
    described = [name and f"{name} ({effects.detailed[name].target})" for name in names]
    return _name_some("effect", described)


def _missing_reason(names: Sequence[str], outcome: str) -> str:
    return f"the run completed, but the result of promised {_name_some('check', names)} {outcome}"


def _doubted_reason(judgements: Facts[CheckFact], doubts: Sequence[tuple[str | None, int]]) -> str:
    def described(name: str) -> str:
        confidence = judgements.detailed[name].confidence
        return f"{name} (confidence {confidence:g})" if confidence >= 0 else name

    checks = _name_some("check", [name and described(name) for name, _ in doubts])
    return f"the run completed, but in a model's judgement {checks} failed"


def _waiting(waits: Facts[WaitFact], until: datetime) -> Assessment:
    if until == WHILE_HEALTHY:
        return Assessment("waiting", "none", _children_reason(waits))
    concern, action = -clock.from_datetime(until), "route to the owner, or wait until the deadline"
    for name, wait in sorted(waits.detailed.items()):
        if wait.concern != concern:
            continue
        if wait.owner.startswith(CHILD_OWNER):
            return Assessment("waiting", "none", f"its {wait.owner} has just ended")
        if wait.owner.startswith(LIMIT_OWNER):
            reason = f"a call waits for {wait.owner.removeprefix(LIMIT_OWNER)}"
            return Assessment("waiting", "none", reason)
        reason = f"wait {name} is with {wait.owner} until {_time(until)}"
        return Assessment("waiting", action, reason)
    return Assessment("waiting", action, f"a wait is open until {_time(until)}")


def _children_reason(waits: Facts[WaitFact]) -> str:
    """Of several it names none, or each one's end would be a new verdict."""
    owners = [it.owner for it in waits.detailed.values() if it.concern == _AWAITING]
    if len(owners) == 1 and not waits.older:
        return f"it awaits its {owners[0]}"
    return "it awaits its children"


def _stuck_reason(evidence: Evidence, *, late: bool, silent: bool) -> str:
    # No wait is valid, so one that is not closed is incomplete or overdue.
    for name, wait in sorted(evidence.waits.detailed.items()) if evidence.waits else ():
        if wait.concern != CLOSED:
            return _invalid_wait(name, wait)
    if late and evidence.deadline:
        return f"the run is past its deadline of {_time(evidence.deadline[1])}"
    if silent:
        return "the run is silent"
    return "the run is alive, but has made no new progress"


def _invalid_wait(name: str, wait: WaitFact) -> str:
    parts = {"owner": wait.owner, "deadline": wait.deadline, "resume token": wait.resume_token}
    if absent := [f"no {part}" for part, value in parts.items() if not value]:
        return f"wait {name} has {' and '.join(absent)}"
    if wait.owner.startswith(CHILD_OWNER):
        return f"its {wait.owner} has ended, and it has not gone on"
    return f"wait {name} with {wait.owner} was due at {_time(clock.to_datetime(wait.deadline))}"


def _name_some(noun: str, names: Sequence[str | None]) -> str:
    first = min(filter(None, names), default=None)
    if first is None:
        return f"{len(names)} earlier {noun}s" if len(names) > 1 else f"an earlier {noun}"
    return f"{noun} {first} and {len(names) - 1} more" if len(names) > 1 else f"{noun} {first}"


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"
