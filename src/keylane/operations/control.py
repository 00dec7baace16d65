"""Acting on a run. `by` names who acts, for the audit history."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import structs

from keylane.clock import from_datetime
from keylane.errors import Conflict
from keylane.ids import new_run_id
from keylane.journal.changes import as_text
from keylane.journal.guardrails import block_of
from keylane.lanes.keys import lone_lane_id
from keylane.messages.commands import Submit
from keylane.messages.run_change import RunChange
from keylane.messages.runs import ListedStatus, QuarantinedRun
from keylane.operations.decisions import cancellation, check_choice, choice_detail, leaves_handlers
from keylane.operations.finding.filters import stored_tenant
from keylane.operations.queries import OutOfDate, act, now, optimistic, rows_of, structs_of
from keylane.operations.runs import StoredRun, find, resolve_ids
from keylane.operations.standing.requests import actions_on, controls_of, count_actions
from keylane.operations.verdicts import read_verdicts
from keylane.project.plan import has_workflow, stored_definition
from keylane.store.arguments import change_arguments
from keylane.store.database import Database, scalar
from keylane.store.outbox import outbox_record
from keylane.store.sql import SQL

Choice = Literal["migrate", "replan", "abort"]


class Seen(NamedTuple):
    """What an operator was shown. An action is refused once that no longer holds."""

    actions: int | None = None  # how many had been taken on the run
    stuck_since: datetime | None = None  # the time of its verdict


UNSEEN = Seen()


def _find_as_seen(db: Database, run_id: str, seen: Seen) -> StoredRun:
    run = find(db, run_id)
    taken = actions_on(run)
    if seen.actions is not None and seen.actions != len(taken):
        last = f"{taken[-1].action}, by {taken[-1].detail.get('by')}" if taken else "none"
        raise Conflict(
            f"The run {run.run_id} has changed since it was shown, so nothing was done. "
            f"It is {run.row.status}, and the latest action on it is {last}."
        )
    if seen.stuck_since and not _still_stuck(db, run, seen.stuck_since):
        raise Conflict(
            f"The run {run.run_id} has moved on since it was shown as stuck, so nothing was done."
        )
    return run


def _still_stuck(db: Database, run: StoredRun, since: datetime) -> bool:
    """The verdict lags behind the record, but only it knows of what `progress()` was told."""
    outcomes, at = run.record.outcomes, from_datetime(since)
    earlier = {None, *(each.mark for each in outcomes if each.at <= at)}
    verdicts = read_verdicts(db, [(run.record.event.agent, run.run_id)])
    return all(each.mark in earlier for each in outcomes) and any(
        (each.verdict, each.at) == ("stuck", since) for each in verdicts
    )


def _require_uncleared(db: Database, run: StoredRun) -> None:
    controls = controls_of(db, run)
    if controls.pending:
        raise Conflict(f"The run {run.run_id} is being checked again, so nothing was done.")
    if controls.cleared:
        raise Conflict(f"The run {run.run_id} has passed its check since, so nothing was done.")


def _changed(run: StoredRun, status: ListedStatus, cancel_requested: bool = False) -> RunChange:
    return RunChange(run.run_id, run.record.event.agent, status, cancel_requested)


def _require(run: StoredRun, action: str, *statuses: str) -> None:
    if run.row.status not in statuses:
        if heir := run.record.collected_into:
            raise Conflict(
                f"The run {run.run_id} cannot be {action}: its event was collected into the run "
                f"{heir}. Act on that one."
            )
        if heir := run.record.restart_links.get("restarted_by"):
            raise Conflict(
                f"The run {run.run_id} cannot be {action}: it was restarted by the run {heir}. "
                "Act on that one."
            )
        if run.row.status == action:
            raise Conflict(f"The run {run.run_id} is {action} already.")
        raise Conflict(
            f"The run {run.run_id} is {run.row.status}, so it cannot be {action}. "
            f"It must be {' or '.join(statuses)}."
        )


def _require_no_write(run: StoredRun) -> None:
    if run.row.status == "quarantined" and run.row.owner is not None:
        raise Conflict(
            f"The run {run.run_id} is quarantined, but one of its writes is still going on. It "
            "keeps its key until that ends, or until its worker is stopped."
        )


@optimistic
def cancel(
    db: Database,
    run_id: str,
    by: str,
    force: bool = False,
    seen: Seen = UNSEEN,
) -> RunChange:
    """A run that is executing, or has handlers to run, is ended by a worker. Any other ends now."""
    run = _find_as_seen(db, run_id, seen)
    _require(run, "cancelled", "queued", "running", "waiting", "quarantined")
    detail: dict[str, Any] = {"by": by, **({"force": True} if force else {})}
    if not run.admitted:
        return _cancel_unadmitted(db, run, detail)
    quarantined = run.row.status == "quarantined"
    _require_no_write(run)
    if run.row.owner is None and not leaves_handlers(
        run.record, _has_workflow(db, run), quarantined, force
    ):
        try:
            return _end_now(db, run, "cancel", detail)
        except OutOfDate:
            # A run that workers keep taking up could outpace every try, so they are asked instead.
            if find(db, run_id).record.version == run.record.version:
                raise
    act(db, "request", run_id=run.run_id, action="cancel", detail=as_text(detail))
    return _changed(run, run.row.status, cancel_requested=True)


def _cancel_unadmitted(db: Database, run: StoredRun, detail: dict[str, Any]) -> RunChange:
    """It ends as it arrives. A delayed one comes now, in a lane where it displaces no other run."""
    sent = msgspec.json.decode(run.row.submit, type=Submit)
    lane = lone_lane_id(sent.event.original or sent.event.agent, run.run_id)
    event = structs.replace(sent.event, lane=lane, at=now(db))
    submit = as_text(Submit(event=event, payload=sent.payload, event_id=sent.event_id))
    terms = {"detail": as_text(detail), "submit": submit, "lane": lane}
    act(db, "cancel_unadmitted_child", run_id=run.run_id, **terms)
    return _changed(run, "queued", cancel_requested=True)


def cancel_if_idle(db: Database, run: StoredRun, detail: dict[str, Any]) -> None:
    """End it now, if that takes no worker. Raises `OutOfDate` if it has changed since."""
    if not leaves_handlers(run.record, _has_workflow(db, run), False, False):
        _end_now(db, run, "cancel", detail)


def _has_workflow(db: Database, run: StoredRun) -> bool:
    record = run.record
    if not record.deployment:
        return False
    found = rows_of(db, "read_definition", deployment=record.deployment, agent=record.event.agent)
    return not found or has_workflow(stored_definition(found[0].definition).plan)


def _end_now(db: Database, run: StoredRun, action: str, detail: dict[str, Any]) -> RunChange:
    if run.record.ended or run.record.dismissed:  # since its status was read
        raise OutOfDate
    if not run.record.started_at:
        rows_of(db, "withdraw_interrupt_by", run_id=run.run_id)
    changes = cancellation(run.record, action, detail, now(db), _has_workflow(db, run))
    seen = run.run_id, run.row.status, len(run.journal)
    if not scalar(db, SQL["end_idle_run"], (*seen, *change_arguments(changes))):
        raise OutOfDate
    return _changed(run, "cancelled")


@optimistic
def decide_quarantine(
    db: Database,
    run_id: str,
    choice: Choice,
    by: str,
    function: str | None = None,
    seen: Seen = UNSEEN,
) -> RunChange:
    detail = choice_detail(by, function)
    run = _find_as_seen(db, run_id, seen)
    _require_no_write(run)
    # One whose cut-off call still goes on is listed as waiting, but a worker has it.
    check_choice(run.record, choice, run.row.status if run.row.owner is None else "running")
    if choice == "abort":
        return _end_now(db, run, choice, detail)
    read = {"run_id": run.run_id, "rows": len(run.journal)}
    act(db, "release_quarantine", **read, action=choice, detail=as_text(detail))
    return _changed(run, "waiting" if run.record.started_at else "queued")


def list_quarantined(
    db: Database,
    *,
    agent: str | None = None,
    tenant: str | None = None,
    before: str | None = None,
    limit: int | None = 100,
) -> list[QuarantinedRun]:
    """Newest first."""
    filters = {
        "agent": agent,
        "tenant": stored_tenant(db, tenant),
        "before": before,
        "limit": limit,
    }
    found = structs_of(db, QuarantinedRun, "list_quarantined", **filters)
    taken = count_actions(db, [run.run_id for run in found])
    return [structs.replace(run, actions=taken.get(run.run_id, 0)) for run in found]


def list_outdated(db: Database, agent: str, limit: int | None) -> list[str]:
    """The agent's waiting runs that started under another definition than the active one."""
    return [row.run_id for row in rows_of(db, "list_outdated", agent=agent, limit=limit)]


