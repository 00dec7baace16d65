"""Rebuilds the scheduler's table from PostgreSQL's open runs, and schedules in its place."""

from collections.abc import Container, Iterator
from itertools import groupby

from msgspec import structs

from keylane.journal.changes import as_text
from keylane.journal.record import Record
from keylane.lanes import bursts, order, rules
from keylane.lanes.rows import Held, Lane, SeenEvent, lane_of, seen_key
from keylane.messages.commands import Event, Signal, Submit
from keylane.messages.dispatch import Dismiss, Dispatch, Duplicate
from keylane.operations.queries import rows_of
from keylane.recovery.runs import Runs
from keylane.recovery.topic_reader import StoredRow
from keylane.store.database import Database
from keylane.store.sql import SQL
from keylane.streams.output import KafkaRecord, key_hash
from keylane.streams.rows import RowStore
from keylane.streams.table import ChangelogTable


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

    def seen_until(self, submit: Submit | Signal) -> int:
        """Until when its event id was taken, however long ago. Zero if it has made no run."""
        key = seen_key(submit.event.lane, submit.event_id or "")
        row = self.get(key)
        return row.until if isinstance(row, SeenEvent) else self._ever_seen.get(key, 0)

    def rebuild(self, db: Database) -> None:
        """Number each lane's runs from zero, in both stores."""
        moves, stored = [], Runs(db)
        for name, group in groupby(rows_of(db, "open_runs"), key=lambda run: run.lane):
            runs = list(group)
            held = dict(stored.records(run.run_id for run in runs if run.state == "held"))
            absorbed = _dismiss_absorbed(stored, held, self._now)
            runs = [run for run in runs if run.run_id not in absorbed]
            lane = Lane(1, seq=0, run_id=runs[0].run_id, after=1, last=0, next_seq=1)
            for run in runs[1:]:
                order.append(self, name, lane, run.run_id)
            # Any earlier one takes no more events. Nor does a first run that has no debounce.
            if seqs := [seq for seq, run in enumerate(runs) if run.run_id in held]:
                lane.held = _held(held[runs[seqs[-1]].run_id], seqs[-1], self._now)
                bursts.start_if_due(lane, 0)
            rules.store(self, name, lane)
            for seq, run in enumerate(runs):
                stays = run.started_at or (lane.held and lane.held.seq == seq)
                state = run.state if stays else "queued" if seq else "ready"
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


def _held(record: Record, seq: int, now: int) -> Held:
    """A run does not store its lane mode. One that does not collect is taken to coalesce."""
    first, *later = (
        Submit(
            event=sent.event,
            payload=sent.payload,
            on_conflict="collect" if record.collects else "coalesce",
            burst=record.admission.burst,
        )
        for sent in record.own_events
    )
    held = bursts.hold(first, seq, now)
    for each in later:
        bursts.collect(held, each)
    return held


def _dismiss_absorbed(runs: Runs, held: dict[str, Record], now: int) -> dict[str, str]:
    """Those whose event another run has, if all word of their own end was lost."""
    absorbed = {
        sent.event.run_id: run_id
        for run_id, record in held.items()
        for sent in record.own_events[1:]
        if sent.event.run_id in held
    }
    runs.admit(
        Dismiss(run_id=id, at=now, context={"collected_into": into})
        for id, into in absorbed.items()
    )
    return absorbed
