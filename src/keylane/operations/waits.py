"""Deciding what runs wait for: approvals, signals and unknown effects. Each is decided once."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound, UsageError
from keylane.journal.changes import Outgoing, as_text
from keylane.journal.entries import NOTHING, Decision, Stored
from keylane.journal.values import MAX_INLINE_BYTES
from keylane.lanes.keys import event_id_digest
from keylane.messages.api import MAX_TOTAL
from keylane.messages.audit import RunDetail
from keylane.messages.results import ENDED
from keylane.messages.waits import (
    NULL_RESULT,
    AwaitedSignal,
    DecidedApproval,
    OpenApproval,
    ResolvedEffect,
    SentSignal,
    UnknownEffect,
)
from keylane.operations import decisions
from keylane.operations.approvals.following import follow
from keylane.operations.finding.counts import count_quarantined
from keylane.operations.letters.index import count_letters
from keylane.operations.queries import act, as_struct, from_text, moment, now, optimistic, rows_of
from keylane.operations.runs import find, resolve_ids
from keylane.store.artifact_marks import require_shared_store
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

_AS_IN_A_VARIABLE = str.maketrans("-.@ ", "____")
_CURSOR = re.compile("[0-9]{1,18}-.+")


def owner_name(owner: str) -> str:
    """As a variable's name can spell it, so that KEYLANE_API_TOKEN_ON_CALL is `on-call`'s."""
    return owner.lower().translate(_AS_IN_A_VARIABLE)


def count_inbox(db: Database, owner: str | None = None, most: int = 1000) -> dict[str, int]:
    """Each list of the operator's inbox, or of an owner's, counted up to `most`."""
    counts = {
        f"{kind}s": count_open(db, kind, owner=owner, most=most) for kind in ("approval", "signal")
    }
    if owner is None:
        counts["effects"] = count_open(db, "effect", most=most)
        counts["quarantined"] = count_quarantined(db, most=most)
        counts["letters"] = count_letters(db, most=most)
    return counts


def count_open(
    db: Database,
    kind: str,
    *,
    agent: str | None = None,
    owner: str | None = None,
    most: int = MAX_TOTAL + 1,
) -> int:
    return int(rows_of(db, "count_waits", **_filters(kind, agent, owner), most=most)[0][0])


def list_approvals(
    db: Database,
    *,
    agent: str | None = None,
    owner: str | None = None,
    after: str | None = None,
    limit: int = 100,
) -> list[OpenApproval]:
    """The open ones, oldest first. For the next page, give the last one's `cursor` as `after`."""
    rows = _open(db, "approval", agent, owner, after, limit)
    return [as_struct(OpenApproval, row) for row in rows]


def list_signals(
    db: Database, *, owner: str | None = None, after: str | None = None, limit: int = 100
) -> list[AwaitedSignal]:
    return [as_struct(AwaitedSignal, row) for row in _open(db, "signal", None, owner, after, limit)]


def signals_of(db: Database, run_id: str) -> list[AwaitedSignal]:
    return [as_struct(AwaitedSignal, row) for row in _open(db, "signal", runs=[run_id])]


def list_effects(
    db: Database, *, agent: str | None = None, after: str | None = None, limit: int = 100
) -> list[UnknownEffect]:
    return [_unknown(row) for row in _open(db, "effect", agent, None, after, limit)]


def effects_by_run(db: Database, ids: list[str]) -> dict[str, list[dict[str, Any]]]:
    """The unknown effects of those runs that have any, oldest first."""
    found: dict[str, list[dict[str, Any]]] = {}
    for row in _open(db, "effect", runs=ids):
        found.setdefault(row.run_id, []).append(msgspec.structs.asdict(_unknown(row)))
    return found


def inherited_doubts(db: Database, run: RunDetail) -> list[UnknownEffect]:
    """The unknown effects that a linked run waits on, which are listed under an earlier run."""
    tokens = [wait.resume_token for wait in run.waits if wait.state == "open"]
    rows = _open(db, "effect", tokens=tokens) if tokens else []
    return [_unknown(row) for row in rows if row.run_id != run.run_id]


def _open(
    db: Database,
    kind: str,
    agent: str | None = None,
    owner: str | None = None,
    after: str | None = None,
    limit: int | None = None,
    *,
    runs: list[str] | None = None,
    tokens: list[str] | None = None,
) -> list[Any]:
    if after and not _CURSOR.fullmatch(after):
        raise UsageError("The cursor is not the `next` of a page of this list.")
    filters = _filters(kind, agent, owner) | {"runs": runs, "tokens": tokens}
    return rows_of(db, "list_waits", **filters, after=after or None, limit=limit)


def _filters(kind: str, agent: str | None, owner: str | None) -> dict[str, Any]:
    owners = None if owner is None else [owner_name(owner)]
    return {"kinds": [kind], "agent": agent, "owners": owners}


