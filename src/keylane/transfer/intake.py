"""Copies the scheduler's decisions into PostgreSQL, with their position in the same transaction."""

import threading
import time
from collections.abc import Iterable, Sequence

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from keylane import metrics
from keylane.errors import KeylaneError, Mismatch
from keylane.identity.database import read_identity, store_refusal
from keylane.journal.changes import Change, Outgoing, as_text
from keylane.messages.commands import Signal
from keylane.messages.dispatch import Admit, Dispatch, receipts_in
from keylane.operations import restarts, strays
from keylane.operations.queries import apply
from keylane.operations.signals.storing import keep_signals
from keylane.settings import Settings
from keylane.store.arguments import admit_arguments
from keylane.store.database import Database, scalar
from keylane.store.renames import note_renames
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.membership import Membership
from keylane.streams.output import headers_of
from keylane.transfer.copier import Copier

BATCH = 1000
_decisions: msgspec.json.Decoder[Dispatch] = msgspec.json.Decoder(Dispatch)


class Intake(Copier):
    name = "intake"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._topic = settings.topic("dispatch")
        self._membership = Membership(settings)
        self._positions: dict[int, int] = {}  # the next offset of each partition being read
        self._noted: dict[str, str] = {}  # the renames that this connection has stored

    def serve(self, db: Database, stop: threading.Event) -> None:
        def assigned(reader: Consumer, partitions: list[TopicPartition]) -> None:
            self._locate(db, partitions)
            reader.incremental_assign(partitions)
            self.ready = True

        self._noted = {}
        reader = clients.consumer(
            self._settings, self._settings.topic("intake"), **self._membership.options()
        )
        try:
            reader.subscribe([self._topic], on_assign=assigned)
            measure_at = 0.0
            while not stop.is_set():
                self._stalls.turn()
                if time.monotonic() > measure_at:
                    measure_at = time.monotonic() + 2
                    self._measure_lag(reader)
                if (first := reader.poll(0.25)) is not None:
                    self._copy(db, reader, [first, *reader.consume(BATCH - 1, 0)])
        finally:
            metrics.forget_topic(self.name, self._topic)
            reader.close()

    def _locate(self, db: Database, partitions: list[TopicPartition]) -> None:
        stored = dict(db.execute(SQL["read_positions"]).fetchall())
        for each in partitions:
            each.offset = self._positions[each.partition] = stored.get(each.partition, 0)

    def _copy(self, db: Database, reader: Consumer, batch: list[Message]) -> None:
        messages = []
        ends: dict[int, int] = {}
        for message in batch:
            if error := message.error():
                self._on_error(db, reader, message, error)
                continue
            partition, offset = clients.partition_of(message)[1], clients.offset_of(message)
            if offset >= ends.get(partition, self._positions[partition]):  # the client may go back
                messages.append(message)
                ends[partition] = offset + 1
        if messages:
            with self._stalls.storing([(self._topic, partition) for partition in ends]):
                decisions = list(map(_decoded, messages))
                for part in restarts.stretches([decision for decision, _ in decisions]):
                    if not self._store(db, messages[part], decisions[part]):
                        self._locate_again(db, reader, ends)
                        return

    def _store(
        self, db: Database, messages: list[Message], decisions: list[tuple[Dispatch, bytes]]
    ) -> bool:
        ends = {clients.partition_of(it)[1]: clients.offset_of(it) + 1 for it in messages}
        if receipts := _receipts(messages):  # before the position moves past them
            apply(db, Change("", outgoing=receipts))
        positions = [
            {"partition": partition, "expected": self._positions[partition], "next_offset": end}
            for partition, end in ends.items()
        ]
        originals = _originals(decisions)
        if not originals.items() <= self._noted.items():  # before a worker looks for these runs
            note_renames(db, originals)
            self._noted |= originals
        decided = [decision for decision, _ in decisions]
        keep_signals(db, decided)
        restarts.interrupt(db, decided)
        handover = restarts.hand_over(db, decided)
        handover.link(db)
        arguments = as_text(positions), *admit_arguments(decisions, handover.rows)
        if stored := _admit(db, arguments, strays.collected_in(decided)):
            self._positions |= ends
        return stored

    def _locate_again(self, db: Database, reader: Consumer, ends: dict[int, int]) -> None:
        """A partition's previous reader stored a last batch after this one had been located."""
        assigned = [each for each in reader.assignment() if each.partition in ends]
        self._locate(db, assigned)
        for each in assigned:
            reader.seek(each)

    def _on_error(
        self, db: Database, reader: Consumer, message: Message, error: KafkaError
    ) -> None:
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            self._out_of_range(db, reader, TopicPartition(*clients.partition_of(message)))
        elif error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
            self._membership.lengthen_session()
            raise KafkaException(error)
        elif error.fatal():
            raise KafkaException(error)
        else:
            clients.problems(error)

    def _out_of_range(self, db: Database, reader: Consumer, partition: TopicPartition) -> None:
        first, end = reader.get_watermark_offsets(partition, timeout=clients.TIMEOUT)
        stored = dict(db.execute(SQL["read_positions"]).fetchall()).get(partition.partition, 0)
        if not first <= stored <= end:
            reason = (
                f"PostgreSQL has read {self._topic} [{partition.partition}] up to offset {stored}, "
                f"but Kafka has offsets {first} to {end}."
            )
            if identity := read_identity(db):  # the offsets may grow until it no longer shows
                store_refusal(db, identity.id, reason)
            raise Mismatch(reason)
        raise KafkaException(KafkaError(KafkaError._AUTO_OFFSET_RESET))  # so read from there

    def _measure_lag(self, reader: Consumer) -> None:
        assigned = {
            (p.topic, p.partition): self._positions[p.partition] for p in reader.assignment()
        }
        lag = clients.lag(reader, assigned)[self._topic]
        metrics.CONSUMER_LAG.labels(self.name, self._topic).set(lag)
        self._stalls.measure(reader, assigned)


def _admit(db: Database, arguments: tuple[object, ...], collected: dict[str, list[str]]) -> bool:
    """One statement, unless events came for a run that has ended: a transaction holds its lanes."""
    if (stored := scalar(db, SQL["admit_then_wake"], (*arguments, list(collected)))) is not None:
        return bool(stored)
    with db.transaction():
        if stored := scalar(db, SQL["admit"], arguments):
            strays.pass_on_late(db, collected)
    return bool(stored)


def _receipts(messages: Sequence[Message]) -> list[Outgoing]:
    return [
        ("health", key, receipt)
        for message in messages
        for key, receipt in receipts_in(headers_of(message))
    ]


def _decoded(message: Message) -> tuple[Dispatch, bytes]:
    body = message.value() or b""
    try:
        return _decisions.decode(body), body
    except msgspec.DecodeError as error:
        raise KeylaneError(
            f"Record {message.offset()} of {message.topic()} [{message.partition()}] cannot be "
            f"read: {error}. If a newer Keylane wrote it, upgrade this node."
        ) from None


def _originals(decisions: Iterable[tuple[Dispatch, bytes]]) -> dict[str, str]:
    """The renames that these runs' routers have followed."""
    return {
        name: decision.event.original
        for decision, _ in decisions
        if isinstance(decision, Admit | Signal) and decision.event.original
        for name in (decision.event.agent, decision.event.original)
    }
