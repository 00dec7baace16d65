"""A run's end is hidden while its `finish` is pending.

A run ends in PostgreSQL, and its key is freed by a `finish` that the outbox then takes to Kafka. A
sender that saw the end in between could have its next event dropped or replaced for a run that is
over. So under `drop` and `coalesce`, a run with a key is shown as open until `commands` has that
`finish`: any event that is sent afterwards comes behind it.
"""

import time

from msgspec import structs

from keylane.journal import entries as e
from keylane.journal.record import Record, SalvagedRecord
from keylane.messages.results import ENDED
from keylane.messages.runs import ListedStatus
from keylane.operations.queries import rows_of
from keylane.operations.runs import StoredRun
from keylane.store import outbox
from keylane.store.database import Database

FINISH_SECONDS = 3  # an action waits this long for the outbox


def pending_finishes(db: Database, run_ids: list[str]) -> dict[str, ListedStatus]:
    """Those of these runs whose finish is pending, with the status to show meanwhile."""
    return dict(rows_of(db, "read_ending_runs", ids=run_ids)) if run_ids else {}


def visible_state(db: Database, run: StoredRun) -> tuple[ListedStatus, list[e.Row], Record]:
    """A run's status, journal and record, without its end if the finish is pending."""
    status = run.row.status
    if status in ENDED:
        status = pending_finishes(db, [run.run_id]).get(run.run_id, status)
    # The journal is read after the status, so it may also be ahead of it.
    if status in ENDED or not run.record.ended:
        return status, run.journal, run.record
    rows: list[e.Row] = []
    for row in run.journal:
        if isinstance(row, e.Checkpoint) and run.record.ended in row.entries:
            rows.append(
                structs.replace(row, entries=row.entries[: row.entries.index(run.record.ended)])
            )
            break
        rows.append(row)
    return status, rows, SalvagedRecord(rows)


def await_finishes(db: Database, run_ids: list[str]) -> dict[str, ListedStatus]:
    """Gives the outbox a moment. Returns those that are still pending."""
    deadline = time.monotonic() + FINISH_SECONDS
    while (pending := pending_finishes(db, run_ids)) and time.monotonic() < deadline:
        outbox.hurry()
        time.sleep(0.02)
    return pending
