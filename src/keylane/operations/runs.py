"""Finding runs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound
from keylane.journal.entries import Note, Row, decode_journal
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.recorder import result_of
from keylane.journal.values import MAX_PUBLISHED_BYTES, decode, shown
from keylane.messages.commands import Submit
from keylane.messages.dispatch import Admit
from keylane.messages.results import Result
from keylane.messages.runs import RunSummary
from keylane.operations.finding.filters import RunFilter
from keylane.operations.finding.matching import Matching
from keylane.operations.queries import rows_of
from keylane.store.database import Database


class StoredRun(NamedTuple):
    run_id: str
    row: Any  # of `read_run`: its status, state, owner, quarantine, retried_as and behind
    journal: list[Row]
    record: Record

    @property
    def admitted(self) -> bool:
        return self.row.state is not None or self.row.status != "queued"


def resolve_ids(db: Database, ids: list[str]) -> dict[str, str]:
    """The run that each id stands for: itself, or the first run of a duplicate event."""
    return dict(rows_of(db, "resolve_ids", ids=[id for id in ids if id.isprintable()]))


def journal_rows(run_id: str, bodies: Iterable[str]) -> list[Row]:
    try:
        return decode_journal(bodies)
    except msgspec.DecodeError as error:
        raise Conflict(
            f"The record of run {run_id} cannot be read: {error}. "
            "If a newer Keylane wrote it, use that one."
        ) from None


def find(db: Database, run_id: str) -> StoredRun:
    if not (real := resolve_ids(db, [run_id]).get(run_id)) and run_id.isprintable():
        if child := unadmitted_child(db, run_id):
            return child
        real = resolve_ids(db, [run_id]).get(run_id)  # it may have come and gone meanwhile
    states = rows_of(db, "read_run", run_id=real) if real else []
    rows = journal_rows(run_id, (row.body for row in rows_of(db, "read_journal", run_id=real)))
    if not (real and states and rows):
        if run_id.isprintable() and rows_of(db, "is_erased", run_id=run_id):
            raise NotFound(f"The run {run_id} was erased.")
        raise no_such_run(run_id)
    if not isinstance(rows[0], Admit):
        raise Conflict(f"The record of run {run_id} cannot be read: it has lost its event.")
    return StoredRun(real, states[0], rows, SalvagedRecord(rows))


def unadmitted_child(db: Database, run_id: str) -> StoredRun | None:
    """One that is delayed, or on its way to the scheduler. Its row has its `submit` and `due`."""
    for row in rows_of(db, "read_unadmitted_child", run_id=run_id):
        submit = msgspec.json.decode(row.submit, type=Submit)
        event = submit.event
        rows: list[Row] = [
            Admit(event=event, payload=submit.payload, seq=0, state="held", at=event.at)
        ]
        if row.cancel:
            rows.append(Note(1, event.at, "cancel", decode(row.cancel)))
        return StoredRun(run_id, row, rows, SalvagedRecord(rows))
    return None


def no_such_run(run_id: str) -> NotFound:
    return NotFound(f"No run has the id {run_id}. See `keylane runs list`.")


def agent_names(db: Database) -> list[str]:
    return [row.agent for row in rows_of(db, "agent_names")]


def list_runs(
    db: Database, *, before: str | None = None, limit: int = 100, **filters: Any
) -> list[RunSummary]:
    """Newest first. It takes the fields of `RunFilter`, and the last run's id as `before`."""
    return Matching(db, RunFilter(**filters)).newest(limit, before)


def read_results(db: Database, ids: list[str], artifacts: Artifacts) -> dict[str, Result | None]:
    """Of the runs that have ended, as the results topic has them. None for a pending finish."""
    found: dict[str, Result | None] = {}
    for run_id, bodies in rows_of(db, "read_ended_journals", ids=ids):
        if bodies is None:
            found[run_id] = None
            continue
        record = SalvagedRecord(journal_rows(run_id, bodies))
        output = None
        if record.ended:
            artifact = record.ended.output.artifact
            if artifact and artifact.size <= MAX_PUBLISHED_BYTES:
                output = decode(artifacts.read_bytes(artifact))
            else:
                output = shown(record.ended.output)
        found[run_id] = result_of(record, output)
    return found
