"""Acting on an agent's failed or quarantined runs."""

from datetime import datetime

from keylane.clock import from_datetime
from keylane.messages.run_change import BulkChange
from keylane.operations import control
from keylane.operations.actions import act_on_runs
from keylane.store.database import Database


def retry_failed(
    db: Database, agent: str, since: datetime, by: str, limit: int | None = None
) -> BulkChange:
    failed = control.failed_since(db, agent, from_datetime(since), limit and limit + 1)
    return act_on_runs(db, failed, "retry", by, limit=limit)


def decide_quarantined(
    db: Database,
    agent: str,
    choice: control.Choice,
    by: str,
    function: str | None,
    limit: int | None = None,
) -> BulkChange:
    found = control.list_quarantined(db, agent=agent, limit=limit and limit + 1)
    run_ids = sorted(run.run_id for run in found)
    if choice == "migrate":
        run_ids += control.list_outdated(db, agent, limit and limit + 1)
    return act_on_runs(db, dict.fromkeys(run_ids), choice, by, function, limit)
