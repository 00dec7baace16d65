"""Rebuilds the scheduler's table from PostgreSQL's open runs, and schedules in its place."""

from collections.abc import Container, Iterator
from itertools import groupby

import msgspec
from msgspec import Raw, structs

from keylane.journal.changes import as_text
from keylane.lanes import rules
from keylane.lanes.rows import SeenEvent, lane_of, seen_key
from keylane.messages.commands import Event, OnConflict, Submit
from keylane.messages.dispatch import Admit, Dispatch, Duplicate
from keylane.operations.queries import rows_of
from keylane.recovery.topic_reader import StoredRow
from keylane.store.database import Database
from keylane.store.sql import SQL
from keylane.streams.output import KafkaRecord, key_hash
from keylane.streams.rows import RowStore
from keylane.streams.table import ChangelogTable

_NO_PAYLOAD = Raw(b"{}")


class Lanes(ChangelogTable[rules.Row]):
    """Of the rows that are left in the changelog, it keeps only the event ids."""

    def __init__(self, stored_rows: dict[str, StoredRow], now: int, oldest: int) -> None:
        """`oldest`: when the oldest event that is yet to be scheduled was routed."""
        super().__init__(RowStore(0), rules.Row)
        self._stored_rows = stored_rows
        self._now, self._oldest = now, oldest
        self._ever_seen: dict[str, int] = {}
        self.lost_runs: Container[str] = ()  # their events may have another run

    def get(self, key: str) -> rules.Row | None:
        if (row := super().get(key)) is None and (stored := self._stored_rows.get(key)):
            return stored.row if self._keeps(stored.row) else None
        return row

    def _keeps(self, row: rules.Row) -> bool:
        return isinstance(row, SeenEvent) and row.run_id not in self.lost_runs

    def remember(
        self, lane: str, event_id: str, run_id: str, until: int, event: Event | None = None
    ) -> None:
        key = seen_key(lane, event_id)
        self._ever_seen[key] = until = max(until, self._ever_seen.get(key, 0))
        kept = self.get(key)
        rewound = (it for it in (event, kept) if isinstance(it, Event | SeenEvent))
        mark = next(((it.rewind, it.written_at) for it in rewound if it.rewind), (None, None))
        seen = SeenEvent(1, run_id, until, *mark)
        if until > self._oldest and kept != seen:
            self.put(key, seen, due=until)

    def seen_until(self, submit: Submit) -> int:
        """Until when its event id was taken, however long ago. Zero if it has made no run."""
        key = seen_key(submit.event.lane, submit.event_id or "")
        row = self.get(key)
        return row.until if isinstance(row, SeenEvent) else self._ever_seen.get(key, 0)

    def rebuild(self, db: Database) -> None:
        """Number each lane's runs from zero, in both stores.

        A run does not store its lane mode. One that is still held is taken to be under `coalesce`.
        """
        moves = []
        for lane, group in groupby(rows_of(db, "open_runs"), key=lambda run: run.lane):
            runs = list(group)
            replaceable = [run for run in runs[1:] if run.state == "held"][-1:]
            for seq, run in enumerate(runs):
                rule: OnConflict = "coalesce" if run in replaceable else "queue"
                event = Event(run_id=run.run_id, agent=run.agent, lane=lane, at=run.created_at)
                if rule == "coalesce":  # its result is made from its event, if it is replaced
                    event = _admission(db, run.run_id).event
                submit = Submit(event=event, payload=_NO_PAYLOAD, on_conflict=rule)
                admission = rules.submit(self, submit, self._now)
                assert isinstance(admission, rules.Admission)
                state = run.state if run.started_at else admission.admit.state
                if (seq, state) != (run.seq, run.state):
                    moves.append({"run_id": run.run_id, "seq": seq, "state": state})
        db.execute(SQL["renumber_runs"], {"moves": as_text(moves)})

    def schedule(self, submit: Submit, restored_at: int | None) -> list[Dispatch]:
        """What the scheduler would decide."""
        if restored_at:
            event = structs.replace(submit.event, restored_at=restored_at)
            submit = structs.replace(submit, event=event)
        decision = rules.submit(self, submit, self._now)
        if isinstance(decision, Duplicate):
            return [decision] if submit.announced and decision.of != decision.run_id else []
        return decision.records()

    def records(self, changelog: str, partitions: int) -> Iterator[KafkaRecord]:
        """Those that turn the stored changelog into this table."""
        written = set()
        for key, value, _ in self.changes():
            written.add(key.decode())
            partition = key_hash(lane_of(key.decode()).encode()) % partitions
            yield changelog, value, key, partition, None
        for name, (partition, row) in self._stored_rows.items():
            if name not in written and not self._keeps(row):
                yield changelog, None, name.encode(), partition, None


def _admission(db: Database, run_id: str) -> Admit:
    return msgspec.json.decode(rows_of(db, "read_journal", run_id=run_id)[0].body, type=Admit)
