"""Finishes the restarts that were under way, since rebuilt lanes know nothing of them."""

from keylane.journal.record import SalvagedRecord
from keylane.journal.recorder import result_of
from keylane.messages.dispatch import Release
from keylane.operations.queries import rows_of
from keylane.operations.restarts import Handover
from keylane.recovery.runs import Runs
from keylane.store.database import Database


def settle_restarts(db: Database, runs: Runs) -> None:
    """A run that has yet to make way goes on. One that has hands over to its successor."""
    rows_of(db, "withdraw_interrupts")
    for run_id in runs.ids("last_restarted_runs"):
        if successor := _open_successor(runs, run_id):
            runs.admit([Release(run_id=successor, restarts=run_id)])
    Handover([], runs.restarted).link(db)


def _open_successor(runs: Runs, run_id: str) -> str | None:
    """Under `coalesce`, later events may have replaced the one that it made way for."""
    link = "restarted_by"
    while rows := dict(runs.journals([run_id])).get(run_id):
        record = SalvagedRecord(rows)
        if not (record.ended or record.dismissed):
            return run_id
        run_id, link = result_of(record, None).context.get(link, ""), "superseded_by"
    return None