def _unknown(wait: Any) -> UnknownEffect:
    told = {"takes_result": _takes_result(wait), **_attempt(wait)}
    found = as_struct(UnknownEffect, wait, state="unknown", **told)
    return msgspec.structs.replace(found, run_to_retry=wait.retriable) if found.remedy else found


def _attempt(wait: Any) -> dict[str, Any]:
    """A doubt's token is its operation id, then its attempt. Whether a call stands has neither."""
    if not (numbered := re.match(rf"{re.escape(wait.name)}\.([0-9]+)", wait.token)):
        return {}
    earlier = (msgspec.json.decode(text, type=Decision) for text in wait.earlier_decisions)
    by = next((each.by for each in earlier if each.outcome == "not_happened"), None)
    return {"attempt": int(numbered[1]), "not_happened_by": by}


def _takes_result(wait: Any) -> bool:
    """Whether a step gets what is given as the result: its own, or that of a failed run's retry."""
    detail = from_text(wait.detail)
    goes_on = wait.waiter_status not in (None, "completed", "cancelled")
    return goes_on and "question" not in detail and detail.get("takes_result", True)


@optimistic
def decide_approval(
    db: Database,
    token: str,
    approved: bool,
    by: str,
    reason: str | None = None,
    *,
    owner: str | None = None,
) -> DecidedApproval:
    """With `owner`, another owner's approval is treated as one that does not exist."""
    return _decide_approval(db, token, "approved" if approved else "rejected", by, reason, owner)


@optimistic
def withdraw_approval(
    db: Database, token: str, by: str, reason: str | None = None
) -> DecidedApproval:
    """Close one that blocks no run. No linked run follows."""
    return _decide_approval(db, token, "withdrawn", by, reason, None)


def _decide_approval(
    db: Database, token: str, outcome: Any, by: str, reason: str | None, owner: str | None
) -> DecidedApproval:
    reason = decisions.checked_reason(reason)
    rows = rows_of(db, "read_wait", token=token)
    if not rows or rows[0].kind != "approval" or not _is_owner(rows[0], owner):
        raise NotFound(f"No approval has the token {token}. See `keylane approvals list`.")
    wait, at, linked = rows[0], now(db), None
    _require_open(wait, "The approval", at)
    decision = Decision(v=1, outcome=outcome, by=by, at=at, reason=reason)
    if wait.outlives:
        linked = follow(db, wait, decision, at)
    else:
        decisions.check_not_withdrawn(wait, decision)
        _decide(db, wait, decision, [])
    return as_struct(DecidedApproval, wait, outcome=outcome, linked_run=linked)


def signal(
    db: Database,
    artifacts: Artifacts,
    run_id: str,
    name: str,
    value: bytes | None,
    by: str,
    *,
    owner: str | None = None,
    token: str | None = None,
    once: str | None = None,
) -> SentSignal:
    """`value` is JSON. A signal that the run does not wait for yet is kept until it does.

    With `owner`, it only answers an open wait of that owner's. With `token`, it only answers that
    very wait. With `once`, a sender's repeat gets the first one's answer and sends nothing.
    """
    decisions.check_signal_name(name)
    run_id = resolve_ids(db, [run_id]).get(run_id) or _admitted_id(db, run_id)
    digest = event_id_digest(msgspec.json.encode([by, name, once])) if once else None
    try:
        _signal_waits(db, run_id, name, owner, token)  # a signal that is refused stores nothing
        stored = _stored(db, artifacts, run_id, value)
        return _signal(db, run_id, name, stored, by, owner, token, digest)
    except (Conflict, NotFound):  # the first may have answered the wait, or ended the run
        if first := _sent_before(db, run_id, name, digest):
            return first
        raise


def _admitted_id(db: Database, run_id: str) -> str:
    """This reads the run's whole journal, which no signal to a known run should cost."""
    if not (run := find(db, run_id)).admitted:
        when = "is delayed" if run.row.due else "is on its way to the scheduler"
        raise Conflict(f"The run {run_id} {when}, so it takes no signal yet.")
    return run.run_id


def _sent_before(db: Database, run_id: str, name: str, digest: str | None) -> SentSignal | None:
    rows = rows_of(db, "read_sent_signal", run_id=run_id, once=digest) if digest else []
    return SentSignal(run_id, name, rows[0].awaited) if rows else None


@optimistic
def _signal(
    db: Database,
    run_id: str,
    name: str,
    value: Stored,
    by: str,
    owner: str | None,
    token: str | None,
    digest: str | None,
) -> SentSignal:
    if first := _sent_before(db, run_id, name, digest):
        return first
    waits = _signal_waits(db, run_id, name, owner, token)
    decision = Decision(v=1, outcome="signalled", by=by, at=now(db), value=value)
    detail = decisions.decision_detail(waits[0], decision) if waits else {"by": by, "name": name}
    terms = {
        "run_id": run_id,
        "name": name,
        "decision": as_text(decision),
        "detail": as_text(detail),
    }
    if digest:
        act(db, "signal_once", **terms, once=digest, token=waits[0].token if waits else None)
    elif waits:
        _decide(db, waits[0], decision, [])
    else:
        act(db, "keep_signal", **terms)
    return SentSignal(run_id, name, awaited=bool(waits))