def retry(db: Database, run_id: str, by: str, seen: Seen = UNSEEN) -> RunChange:
    """Run a failed run's event again, as a linked run that inherits its ledger."""
    return _link(db, run_id, by, "retry", "retried", "failed", seen)


def reopen(db: Database, run_id: str, by: str, seen: Seen = UNSEEN) -> RunChange:
    """The same for a run that completed, but did not deliver."""
    return _link(db, run_id, by, "reopen", "reopened", "completed", seen)


def resume_restarted(db: Database, run_id: str, by: str) -> RunChange:
    """The same for a run that made way for one that will never start."""
    return _link(db, run_id, by, "retry", "retried", "cancelled", UNSEEN)


@optimistic
def _link(
    db: Database, run_id: str, by: str, action: str, done: str, status: str, seen: Seen
) -> RunChange:
    run, linked = _find_as_seen(db, run_id, seen), new_run_id()
    _require(run, done, status)
    last, ledger = _end_of_chain(db, run, done)
    if action == "reopen" and seen.actions is not None:
        _require_uncleared(db, run)
    submit = run.record.linked(linked, now(db), ledger)
    event = submit.event
    # A restore may have forgotten an earlier retry.
    if (restored_at := scalar(db, SQL["last_restore"])) and run.record.event.at <= restored_at:
        submit = structs.replace(submit, event=structs.replace(event, restored_at=restored_at))
    record = outbox_record([("commands", event.lane.encode(), msgspec.json.encode(submit))])
    detail = as_text({"by": by, "retried_as": linked})
    act(
        db,
        "link_run",
        run_id=last.run_id,
        rows=len(last.journal),
        retry=linked,
        action=action,
        detail=detail,
        record=record,
    )
    return RunChange(linked, event.agent, "queued", retry_of=run.run_id)


