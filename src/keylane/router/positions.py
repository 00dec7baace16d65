"""Reading topics on behalf of agents, each of which has its own position in each partition.

A partition's owner moves the positions of the agents that it knows and carries the others along
unchanged. So routers with different connectors can take turns, and neither skip nor repeat.
Agents that have taken each other's place move together: see `sharing`.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import structlog
from confluent_kafka import KafkaError, KafkaException, Message
from confluent_kafka.admin import AdminClient
from msgspec import structs

from keylane.router.notices import waiting_text
from keylane.router.position_records import (
    Position,
    PositionKey,
    Reading,
    position_record,
    read_positions,
    topology_key,
)
from keylane.router.rewinds import Reruns, marked, rewound_key
from keylane.router.starts import Readers, Starts
from keylane.scrubbing import scrub
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, offset_of
from keylane.streams.handler import Output
from keylane.streams.job import Task, resume_at
from keylane.streams.output import Batch
from keylane.streams.topic_ids import best_id, same_topic
from keylane.streams.waiting import Wait
from keylane.streams.watcher import Reconnect

log = structlog.get_logger()

Deliver = Callable[[Message, Sequence[str], Output, int], None]


class Destination(Protocol):
    def prepare(self, sources: Sequence[str]) -> None:
        """Called with the topics that exist, before any of them is read. It may block."""

    def deliver_from(self, topic: str) -> Deliver:
        """What takes a record of this topic, with the agents that have yet to see it.

        It does no I/O. For slow work it has `Output.prepared`, which holds up that partition alone.
        """


class ReadingJob:
    destination: Destination

    def __init__(
        self,
        settings: Settings,
        role: str,
        starts: Starts,
        destination_for: Callable[[Readers], Destination],
    ) -> None:
        self.role = role
        self.consumed: str | None = settings.topic("events")
        self.positions = settings.topic("positions")
        self.commands = settings.topic("commands")
        self._settings = settings
        self.starts = starts
        self._destination_for = destination_for
        self._in_use = False  # whether tasks may have been made for the present readers
        self._read_for(starts.readers(role))

    def _read_for(self, readers: Readers) -> None:
        readings: dict[str, list[Reading]] = {}
        for reading in readers.readings:
            readings.setdefault(reading.topic, []).append(reading)
        self._readers, self._readings = readers, readings
        self.destination = self._destination_for(readers)
        self._known: dict[str, str] = {}

    @property
    def ready(self) -> bool:
        return all(map(self._started, self._readings))

    def topics(self, admin: AdminClient) -> dict[str, str]:
        self.starts.fix(admin)
        if (readers := self.starts.readers(self.role)) != self._readers:
            if self._in_use:
                self._in_use = False
                raise Reconnect("an agent was renamed, replaced or rewound")
            self._read_for(readers)
        self._in_use = True
        found = {}
        for topic, answer in topics.describe(admin, filter(self._started, self._readings)).items():
            try:
                found[topic] = str(answer.result().topic_id)
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() < KafkaError.UNKNOWN or topic == self.consumed:
                    raise
                event = "Waiting for a connector's topic"
                clients.problems.report(topic, event, topic=topic, cause=error.str())
        if found != self._known:
            self.destination.prepare(list(found))
            self._known = found
        return found

    def restore(
        self, admin: AdminClient, partitions: list[Partition], cancel: threading.Event
    ) -> dict[Partition, Task]:
        keys = {partition: PositionKey(self.role, *partition) for partition in partitions}
        wanted = [*keys.values(), *(rewound_key(*partition) for partition in partitions)]
        described = topics.describe(admin, {topic for topic, _ in partitions})
        # Before the positions: while this process stalls, another may read on past a trim.
        first = clients.first_offsets(admin, partitions)
        stored = read_positions(self._settings, admin, wanted, cancel)
        if cancel.is_set():
            return {}
        ends = clients.end_offsets(admin, partitions)
        tasks: dict[Partition, Task] = {}
        for partition in partitions:
            topic, number = partition
            topic_id = str(described[topic].result().topic_id)
            saved = stored.get(key := keys[partition])
            offsets = dict(saved.offsets) if saved else {}
            topic_id = best_id(topic_id, saved.topic_id if saved else None)
            if saved and not same_topic(saved.topic_id, topic_id):
                # Not left to their starts: one with the zero id would pass for the new topic's.
                offsets = dict.fromkeys(offsets, 0)
                event = "The topic was created again; reading it from its beginning"
                log.warning(event, topic=topic, partition=number)
            followers = {
                each.agent: self._readers.followers(each) for each in self._readings[topic]
            }
            for reading in self._readings[topic]:
                sharers = offsets.keys() & {reading.agent, *followers[reading.agent]}
                start = self.starts.fixed[reading].offset(topic_id, number)
                offset = max((offsets[name] for name in sharers), default=start)
                offsets[reading.agent] = resume_at(
                    partition, offset, first[partition], ends[partition], agent=reading.agent
                )
            rewound = rewound_key(*partition)
            reruns = Reruns(rewound, topic_id, stored.get(rewound), followers)
            offsets = reruns.apply(self._readers.rewinds, offsets, first[partition])
            topology = self.starts.topology if key == topology_key(self._settings) else None
            position = Position(1, topic_id, _followed(offsets, followers), topology)
            unsaved = position != saved or reruns.record() is not None
            tasks[partition] = ReadingTask(self, key, followers, position, reruns, unsaved)
        return tasks

    def _started(self, topic: str) -> bool:
        return all(reading in self.starts.fixed for reading in self._readings[topic])


def _followed(offsets: dict[str, int], followers: Mapping[str, frozenset[str]]) -> dict[str, int]:
    """With each follower at its agent's offset, or at the lowest if it follows several."""
    furthest_first = sorted(followers, key=offsets.__getitem__, reverse=True)
    return offsets | {name: offsets[agent] for agent in furthest_first for name in followers[agent]}