def _signal_waits(
    db: Database, run_id: str, name: str, owner: str | None, token: str | None
) -> list[Any]:
    status = rows_of(db, "read_run", run_id=run_id)[0].status
    if token is None:
        waits = rows_of(db, "read_signal_wait", run_id=run_id, name=name)
    else:
        found = rows_of(db, "read_wait", token=token)
        waits = [it for it in found if (it.kind, it.run_id, it.name) == ("signal", run_id, name)]
    if owner is not None and not (waits and _is_owner(waits[0], owner)):
        raise NotFound(f"The run {run_id} does not wait for that signal from {owner}.")
    if token is not None:
        if not waits:
            raise NotFound(f"The run {run_id} has no wait for that signal with the token {token}.")
        _require_open(waits[0], "That wait", now(db))
    if status in ENDED:
        raise Conflict(f"The run {run_id} is {status}, so it takes no signal.")
    return waits


@optimistic
def resolve_effect(
    db: Database,
    artifacts: Artifacts,
    effect_id: str,
    happened: bool,
    result: bytes | None,
    by: str,
    context: bytes | None = None,
) -> ResolvedEffect:
    """`result` and `context` are JSON: what the tool would have returned, and what it set.

    A resume token as `effect_id` names one attempt. An operation id names whichever is in doubt.
    """
    wait, at = _effect(db, effect_id), now(db)
    _require_open(wait, "The effect", at)
    if not happened and effect_id != wait.token:
        _require_first_attempt(db, wait)
    decisions.check_resolution(wait, result is not None or context is not None)
    stored, fields = _stored(db, artifacts, wait.waiter, result), None
    if context is not None:
        fields = _stored(db, artifacts, wait.waiter, decisions.checked_context(context))
    outcome: Any = "happened" if happened else "not_happened"
    receipts = decisions.resolution_receipts(wait, happened, at)
    decision = Decision(v=1, outcome=outcome, by=by, at=at, value=stored, context=fields)
    _decide(db, wait, decision, receipts)
    warning = NULL_RESULT if happened and result is None and _takes_result(wait) else None
    resolved = decisions.resolved_effect(wait, happened)
    return ResolvedEffect(wait.run_id, wait.agent, **resolved, warning=warning)


def _require_first_attempt(db: Database, wait: Any) -> None:
    """An answer that comes late for one attempt must not have the next one made again."""
    for (text,) in rows_of(db, "read_effect_decisions", operation_id=wait.name):
        if (earlier := msgspec.json.decode(text, type=Decision)).outcome == "not_happened":
            raise Conflict(
                f"{earlier.by} has already said that of this operation, and a later attempt is in "
                f"doubt now. Look at the destination again, then give its token, {wait.token}."
            )


def awaits_result(db: Database, effect_id: str) -> bool:
    wait = _effect(db, effect_id)
    return not wait.decision and _takes_result(wait)


def _effect(db: Database, effect_id: str) -> Any:
    if rows := rows_of(db, "read_effect", id=effect_id):
        return rows[0]
    raise NotFound(
        f"No unknown effect has the token or operation id {effect_id}. See `keylane effects list`."
    )


def _is_owner(wait: Any, owner: str | None) -> bool:
    return owner is None or owner_name(wait.owner or "") == owner_name(owner)


def _require_open(wait: Any, subject: str, at: int) -> None:
    if wait.decision:
        earlier = msgspec.json.decode(wait.decision, type=Decision)
        if earlier.outcome == "withdrawn" and not earlier.by:
            raise Conflict(f"{subject} is no longer waited for: its run has ended or moved on.")
        if earlier.outcome != "expired":
            outcome = earlier.outcome.replace("_", " ")
            raise Conflict(
                f"{subject} was already decided: {outcome}, by {earlier.by}"
                + (f" at {moment(earlier.at):%Y-%m-%d %H:%M:%S} UTC." if earlier.at else ".")
            )
    if wait.decision or (wait.deadline and wait.deadline <= at):
        raise Conflict(f"{subject} expired at {moment(wait.deadline):%Y-%m-%d %H:%M:%S} UTC.")


def _decide(db: Database, wait: Any, decision: Decision, receipts: list[Outgoing]) -> None:
    act(
        db,
        "decide",
        token=wait.token,
        waiter=wait.waiter,
        decision=as_text(decision),
        action=decision.outcome,
        detail=as_text(decisions.decision_detail(wait, decision)),
        record=outbox_record(receipts),
    )


def _stored(db: Database, artifacts: Artifacts, run_id: str, value: bytes | None) -> Stored:
    if value is None:
        return NOTHING
    value = decisions.checked_value(value)
    if len(value) > MAX_INLINE_BYTES:
        require_shared_store(db, artifacts)
        return Stored(artifact=artifacts.put_bytes(run_id, value))
    return Stored(Raw(value))
