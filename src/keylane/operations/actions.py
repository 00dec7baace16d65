"""Taking an action on runs that are named by id, for the commands and the API alike."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal

from msgspec import structs

from keylane.errors import Conflict, KeylaneError, NotFound
from keylane.messages.results import ENDED
from keylane.messages.run_change import BulkChange, RefusedRun, RunChange
from keylane.operations import control
from keylane.operations.pending_finishes import await_finishes
from keylane.operations.runs import resolve_ids
from keylane.store.database import Database

Action = Literal["cancel", "force_cancel", "retry", "reopen", "recheck", "recover"] | control.Choice


def act_on_run(
    db: Database,
    run_id: str,
    action: Action,
    by: str,
    function: str | None = None,
    seen: control.Seen = control.UNSEEN,
) -> RunChange:
    changes, errors = _act(db, [run_id], action, by, function, seen)
    if errors:
        raise errors[0][1]
    return changes[0]


def act_on_runs(
    db: Database,
    run_ids: Iterable[str],
    action: Action,
    by: str,
    function: str | None = None,
    limit: int | None = None,
) -> BulkChange:
    """A run that is refused does not stop the others."""
    remaining = iter(run_ids)
    changes, errors = _act(db, islice(remaining, limit), action, by, function)
    refused = [RefusedRun(run_id, str(error)) for run_id, error in errors]
    return BulkChange(changes, refused, more=any(remaining))


def _act(
    db: Database,
    run_ids: Iterable[str],
    action: Action,
    by: str,
    function: str | None,
    seen: control.Seen = control.UNSEEN,
) -> tuple[list[RunChange], list[tuple[str, KeylaneError]]]:
    """Neither a change nor an error may reveal an end whose finish is pending."""
    changes = []
    errors: list[tuple[str, KeylaneError]] = []
    for run_id in run_ids:
        try:
            if action in ("migrate", "replan", "abort"):
                changes.append(control.decide_quarantine(db, run_id, action, by, function, seen))
            elif action == "force_cancel":
                changes.append(control.cancel(db, run_id, by, force=True, seen=seen))
            else:
                changes.append(getattr(control, action)(db, run_id, by, seen=seen))
        except (NotFound, Conflict) as error:
            errors.append((run_id, error))
    real = resolve_ids(db, [run_id for run_id, _ in errors]) if errors else {}
    ended = [change.run_id for change in changes if change.status in ENDED]
    pending = await_finishes(db, [*ended, *real.values()])
    for place, change in enumerate(changes):
        if status := pending.get(change.run_id):
            cancelled = change.status == "cancelled"
            changes[place] = structs.replace(change, status=status, cancel_requested=cancelled)
    return changes, [
        (run_id, _still_ending(run_id) if real.get(run_id) in pending else error)
        for run_id, error in errors
    ]


def _still_ending(run_id: str) -> Conflict:
    return Conflict(
        f"The run {run_id} is ending, and holds its key until Kafka has heard of that. "
        "Check that Kafka and a worker or api role are running."
    )