class ReadingTask:
    def __init__(
        self,
        job: ReadingJob,
        key: PositionKey,
        followers: Mapping[str, frozenset[str]],
        position: Position,
        reruns: Reruns,
        unsaved: bool,
    ) -> None:
        self._job = job
        self._key = key
        self._agents = list(followers)
        self._followers = followers
        self._committed = self._reached = position
        self._reruns = reruns
        self._unsaved = unsaved
        self._waits = job.starts.notices.waits(key)

    @property
    def position(self) -> int:
        return min(self._committed.offsets[agent] for agent in self._agents)

    @property
    def offsets(self) -> dict[str, int]:
        """How far each agent has read, whether or not it was rewound since."""
        offsets = self._committed.offsets
        return {agent: self._reruns.reached(agent, offsets[agent]) for agent in self._agents}

    @property
    def topic_id(self) -> str:
        return self._committed.topic_id

    def due(self) -> int | None:
        return 0 if self._unsaved else None

    def process(self, messages: Sequence[Message], out: Batch, now: int) -> int:
        deliver = self._job.destination.deliver_from(self._key.topic)
        if self._reruns.covers(self.position):
            deliver = partial(self._deliver_again, deliver, out)
        agents, offsets = self._agents, self._committed.offsets
        furthest = max(offsets[agent] for agent in agents)
        reached = offset_of(messages[-1]) + 1 if messages else self.position
        try:
            for message in messages:
                if (offset := offset_of(message)) >= furthest:
                    deliver(message, agents, out, now)
                else:
                    deliver(message, [each for each in agents if offsets[each] <= offset], out, now)
        except Wait as wait:
            out.waits[self._key.topic, self._key.partition] = wait.with_traceback(None)
            for probe in self._waits if wait.cause else ():
                probe.fails(offset, partial(waiting_text, probe, scrub(wait.cause or "")))
            if (reached := offset) == self.position and not self._unsaved:
                self._reached = self._committed
                return reached
        for probe in self._waits if reached > self.position else ():
            probe.well = True
        self._move(self._agents, reached, out)
        return reached

    def _deliver_again(
        self,
        deliver: Deliver,
        out: Batch,
        message: Message,
        agents: Sequence[str],
        _: Output,
        now: int,
    ) -> None:
        rewinds, before = self._reruns.wanted(offset_of(message), agents), len(out.records)
        if rewinds:
            deliver(message, list(rewinds), out, now)
        timestamp = message.timestamp()[1]
        out.records[before:] = [
            marked(record, rewinds, timestamp) if record[0] == self._job.commands else record
            for record in out.records[before:]
        ]

    def pass_to(self, reached: int, out: Batch, *, end_rewinds: bool) -> None:
        """For a recovery, which has routed what is new. A rewound agent still gets its history."""
        offsets = self._committed.offsets
        rewound = [agent for agent, furthest in self.offsets.items() if offsets[agent] < furthest]
        for agent in rewound:
            self._reruns.resume_at(agent, reached)
            if end_rewinds:
                event = "A rewind was unfinished when Kafka lost its positions; it goes no further"
                log.warning(
                    event, topic=self._key.topic, partition=self._key.partition, agent=agent
                )
        self._unsaved = True
        self._move([a for a in self._agents if end_rewinds or a not in rewound], reached, out)

    def _move(self, agents: Sequence[str], reached: int, out: Batch) -> None:
        if self._unsaved and (rewound := self._reruns.record()):
            out.store(self._job.positions, rewound[2], *rewound[:2])
        offsets = self._committed.offsets
        moved = {agent: max(offsets[agent], reached) for agent in agents}
        offsets = _followed(offsets | moved, self._followers)
        self._reached = structs.replace(self._committed, offsets=offsets)
        key, value, partition = position_record(self._key, self._reached)
        out.store(self._job.positions, partition, key, value)

    def commit(self) -> None:
        self._committed, self._unsaved = self._reached, False

    def roll_back(self) -> None:
        """Nothing changes before `commit`."""

    def close(self) -> None:
        for probe in self._waits:
            probe.restart()
