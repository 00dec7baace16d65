"""Deciding what runs wait for: approvals, signals and unknown effects. Each is decided once."""

from typing import Any

import msgspec
from msgspec import Raw

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound
from keylane.journal.changes import Outgoing, as_text
from keylane.journal.entries import NOTHING, Decision, Stored
from keylane.journal.values import MAX_INLINE_BYTES
from keylane.messages.audit import RunDetail
from keylane.messages.results import ENDED
from keylane.messages.waits import (
    AwaitedSignal,
    DecidedApproval,
    OpenApproval,
    ResolvedEffect,
    SentSignal,
    UnknownEffect,
)
from keylane.operations import decisions
from keylane.operations.queries import act, as_struct, moment, now, optimistic, rows_of
from keylane.operations.runs import find
from keylane.store.artifact_marks import require_shared_store
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

_AS_IN_A_VARIABLE = str.maketrans("-.@ ", "____")


def owner_name(owner: str) -> str:
    """As a variable's name can spell it, so that KEYLANE_API_TOKEN_ON_CALL is `on-call`'s."""
    return owner.lower().translate(_AS_IN_A_VARIABLE)


def count_inbox(db: Database) -> dict[str, int]:
    """The open approvals, unknown effects and quarantined runs, each counted up to 1,000."""
    return dict(rows_of(db, "count_inbox", most=1000)[0]._asdict())


def list_approvals(
    db: Database,
    *,
    agent: str | None = None,
    owner: str | None = None,
    after: str | None = None,
    limit: int = 100,
) -> list[OpenApproval]:
    """The open ones, oldest first. For the next page, give the last token as `after`."""
    rows = _open(db, "approval", agent, owner, after, limit)
    return [as_struct(OpenApproval, row) for row in rows]


def list_signals(
    db: Database, *, owner: str | None = None, after: str | None = None, limit: int = 100
) -> list[AwaitedSignal]:
    return [as_struct(AwaitedSignal, row) for row in _open(db, "signal", None, owner, after, limit)]


def list_effects(
    db: Database, *, agent: str | None = None, after: str | None = None, limit: int = 100
) -> list[UnknownEffect]:
    rows = _open(db, "effect", agent, None, after, limit)
    return [as_struct(UnknownEffect, row, state="unknown") for row in rows]


def inherited_doubts(db: Database, run: RunDetail) -> list[UnknownEffect]:
    """The unknown effects that a linked run waits on, which are listed under an earlier run."""
    tokens = [wait.resume_token for wait in run.waits if wait.state == "open"]
    rows = rows_of(db, "list_inherited_doubts", run_id=run.run_id, tokens=tokens) if tokens else []
    return [as_struct(UnknownEffect, row, state="unknown") for row in rows]


def _open(
    db: Database, kind: str, agent: str | None, owner: str | None, after: str | None, limit: int
) -> list[Any]:
    owners = None if owner is None else [owner_name(owner)]
    return rows_of(
        db, "list_waits", kinds=[kind], agent=agent, owners=owners, after=after, limit=limit
    )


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
    reason = decisions.checked_reason(reason)
    rows = rows_of(db, "read_wait", token=token)
    if not rows or rows[0].kind != "approval" or not _is_owner(rows[0], owner):
        raise NotFound(f"No approval has the token {token}. See `keylane approvals list`.")
    wait, at = rows[0], now(db)
    _require_open(wait, "The approval", at)
    outcome: Any = "approved" if approved else "rejected"
    _decide(db, wait, Decision(v=1, outcome=outcome, by=by, at=at, reason=reason), [])
    return as_struct(DecidedApproval, wait, outcome=outcome)


def signal(
    db: Database,
    artifacts: Artifacts,
    run_id: str,
    name: str,
    value: bytes | None,
    by: str,
    *,
    owner: str | None = None,
) -> SentSignal:
    """`value` is JSON. A signal that the run does not wait for yet is kept until it does.

    With `owner`, it only answers an open wait of that owner's.
    """
    decisions.check_signal_name(name)
    run_id = find(db, run_id).run_id
    _signal_waits(db, run_id, name, owner)  # a signal that is refused stores nothing
    return _signal(db, run_id, name, _stored(db, artifacts, run_id, value), by, owner)


@optimistic
def _signal(
    db: Database, run_id: str, name: str, value: Stored, by: str, owner: str | None
) -> SentSignal:
    waits = _signal_waits(db, run_id, name, owner)
    decision = Decision(v=1, outcome="signalled", by=by, at=now(db), value=value)
    if waits:
        _decide(db, waits[0], decision, [])
    else:
        detail = as_text({"by": by, "name": name})
        act(db, "keep_signal", run_id=run_id, name=name, decision=as_text(decision), detail=detail)
    return SentSignal(run_id, name, awaited=bool(waits))


def _signal_waits(db: Database, run_id: str, name: str, owner: str | None) -> list[Any]:
    status = rows_of(db, "read_run", run_id=run_id)[0].status
    waits = rows_of(db, "read_signal_wait", run_id=run_id, name=name)
    if owner is not None and not (waits and _is_owner(waits[0], owner)):
        raise NotFound(f"The run {run_id} does not wait for that signal from {owner}.")
    if status in ENDED:
        raise Conflict(f"The run {run_id} is {status}, so it takes no signal.")
    return waits


@optimistic
def resolve_effect(
    db: Database,
    artifacts: Artifacts,
    operation_id: str,
    happened: bool,
    result: bytes | None,
    by: str,
    context: bytes | None = None,
) -> ResolvedEffect:
    """`result` and `context` are JSON: what the tool would have returned, and what it set."""
    wait, at = _effect(db, operation_id), now(db)
    _require_open(wait, "The effect", at)
    decisions.check_resolution(wait, result is not None or context is not None)
    stored, fields = _stored(db, artifacts, wait.waiter, result), None
    if context is not None:
        fields = _stored(db, artifacts, wait.waiter, decisions.checked_context(context))
    outcome: Any = "happened" if happened else "not_happened"
    receipts = decisions.resolution_receipts(wait, happened, at)
    decision = Decision(v=1, outcome=outcome, by=by, at=at, value=stored, context=fields)
    _decide(db, wait, decision, receipts)
    return ResolvedEffect(wait.run_id, wait.agent, **decisions.resolved_effect(wait, happened))


def _effect(db: Database, operation_id: str) -> Any:
    if rows := rows_of(db, "read_effect", operation_id=operation_id):
        return rows[0]
    raise NotFound(
        f"No unknown effect has the operation id {operation_id}. See `keylane effects list`."
    )


def _is_owner(wait: Any, owner: str | None) -> bool:
    return owner is None or owner_name(wait.owner or "") == owner_name(owner)


def _require_open(wait: Any, subject: str, at: int) -> None:
    if wait.decision:
        earlier = msgspec.json.decode(wait.decision, type=Decision)
        if earlier.outcome == "withdrawn":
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