def _end_of_chain(db: Database, run: StoredRun, done: str) -> tuple[StoredRun, str]:
    """The run to link from, past those that were cancelled, and the last one with a ledger."""
    last, ledger = run, run.run_id
    while linked := last.row.retried_as:
        following = find(db, linked) if resolve_ids(db, [linked]) else None
        if not following or following.row.status != "cancelled":
            raise Conflict(f"The run {run.run_id} was already {done}, as {linked}.")
        last, ledger = following, linked if following.record.has_ledger else ledger
    return last, ledger


@optimistic
def recover(db: Database, run_id: str, by: str, seen: Seen = UNSEEN) -> RunChange:
    """Once per run: cut off its calls, as a timeout would, and resume it from its record."""
    run = _find_as_seen(db, run_id, seen)
    _require(run, "recovered", "running", "waiting")
    if run.record.recovered:
        raise Conflict(f"The run {run.run_id} has had its one recovery. Cancel it instead.")
    act(db, "request", run_id=run.run_id, action="recover", detail=as_text({"by": by}))
    return _changed(run, run.row.status)


@optimistic
def recheck(db: Database, run_id: str, by: str, seen: Seen = UNSEEN) -> RunChange:
    """Have a worker run a completed run's deliverable check again."""
    run = _find_as_seen(db, run_id, seen)
    _require(run, "checked again", "completed")
    if block := block_of(run.record):
        raise Conflict(
            f"The run {run.run_id} has nothing to check: the guardrail "
            f"{block.guardrail} blocked it."
        )
    act(db, "ask_recheck", run_id=run.run_id, detail=as_text({"by": by}))
    return _changed(run, run.row.status)
