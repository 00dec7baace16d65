"""The environment's identity in Kafka: stamps and beats, on partition 0 of `replays`.

That topic is compacted and never trimmed, and its readers pass over keys that they do not know.
These records are written outside transactions, so a dead process never holds them up.
"""

import uuid
from collections.abc import Callable, Collection
from typing import Literal

import msgspec
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition
from msgspec import Struct, structs

from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.job import decoded

_PREFIX = b"identity/"
# Compaction keeps a key's last record, and a slow beat may land after its successors.
_BEAT_KEYS = 64
_DELIVERY_SECONDS = 4


class Stamp(Struct, frozen=True, kw_only=True, tag="stamp"):
    """Which topics make up the environment. The first of the highest generation wins."""

    v: Literal[1] = 1
    generation: int = 0
    id: str
    at: int  # when it got this id
    born_empty: bool  # no run had passed through the topics by then
    topics: dict[str, str]  # their ids, by short name
    floors: dict[str, int] = {}  # for those with the zero id: a size that they have reached
    refusal: str | None = None  # only `keylane recover` lifts it
    restored_at: int | None = None  # when a recovery last assumed that calls were forgotten
    results_since: int = 0  # earlier results were written, and then lost

    def refused(self, reason: str, lost: Collection[str]) -> "Stamp":
        kept = {name: id for name, id in self.topics.items() if name not in lost}
        return structs.replace(self, topics=kept, refusal=self.refusal or reason)


class Beat(Struct, frozen=True, tag="beat"):
    """Says that PostgreSQL had counted this far. The store that is restored alone falls behind."""

    v: Literal[1]
    id: str
    number: int
    at: int


_decode: Callable[[bytes], Stamp | Beat] = msgspec.json.Decoder(Stamp | Beat).decode


def is_identity(message: Message) -> bool:
    return (message.key() or b"").startswith(_PREFIX)


def identity_record(message: Message) -> Stamp | Beat | None:
    return decoded(_decode, message) if is_identity(message) else None


class StampLog:
    """Reads and writes those records. Its methods raise KafkaException if Kafka is away."""

    def __init__(self, settings: Settings) -> None:
        self.admin = clients.admin(settings)
        self.stamp: Stamp | None = None
        self._beats: dict[str, Beat] = {}
        self._partition = settings.topic("replays"), 0
        self._read_to = 0
        self._producer = clients.producer(settings, message_timeout_ms=_DELIVERY_SECONDS * 1000)
        self._reader = clients.consumer(
            settings,
            settings.topic("reader"),
            isolation_level="read_uncommitted",
            enable_partition_eof=True,
        )

    def close(self) -> None:
        self._reader.close()

    @property
    def beat(self) -> Beat | None:
        """The highest beat of the current stamp's id."""
        return self._beats.get(self.stamp.id) if self.stamp else None

    def catch_up(self) -> None:
        end = clients.end_offsets(self.admin, [self._partition])[self._partition]
        if end < self._read_to:  # it is no longer the log that was read
            self.stamp, self._beats, self._read_to = None, {}, 0
            self._reader.unassign()
        if end > self._read_to and not self._reader.assignment():
            self._reader.list_topics(self._partition[0], timeout=clients.TIMEOUT)
            self._reader.assign([TopicPartition(*self._partition, OFFSET_BEGINNING)])
        while self._read_to < end:
            if (message := self._reader.poll(clients.TIMEOUT)) is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            if (error := message.error()) is None:
                self._note(message)
                self._read_to = clients.offset_of(message) + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self._read_to = clients.offset_of(message)
            else:
                raise KafkaException(error)

    def _note(self, message: Message) -> None:
        if (record := identity_record(message)) is None:
            return
        if isinstance(record, Beat):
            if record.number > self._beats.setdefault(record.id, record).number:
                self._beats[record.id] = record
        elif self.stamp is None or record.generation > self.stamp.generation:
            self.stamp = record

    def propose(self, stamp: Stamp) -> Stamp:
        """Offer a successor to the stamp that was read last. Returns the one that has won."""
        generation = self.stamp.generation + 1 if self.stamp else 0
        self._write(uuid.uuid4().hex, structs.replace(stamp, generation=generation))
        self.catch_up()
        if self.stamp is None:  # the topic was replaced meanwhile
            raise KafkaException(KafkaError(KafkaError._UNKNOWN_TOPIC))
        return self.stamp

    def refuse(self, reason: str, lost: Collection[str] = ()) -> None:
        """Store a refusal, and drop the `lost` topics from the stamp. An earlier reason stays."""
        self.catch_up()
        while self.stamp and (refused := self.stamp.refused(reason, lost)) != self.stamp:
            self.propose(refused)

    def add_beat(self, beat: Beat) -> None:
        self._write(f"{beat.id}/{beat.number % _BEAT_KEYS}", beat)

    def _write(self, key: str, record: Stamp | Beat) -> None:
        records = {_PREFIX + key.encode(): msgspec.json.encode(record)}
        clients.write(self._producer, self._partition, records, _DELIVERY_SECONDS)
