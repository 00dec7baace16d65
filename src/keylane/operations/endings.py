"""When a run's end may be told.

A run ends in PostgreSQL, and its key is freed by a `finish` that the outbox then takes to Kafka. A
sender that was told in between could have its next event dropped or replaced for a run that is
over. So under `drop` and `coalesce`, a run with a key is shown as open until `commands` has that
`finish`: any event that is sent afterwards comes behind it.
"""

import time
from collections.abc import Callable, Iterable, Sequence

from msgspec import structs

from keylane.errors import Conflict, KeylaneError, NotFound
from keylane.journal import entries as e
from keylane.journal.record import Record, SalvagedRecord
from keylane.messages.results import ENDED
from keylane.operations.queries import Report, rows_of
from keylane.operations.runs import StoredRun, resolve_ids
from keylane.store import outbox
from keylane.store.database import Database

FINISH_SECONDS = 3  # an action waits this long for the outbox


def ending(db: Database, run_ids: Iterable[str]) -> dict[str, str]:
    """Those of these runs whose end may not be told yet, with the status to show instead."""
    return dict(rows_of(db, "read_ending_runs", ids=list(run_ids)))


def as_told(db: Database, run: StoredRun) -> tuple[str, list[e.Row], Record]:
    """A run's status, journal and record, without an end that may not be told yet."""
    status = run.row.status
    if status in ENDED:
        status = ending(db, [run.run_id]).get(run.run_id, status)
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


def act_on_runs(
    db: Database, run_ids: Sequence[str], action: Callable[[str], Report]
) -> tuple[list[Report], list[tuple[str, KeylaneError]]]:
    """Act on each run. Returns the reports and the refusals, which both may tell of an end."""
    reports = []
    refusals: list[tuple[str, KeylaneError]] = []
    for run_id in run_ids:
        try:
            reports.append(action(run_id))
        except (NotFound, Conflict) as error:
            refusals.append((run_id, error))
    real = resolve_ids(db, [run_id for run_id, _ in refusals]) if refusals else {}
    ended = [report["run_id"] for report in reports if report["status"] in ENDED]
    untold = _await_finishes(db, [*ended, *real.values()])
    for report in reports:
        if status := untold.get(report["run_id"]):
            report |= {"status": status, "cancel_requested": True}
    return reports, [
        (run_id, _still_ending(run_id) if real.get(run_id) in untold else error)
        for run_id, error in refusals
    ]


def _await_finishes(db: Database, run_ids: list[str]) -> dict[str, str]:
    deadline = time.monotonic() + FINISH_SECONDS
    while (untold := ending(db, run_ids) if run_ids else {}) and time.monotonic() < deadline:
        outbox.hurry()
        time.sleep(0.02)
    return untold


def _still_ending(run_id: str) -> Conflict:
    return Conflict(
        f"The run {run_id} is ending, and holds its key until Kafka has heard of that. "
        "Check that Kafka and a worker or api role are running."
    )
