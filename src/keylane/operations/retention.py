"""Deletes what is older than the retention from PostgreSQL and the artifact store."""

import threading
from contextlib import suppress

from psycopg.errors import ForeignKeyViolation

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound
from keylane.ids import first_id_at
from keylane.operations.drafts import close_drafts
from keylane.operations.erasure.children import note_origins
from keylane.operations.erasure.finishing import sweep_erased
from keylane.operations.erasure.sessions import note_writers
from keylane.operations.queries import now
from keylane.operations.runs import find
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL

SWEEP_BATCH = 1000


def sweep(db: Database, artifacts: Artifacts, retention: int, stop: threading.Event) -> None:
    """`retention` is in microseconds."""
    at = now(db)
    before = at - retention
    bounds = {"before": before, "created_before": first_id_at(before), "limit": SWEEP_BATCH}
    signals = "delete_key_signals", "delete_sent_signals"
    for query in ("delete_duplicates", "delete_expired_sessions", "delete_old_states", *signals):
        while db.execute(SQL[query], bounds | {"now": at}).rowcount and not stop.is_set():
            pass
    prune_deployments(db, before)
    sweep_rates(db, stop)
    sweep_erased(db, artifacts, before)
    after = ""
    while not stop.is_set():
        rows = db.execute(SQL["expired_runs"], bounds | {"after": after}, prepare=False).fetchall()
        if not rows:
            return
        failed = {run_id for run_id, unknown in rows if unknown and _check_failed(db, run_id)}
        if failed:
            db.execute(SQL["note_failed_checks"], {"ids": list(failed)}, prepare=False)
        expired = [run_id for run_id, _ in rows if run_id not in failed]
        close_drafts(db, artifacts, expired)
        note_writers(db, expired)
        note_origins(db, expired)
        # Artifacts go first: if this is interrupted, the rows still say what is left to do.
        # No journal knows them all, because each is stored before whatever refers to it.
        artifacts.delete_runs(expired)
        db.execute(SQL["delete_runs"], {"ids": expired}, prepare=False)
        after = rows[-1][0]


def sweep_rates(db: Database, stop: threading.Event) -> None:
    for query in ("sweep_rates", "sweep_limits"):
        after = ""
        while after is not None and not stop.is_set():
            after = scalar(db, SQL[query], {"after": after})


def prune_deployments(db: Database, before: int) -> None:
    with suppress(ForeignKeyViolation):  # one has just got a worker again
        db.execute(SQL["prune_deployments"], {"before": before}, prepare=False)


def _check_failed(db: Database, run_id: str) -> bool:
    try:
        return find(db, run_id).record.check_failed
    except (Conflict, NotFound):  # this version cannot read its record, or it is gone
        return False
