"""Runs that ended before `ended` had a deployment and a cause get both from housekeeping."""

import time

import msgspec

from keylane.errors import Conflict
from keylane.journal.entries import decode_journal
from keylane.journal.record import SalvagedRecord
from keylane.messages.dispatch import Admit
from keylane.operations.queries import rows_of
from keylane.store.database import Database

UNREAD = "?"
BATCH = 500


def complete_older_runs(db: Database, seconds: float = 1) -> bool:
    """Works for about that long. Returns whether none is left."""
    deadline = time.monotonic() + seconds
    while rows_of(db, "has_older_runs"):
        if time.monotonic() > deadline:
            return False
        found = rows_of(db, "read_older_runs", limit=BATCH)
        deployments = [_deployment(row.bodies) for row in found]
        ids = [row.run_id for row in found]
        rows_of(db, "complete_older_runs", ids=ids, deployments=deployments)
    return True


def require_deployments(db: Database) -> None:
    if not complete_older_runs(db):
        raise Conflict(
            "The deployments of the runs from before the upgrade are still being read, so this "
            "list would lack some. Try again in a few minutes, with a node running."
        )


def _deployment(bodies: list[str]) -> str:
    try:
        rows = decode_journal(bodies)
    except msgspec.DecodeError:
        return ""
    return (SalvagedRecord(rows).deployment or "") if rows and isinstance(rows[0], Admit) else ""
