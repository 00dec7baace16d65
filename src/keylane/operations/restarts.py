"""The intake's part in a restart. It comes before the position moves, and is safe to repeat."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import structlog

from keylane.engine.restarts import carrying, rules
from keylane.errors import Conflict, NotFound
from keylane.journal.entries import Carried, Row
from keylane.journal.record import SalvagedRecord
from keylane.journal.recorder import Recorder
from keylane.messages.dispatch import Admit, Append, Dispatch, Interrupt, Release
from keylane.operations.queries import now, rows_of
from keylane.operations.runs import find, journal_rows
from keylane.store.arguments import change_arguments
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL

log = structlog.get_logger()


def stretches(decisions: Sequence[Dispatch]) -> Iterator[slice]:
    """A batch in parts, so that a restart finds in PostgreSQL all that came before it."""
    start, unstored = 0, set[str]()
    for place, decision in enumerate(decisions):
        if isinstance(decision, Admit):
            unstored.add(decision.event.run_id)
        elif isinstance(decision, Append | Release | Interrupt):
            restarts = isinstance(decision, Release) and decision.restarts
            if (restarts or isinstance(decision, Interrupt)) and decision.run_id in unstored:
                yield slice(start, place)
                start, unstored = place, set()
            if not isinstance(decision, Interrupt):
                unstored.add(decision.run_id)
    yield slice(start, len(decisions))


def interrupt(db: Database, decisions: Sequence[Dispatch]) -> None:
    latest = {each.run_id: each.by for each in decisions if isinstance(each, Interrupt)}
    for run_id, by in latest.items():
        if scalar(db, SQL["interrupt_run"], {"run_id": run_id, "by": by}):
            with suppress(Conflict, NotFound):  # its claim quarantines a record that is unreadable
                _end_unstarted(db, run_id)


def _end_unstarted(db: Database, run_id: str) -> None:
    """It takes no slot, and no place of a rate limit. If a worker is quicker, that one ends it."""
    run, at = find(db, run_id), now(db)
    record, asked = run.record, run.record.interruption
    if record.started_at or record.ended or not asked or rules.answer(record, asked, None) != "now":
        return
    recorder = Recorder(record, lambda: at, None)
    change = recorder.take(0, recorder.end("cancelled", restarted_by=asked.by))
    seen = run_id, run.row.status, len(run.journal)
    db.execute(SQL["end_idle_run"], (*seen, *change_arguments([change])))


class Handover(NamedTuple):
    """Store the `rows` with their releases, and `link` once the interrupted runs have ended."""

    rows: list[tuple[str, bytes]]  # for the journals of the runs that take the place of others
    holders: dict[str, str]  # by interrupted run: the one that is given a part of its journal

    def link(self, db: Database) -> None:
        """For retention and erasure. A signal that came too late for a run goes with its events."""
        for run_id, successor in self.holders.items():
            rows_of(db, "link_restarted", run_id=run_id, successor=successor)


def hand_over(db: Database, decisions: Sequence[Dispatch]) -> Handover:
    handover = Handover([], {})
    for release in decisions:
        if not (isinstance(release, Release) and release.restarts):
            continue
        new, old = _journal(db, release.run_id), _journal(db, release.restarts)
        if not new or (successor := SalvagedRecord(new)).restarts or successor.started_at:
            continue  # a recovery may read a release again
        if not old:
            log.warning("a restarted run is no longer kept", run_id=release.restarts)
        record = SalvagedRecord(old) if old else None
        rows = carrying.rows_for(record, release.restarts, successor.admission, now(db))
        if isinstance(rows[-1], Carried):
            handover.holders[release.restarts] = release.run_id
        handover.rows.extend((release.run_id, msgspec.json.encode(row)) for row in rows)
    return handover


def _journal(db: Database, run_id: str) -> list[Row]:
    return journal_rows(
        run_id, (it.body for it in rows_of(db, "read_unless_erased", run_id=run_id))
    )
