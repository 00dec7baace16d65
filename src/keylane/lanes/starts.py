"""Where each connector starts: fixed once, by the first router that sees it.

Routers append proposals to partition 0 of `positions`, each under a key of its own, and the first
in the log stands. They are written outside transactions, so a dead router never holds them up.
"""

import threading
import uuid
from collections.abc import Sequence
from typing import Literal

import msgspec
import structlog
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, TopicDescription  # type: ignore[attr-defined]

from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.job import unreadable
from keylane.streams.topic_ids import same_topic

log = structlog.get_logger()

_PARTITION = 0


class Reading(msgspec.Struct, frozen=True):
    """What a position belongs to. No connector's name is part of it."""

    role: str
    topic: str
    agent: str


class Start(msgspec.Struct, frozen=True, kw_only=True):
    v: Literal[1] = 1
    reading: Reading
    topic_id: str | None  # None: the topic did not exist yet
    offsets: list[int]

    def offset(self, topic_id: str, partition: int) -> int:
        """A partition or topic that was created later is read from its beginning."""
        known = self.topic_id is not None and same_topic(self.topic_id, topic_id)
        return self.offsets[partition] if known and partition < len(self.offsets) else 0


_decode = msgspec.json.Decoder(Start).decode


class Starts:
    """A router's loops share one, so that no run ends before the outbound starts are fixed."""

    def __init__(self, settings: Settings, from_earliest: dict[Reading, bool]) -> None:
        self._settings = settings
        self._from_earliest = from_earliest
        self._partition = settings.topic("positions"), _PARTITION
        self._fixed: dict[Reading, Start] = {}
        self._loaded = False
        self._lock = threading.Lock()

    def __getitem__(self, reading: Reading) -> Start:
        return self._fixed[reading]

    def __contains__(self, reading: Reading) -> bool:
        return reading in self._fixed

    def fix(self, admin: AdminClient) -> None:
        """Give each new reading its start. One whose topic cannot be inspected waits."""
        with self._lock:
            if not self._loaded:
                topics.ensure_topics(self._settings)
                self._load(admin)
            new = [reading for reading in self._from_earliest if reading not in self._fixed]
            if new and (proposals := self._propose(admin, new)):
                self._write(proposals)
                self._load(admin)
                for proposal in proposals:
                    self._announce(self._fixed[proposal.reading])

    def _load(self, admin: AdminClient) -> None:
        ends = clients.end_offsets(admin, [self._partition])
        for batch in clients.read_batches(self._settings, ends):
            for message in batch:
                try:
                    start = _decode(message.value() or b"")
                except msgspec.DecodeError:
                    raise unreadable(message) from None
                self._fixed.setdefault(start.reading, start)
        self._loaded = True

    def _propose(self, admin: AdminClient, readings: Sequence[Reading]) -> list[Start]:
        described = topics.describe(admin, {reading.topic for reading in readings})
        proposals = []
        for reading in readings:
            try:
                proposals.append(self._start(admin, reading, described[reading.topic].result()))
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    proposals.append(Start(reading=reading, topic_id=None, offsets=[]))
                elif self._is_own(reading):
                    raise
                else:
                    event = "Cannot tell where a connector starts"
                    clients.troubles.report(reading, event, topic=reading.topic, cause=error.str())
        return proposals

    def _start(self, admin: AdminClient, reading: Reading, topic: TopicDescription) -> Start:
        partitions = [(reading.topic, number) for number in range(len(topic.partitions))]
        # The stable end, because a transaction that is still open commits after this moment.
        find = clients.first_offsets if self._from_earliest[reading] else clients.stable_offsets
        found = find(admin, partitions)
        offsets = [found[partition] for partition in partitions]
        return Start(reading=reading, topic_id=str(topic.topic_id), offsets=offsets)

    def _write(self, proposals: list[Start]) -> None:
        producer = clients.producer(self._settings)
        producer.list_topics(self._partition[0], timeout=clients.TIMEOUT)
        outcomes: list[KafkaError | None] = []
        for proposal in proposals:
            producer.produce(
                self._partition[0],
                msgspec.json.encode(proposal),
                uuid.uuid4().hex,
                _PARTITION,
                on_delivery=lambda error, _: outcomes.append(error),
            )
        if producer.flush(clients.TIMEOUT):
            outcomes.append(KafkaError(KafkaError._MSG_TIMED_OUT))
        for error in filter(None, outcomes):
            raise KafkaException(error)

    def _is_own(self, reading: Reading) -> bool:
        return reading.topic in map(self._settings.topic, ("events", "results"))

    def _announce(self, start: Start) -> None:
        reading = start.reading
        if not reading.agent:
            return
        if start.topic_id is None:
            where = "the beginning of its topic, which does not exist yet"
        elif self._from_earliest[reading]:
            where = "the earliest record of its topic"
        else:
            where = "the end of its topic, and skips the history"
        fields = msgspec.structs.asdict(reading)
        log.info(f"A new connector starts at {where}", **fields, offsets=start.offsets)
