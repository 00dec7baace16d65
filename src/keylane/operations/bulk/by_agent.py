"""Acting on an agent's failed or quarantined runs."""

import math
from datetime import datetime

from keylane.messages.bulk import AgentRetry
from keylane.messages.run_change import BulkChange
from keylane.operations import control
from keylane.operations.actions import act_on_runs
from keylane.operations.bulk import previews
from keylane.operations.bulk.applying import apply_step
from keylane.operations.finding.filters import RunFilter, names_of
from keylane.store.database import Database


def retry_failed(db: Database, agent: str, since: datetime, by: str) -> AgentRetry:
    """One step's worth of them."""
    counted = previews.preview(db, RunFilter(agent=agent, failed_since=since), "retry")
    step = apply_step(db, counted.id, by, seconds=math.inf) if counted.more else None
    previews.forget(db, counted.id)
    if step is None:
        return AgentRetry([], [], False, counted.left)
    return AgentRetry(step.items, step.refusals, step.more, counted.left)


def decide_quarantined(
    db: Database, agent: str, choice: control.Choice, by: str, function: str | None, limit: int
) -> BulkChange:
    agent = names_of(db, agent)[0]
    found = control.list_quarantined(db, agent=agent, limit=limit + 1)
    run_ids = sorted(run.run_id for run in found)
    if choice == "migrate":
        run_ids += control.list_outdated(db, agent, limit + 1)
    return act_on_runs(db, dict.fromkeys(run_ids), choice, by, function, limit)
