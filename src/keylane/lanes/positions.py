"""Reading topics on behalf of agents, each of which has its own position in each partition.

A partition's owner moves the positions of the agents that it knows and carries the others along
unchanged. So routers with different connectors can take turns, and neither skip nor repeat.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import msgspec
import structlog
from confluent_kafka import KafkaError, KafkaException, Message
from confluent_kafka.admin import AdminClient

from keylane.lanes.starts import Reading, Starts
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, offset_of
from keylane.streams.handler import Output
from keylane.streams.job import Task, resume_at, unreadable
from keylane.streams.output import Batch
from keylane.streams.topic_ids import best_id, same_topic

log = structlog.get_logger()

Deliver = Callable[[Message, Sequence[str], Output, int], None]
_PARTITION = 1


class Destination(Protocol):
    def prepare(self, sources: Sequence[str]) -> None:
        """Called with the topics that exist, before any of them is read. It may block."""

    def deliver_from(self, topic: str) -> Deliver:
        """What takes a record of this topic, with the agents that have yet to see it."""


class Position(msgspec.Struct, frozen=True, gc=False):
    """A partition's record on `positions`: the offset of each agent's next record."""

    v: Literal[1]
    topic_id: str
    offsets: dict[str, int]


_decode = msgspec.json.Decoder(Position).decode


class ReadingJob:
    def __init__(
        self,
        settings: Settings,
        readings: Sequence[Reading],
        starts: Starts,
        destination: Destination,
    ) -> None:
        self.role = readings[0].role
        self.consumed: str | None = settings.topic("events")
        self.positions = settings.topic("positions")
        self.destination = destination
        self._settings = settings
        self._starts = starts
        self._readings: dict[str, list[Reading]] = {}
        for reading in readings:
            self._readings.setdefault(reading.topic, []).append(reading)
        self._known: dict[str, str] = {}

    @property
    def ready(self) -> bool:
        return all(map(self._started, self._readings))

    def topics(self, admin: AdminClient) -> dict[str, str]:
        self._starts.fix(admin)
        found = {}
        for topic, answer in topics.describe(admin, filter(self._started, self._readings)).items():
            try:
                found[topic] = str(answer.result().topic_id)
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() < KafkaError.UNKNOWN or topic == self.consumed:
                    raise
                event = "Waiting for a connector's topic"
                clients.troubles.report(topic, event, topic=topic, cause=error.str())
        if found != self._known:
            self.destination.prepare(list(found))
            self._known = found
        return found

    def restore(
        self, admin: AdminClient, partitions: list[Partition], cancel: threading.Event
    ) -> dict[Partition, Task]:
        stored = self._read(admin, {self.key(partition) for partition in partitions}, cancel)
        if cancel.is_set():
            return {}
        described = topics.describe(admin, {topic for topic, _ in partitions})
        first = clients.first_offsets(admin, partitions)
        ends = clients.end_offsets(admin, partitions)
        tasks: dict[Partition, Task] = {}
        for partition in partitions:
            topic, number = partition
            topic_id = str(described[topic].result().topic_id)
            saved = stored.get(self.key(partition))
            offsets = dict(saved.offsets) if saved else {}
            topic_id = best_id(topic_id, saved.topic_id if saved else None)
            if saved and not same_topic(saved.topic_id, topic_id):
                # Not left to their starts: one with the zero id would pass for the new topic's.
                offsets = dict.fromkeys(offsets, 0)
                event = "The topic was created again; reading it from its beginning"
                log.warning(event, topic=topic, partition=number)
            for reading in self._readings[topic]:
                offset = offsets.get(reading.agent, self._starts[reading].offset(topic_id, number))
                offsets[reading.agent] = resume_at(
                    partition, offset, first[partition], ends[partition], agent=reading.agent
                )
            agents = [reading.agent for reading in self._readings[topic]]
            position = Position(1, topic_id, offsets)
            tasks[partition] = _ReadingTask(self, partition, agents, position, position != saved)
        return tasks

    def key(self, partition: Partition) -> bytes:
        return f"{self.role}/{partition[0]}/{partition[1]}".encode()

    def _started(self, topic: str) -> bool:
        return all(reading in self._starts for reading in self._readings[topic])

    def _read(
        self, admin: AdminClient, keys: set[bytes], cancel: threading.Event
    ) -> dict[bytes, Position]:
        ends = clients.end_offsets(admin, [(self.positions, _PARTITION)])
        latest = {
            key: message
            for batch in clients.read_batches(self._settings, ends, cancel)
            for message in batch
            if (key := message.key()) and key in keys
        }
        return {key: _position(message) for key, message in latest.items()}


def _position(message: Message) -> Position:
    try:
        return _decode(message.value() or b"")
    except msgspec.DecodeError:
        raise unreadable(message) from None


class _ReadingTask:
    def __init__(
        self,
        job: ReadingJob,
        partition: Partition,
        agents: list[str],
        position: Position,
        unsaved: bool,
    ) -> None:
        self._job = job
        self._topic = partition[0]
        self._key = job.key(partition)
        self._agents = agents
        self._committed = self._reached = position
        self._unsaved = unsaved

    @property
    def position(self) -> int:
        return min(self._committed.offsets[agent] for agent in self._agents)

    def due(self) -> int | None:
        return 0 if self._unsaved else None

    def process(self, messages: Sequence[Message], out: Batch, now: int) -> int:
        deliver = self._job.destination.deliver_from(self._topic)
        agents, offsets = self._agents, self._committed.offsets
        furthest = max(offsets[agent] for agent in agents)
        for message in messages:
            if (offset := offset_of(message)) >= furthest:
                deliver(message, agents, out, now)
            else:
                deliver(message, [agent for agent in agents if offsets[agent] <= offset], out, now)
        reached = offset_of(messages[-1]) + 1 if messages else self.position
        moved = {agent: max(offsets[agent], reached) for agent in agents}
        self._reached = Position(1, self._committed.topic_id, offsets | moved)
        out.store(self._job.positions, _PARTITION, self._key, msgspec.json.encode(self._reached))
        return reached

    def commit(self) -> None:
        self._committed, self._unsaved = self._reached, False

    def roll_back(self) -> None:
        """Nothing changes before `commit`."""

    def close(self) -> None:
        """It holds nothing to release."""
