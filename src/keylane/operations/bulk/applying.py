"""Carrying out a previewed action, a step at a time. Each run is its own transaction."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from msgspec import structs

from keylane.errors import Conflict
from keylane.journal.changes import as_text
from keylane.messages.bulk import BulkAction, BulkStep
from keylane.messages.run_change import BulkChange, RefusedRun, RunChange
from keylane.operations.actions import Action, act_on_runs
from keylane.operations.bulk import previews
from keylane.operations.clearing.acknowledging import acknowledge_runs
from keylane.operations.queries import rows_of
from keylane.store.database import Database

BATCH = 100
STEP_RUNS = 1000
STEP_SECONDS = 2


def apply_step(
    db: Database, id: str, by: str, function: str | None = None, seconds: float = STEP_SECONDS
) -> BulkStep:
    """Take the next of the runs that the preview counted. `more` says that others are left."""
    deadline = time.monotonic() + seconds
    items: list[RunChange] = []
    refusals: list[RefusedRun] = []
    with _alone(db, id):
        state = previews.read(db, id)
        if not state.more:
            raise Conflict(f"There is nothing left to do. {state.message}")
        for _ in range(STEP_RUNS // BATCH):
            rows = rows_of(
                db, "next_bulk_runs", id=id, after=state.done + state.refused, limit=BATCH
            )
            changed = _act(db, state.action, rows, by, function)
            state = _record(db, id, rows, changed)
            items += changed.items
            refusals += changed.refused
            if not state.more or time.monotonic() > deadline:
                break
    return BulkStep(**structs.asdict(state), ok=not state.refused, items=items, refusals=refusals)


@contextmanager
def _alone(db: Database, id: str) -> Iterator[None]:
    """Two at once would take a key's runs out of order."""
    if not rows_of(db, "lock_bulk_action", id=id)[0][0]:
        raise Conflict("Someone else is carrying this out right now.")
    try:
        yield
    finally:
        if not db.closed:
            rows_of(db, "unlock_bulk_action", id=id)


def _act(db: Database, action: str, rows: list[Any], by: str, function: str | None) -> BulkChange:
    run_ids = [row.run_id for row in rows if not row.changed]
    if action == "acknowledge":
        done, change = acknowledge_runs(db, run_ids, by), "has a new verdict"
    else:
        done, change = act_on_runs(db, run_ids, cast("Action", action), by, function), "has started"
    changed = [
        RefusedRun(row.run_id, f"The run {row.run_id} {change} since the preview.")
        for row in rows
        if row.changed
    ]
    return BulkChange(done.items, [*done.refused, *changed], more=False)


def _record(db: Database, id: str, rows: list[Any], changed: BulkChange) -> BulkAction:
    places = {row.run_id: row.place for row in rows}
    [row] = rows_of(
        db,
        "record_bulk_progress",
        id=id,
        done=len(rows) - len(changed.refused),
        places=[places[each.run_id] for each in changed.refused],
        errors=[as_text(each.error) for each in changed.refused],
    )
    return previews.as_action(row)
