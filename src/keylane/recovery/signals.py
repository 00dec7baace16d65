"""Signals for a key, in a recovery. None is lost, and none is taken twice without a person."""

from collections.abc import Iterable

import msgspec

from keylane.clock import from_datetime
from keylane.journal.changes import Change, Outgoing
from keylane.lanes import signals
from keylane.lanes.keys import lane_id
from keylane.messages.commands import Command, Expire, Signal
from keylane.messages.dispatch import Dispatch, Duplicate
from keylane.operations.dead_letters import read_letter
from keylane.operations.queries import rows_of
from keylane.operations.signals.expiry import expiry_of
from keylane.operations.signals.storing import keep_signals, source_of
from keylane.recovery.lanes import Lanes
from keylane.recovery.run_index import ReadProgress, RunIndex
from keylane.recovery.runs import Runs, batches
from keylane.recovery.topic_reader import RunOutcome, TopicReader
from keylane.store.database import Database
from keylane.store.renames import read_names


class Signals:
    def __init__(self, db: Database, kafka: TopicReader, lanes: Lanes, now: int) -> None:
        self._db, self._kafka, self._lanes, self._now = db, kafka, lanes, now
        self._names = read_names(db)
        self._ids: set[str] = set()
        self._expired: set[str] = set()
        self._records: set[tuple[str, str, str | None]] = set()  # lane, name and source
        self._forgotten: dict[str, int] = {}
        for row in rows_of(db, "known_key_signals"):
            self._ids.add(row.id)
            self._records.add((row.lane, row.name, row.source))
            if row.state == "expired":
                self._expired.add(row.id)
            if row.event_id:
                lanes.remember(row.lane, row.event_id, row.id, row.seen_until)

    def note_forgotten(self, outcome: RunOutcome, lane: str | None = None) -> None:
        """A run has ended, and PostgreSQL does not know which signals it took."""
        if lane is None and outcome.key is not None:
            lane = lane_id(self._names.original(outcome.agent_name), outcome.key)
        if lane:
            ended_at = from_datetime(outcome.ended_at)
            self._forgotten[lane] = max(ended_at, self._forgotten.get(lane, 0))

    def catch_up(self, kept_since: int) -> None:
        """Once the runs that had ended are. Retention may have removed the rows of older ones."""
        lanes, times = list(self._forgotten), list(self._forgotten.values())
        rows_of(self._db, "doubt_key_signals", lanes=lanes, times=times)
        sent = (each for each in self._kafka.decisions() if isinstance(each, Signal))
        missed = (it for it in sent if it.event.at >= kept_since and not self._is_known(it))
        for batch in batches(map(self._remembered, missed)):
            self.store(batch)

    def _is_known(self, signal: Signal) -> bool:
        """A record that is read again gets another id. A replay or a rewind is meant to repeat."""
        event, source = signal.event, source_of(signal)
        if event.run_id in self._ids:
            return True
        erased = ("", "", source) in self._records  # before it had arrived
        read_before = erased or (event.lane, signal.name, source) in self._records
        return read_before and not (signal.announced or event.rewind)

    def _remembered(self, signal: Signal) -> Signal:
        self._ids.add(signal.event.run_id)
        self._records.add((signal.event.lane, signal.name, source_of(signal)))
        signals.pass_on(self._lanes, signal, self._now)
        return signal

    def decide(
        self, signal: Signal, progress: ReadProgress | None, index: RunIndex
    ) -> list[Dispatch]:
        """What the scheduler would, of one that waits in `commands` or that was read again."""
        if self._is_known(signal):
            return []
        if progress and (source := signal.event.source):
            if not index.may_be_missed(source, signal.timestamp, progress):
                return []
            if until := self._lanes.seen_until(signal):
                passed = index.was_passed(source, signal.timestamp, progress)
                if passed or (signal.timestamp or 0) * 1000 < until:
                    return []
        decision = signals.pass_on(self._lanes, signal, self._now)
        if isinstance(decision, Duplicate):
            return [decision] if signal.announced and decision.of != decision.run_id else []
        return [self._remembered(signal)]

    def store(self, decisions: Iterable[Dispatch]) -> None:
        keep_signals(self._db, decisions, self._forgotten)

    def expire_again(self, commands: Iterable[Command], commands_lost: bool) -> None:
        """The dead letters say which expiries have got through."""
        pending = {it.signal.event.run_id: it for it in commands if isinstance(it, Expire)}
        if not (self._ids or pending):
            return
        letters = (
            read_letter(self._kafka.settings, message)
            for message in self._kafka.read("dead-letters")
        )
        done = {each.letter.run_id for each in letters if each.letter.role == "scheduler"}
        settled = [*self._ids.intersection(done), *pending]
        rows_of(self._db, "note_expired_signals", ids=settled)
        again: list[Outgoing] = [
            ("commands", each.signal.event.lane.encode(), msgspec.json.encode(each))
            for id, each in pending.items()
            if id not in done
        ]
        lost = self._expired.difference(done, pending) if commands_lost else ()
        rows = rows_of(self._db, "read_expired_signals", ids=list(lost))
        again += (expiry_of(row, self._now) for row in rows)
        Runs(self._db).apply(Change("", outgoing=[each]) for each in again)
