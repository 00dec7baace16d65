"""Carries the outbox to Kafka, at least once. The scheduler and the aggregator ignore repeats.

Each topic is served at its own pace, so one that takes no records holds back only its own.
"""

import random
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import msgspec
from msgspec import Raw

from keylane.journal.changes import Outgoing
from keylane.settings import Settings
from keylane.store.database import Database, scalar
from keylane.store.outbox import outbox_written, outgoing_in, round_wanted
from keylane.store.sql import SQL
from keylane.streams.topic_writer import TopicWriter
from keylane.transfer.copier import Copier

POLL_SECONDS = 0.5  # for rows that other processes have left
# Each round costs the scheduler a transaction. So a round waits for a quick run's end to join its
# start, and under load the rounds of all relays together are further apart.
GATHER_SECONDS = 0.01
PACE_SECONDS = 0.1
PROBE_SECONDS = 3  # with nothing to send, this is how an outage of Kafka is noticed
PROBE_TIMEOUT = 4
DELIVERY_SECONDS = 2  # for each topic: together, less than a transaction may stay idle
_OUTBOX = ("the outbox", 0)  # as the one partition that the relay reads


class _Row(NamedTuple):
    id: int
    records: list[Outgoing]
    finishes: list[str] | None  # the runs whose end is not shown until `commands` has the row
    topics: list[str]  # those that are to get it in this round

    def records_for(self, topic: str) -> list[tuple[bytes, bytes]]:
        return [(key, value) for name, key, value in self.records if name == topic]


class _Command(msgspec.Struct, gc=False):
    run_id: str | None = None  # only a `Finish` has one


_read_command = msgspec.json.Decoder(_Command).decode
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class _Channel:
    """One topic's writer, with the rows of the batch that it has yet to confirm."""

    def __init__(self, settings: Settings, topic: str) -> None:
        self.topic = topic
        self.writer = TopicWriter(settings, Relay.name, topic)
        self._batch: set[int] = set()
        self._in_part: set[int] = set()

    def send(self, rows: Sequence[_Row], withheld: set[bytes]) -> tuple[set[int], set[int]]:
        """The rows that the topic now has whole, and those that it has but for `withheld` runs.

        They may be those of an earlier round.
        """
        records, needless, batch, in_part = [], set[int](), set[int](), set[int]()
        for row in rows:
            if not (own := row.records_for(self.topic)):
                needless.add(row.id)
            elif self.topic in row.topics:
                kept = _without(own, withheld) if withheld and row.finishes else own
                (batch if len(kept) == len(own) else in_part).add(row.id)
                records += kept
        if batch or in_part:
            self._batch, self._in_part = batch, in_part
            self.writer.send(records)
        if self.writer.confirm(DELIVERY_SECONDS):
            return needless | self._batch, self._in_part
        return needless, set()

    def close(self) -> None:
        self.writer.close()


class Relay(Copier):
    name = "outbox"

    def serve(self, db: Database, stop: threading.Event) -> None:
        with (
            closing(_Channel(self._settings, "commands")) as self._commands,
            closing(_Channel(self._settings, "health")) as self._health,
        ):
            self._relay(db, stop)

    def _relay(self, db: Database, stop: threading.Event) -> None:
        self._probe()  # or the first round would wait for the metadata
        while True:
            outbox_written.clear()
            if wanted := round_wanted.is_set():
                round_wanted.clear()
            began, stopping = time.monotonic(), stop.is_set()
            idle = scalar(db, SQL["since_last_round"])
            if idle is None:  # another relay has delivered whatever this one could not
                self._commands.writer.unblock()
                self._health.writer.unblock()
            self._note_readiness()
            if idle is not None and idle < PACE_SECONDS and not (stopping or wanted):
                round_wanted.wait(PACE_SECONDS - idle + random.random() * GATHER_SECONDS)
                continue
            with self._stalls.storing([_OUTBOX]):
                sent = idle is not None and self._round(db)
            self._note_readiness()
            if stopping and not (sent and outbox_written.is_set()):
                return
            heard = max(self._commands.writer.heard_at, self._health.writer.heard_at)
            if began > heard + PROBE_SECONDS:
                self._probe()
            elif sent:
                time.sleep(GATHER_SECONDS)  # however many are waiting
                round_wanted.wait(began + PACE_SECONDS - time.monotonic())
            elif outbox_written.wait(POLL_SECONDS):
                round_wanted.wait(GATHER_SECONDS)

    def _note_readiness(self) -> None:
        """Without `health` a node still does its work, so it must stay in service."""
        self.ready = not self._commands.writer.blocked

    def _probe(self) -> None:
        for channel in (self._commands, self._health):
            channel.writer.probe(PROBE_TIMEOUT)

    def _round(self, db: Database) -> bool:
        """A row is deleted only when Kafka has taken every record in it."""
        free = [channel.topic for channel in (self._commands, self._health) if channel.writer.free]
        with db.transaction():
            [(_, _, any_erased)] = db.execute(SQL["lock_outbox"])
            found = db.execute(SQL["oldest_parcels"], [free], binary=True)
            rows = [_Row(number, outgoing_in(body), *more) for number, body, *more in found]
            if any_erased:
                _erase_keys(db, rows)
            commands, _ = self._commands.send(rows, set())
            # A verdict tells of an end too, so those runs' last receipts follow their `finish`.
            pending = {
                run_id.encode()
                for row in rows
                if row.id not in commands
                for run_id in row.finishes or ()
            }
            health, in_part = self._health.send(rows, pending)
            if sent := bool(commands or health or in_part):
                db.execute(SQL["settle_parcels"], [[*commands], [*health], [*in_part]])
        return sent


def _erase_keys(db: Database, rows: list[_Row]) -> None:
    """An erased run's result has no key or tenant. Its worker may have ended it before it heard."""
    finishes = [
        (run_id, row.records, place)
        for row in rows
        for place, (topic, _, command) in enumerate(row.records)
        if topic == "commands" and (run_id := _read_command(command).run_id)
    ]
    if not finishes:
        return
    asked = {"ids": [run_id for run_id, _, _ in finishes]}
    erased = {id for (id,) in db.execute(SQL["erased_among"], asked)}
    for run_id, records, place in finishes:
        if run_id in erased:
            topic, lane, command = records[place]
            finish = _read_fields(command)
            fields = _read_fields(finish["result"])
            context = _read_fields(fields.get("context", b"{}"))
            context.pop("tenant", None)
            result = fields | {"key": None, "tenant": None, "context": context}
            records[place] = topic, lane, msgspec.json.encode(finish | {"result": result})


def _without(receipts: list[tuple[bytes, bytes]], runs: set[bytes]) -> list[tuple[bytes, bytes]]:
    return [(key, value) for key, value in receipts if key.partition(b"/")[2] not in runs]
