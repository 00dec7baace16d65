"""Routes what the source topics and `events` hold beyond the runs that are known.

No router could: only here can a record be compared with PostgreSQL's runs.
"""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from confluent_kafka import Message

from keylane.errors import KeylaneError
from keylane.formats.codec import Unavailable
from keylane.messages.commands import Signal, Submit
from keylane.messages.results import Source
from keylane.recovery.diagnosis import Diagnosis
from keylane.recovery.run_index import ReadProgress, RunIndex
from keylane.recovery.topic_reader import TopicReader
from keylane.router.decoding import origin_of
from keylane.router.position_records import ROUTER, Reading
from keylane.router.positions import ReadingJob, ReadingTask
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, offset_of
from keylane.streams.output import Batch, KafkaRecord

_decode_submit = msgspec.json.Decoder(Submit | Signal).decode


class Routed(NamedTuple):
    submit: Submit | Signal
    timestamp: int | None  # of its record
    progress: ReadProgress | None  # None for an event that was sent, which is known by its run id


class Sources:
    def __init__(
        self,
        kafka: TopicReader,
        job: ReadingJob,
        diagnosis: Diagnosis,
        index: RunIndex,
        deployed_at: dict[str, int],
    ) -> None:
        """`deployed_at`: when each agent was first deployed, in milliseconds."""
        self.records: list[KafkaRecord] = []  # positions and dead letters
        self._kafka, self._job = kafka, job
        self._diagnosis, self._run_index, self._deployed_at = diagnosis, index, deployed_at
        self._letters = kafka.settings.topic("dead-letters")
        self._letter_limit = 0

    def route(self, now: int, *, from_start: bool) -> Iterator[Routed]:
        """`from_start`: also the records that the routers had passed."""
        settings, admin = self._kafka.settings, self._kafka.admin
        names = self._job.topics(admin)
        self._letter_limit = topics.record_limit(admin, self._letters)
        partitions = [each for name in names for each in clients.partitions_of(admin, name)]
        tasks = self._job.restore(admin, partitions, threading.Event())
        first = clients.first_offsets(admin, partitions)
        ends = clients.stable_offsets(admin, partitions)
        trailing = {}
        if "positions" in self._diagnosis.lost and not self._diagnosis.topics_are_new:
            trailing = self._kafka.group_offsets(ROUTER, partitions)
        for partition, task in tasks.items():
            assert isinstance(task, ReadingTask)
            by_agent = self._progress(partition, task, trailing.get(partition, 0), now)
            begins = {agent: progress.position for agent, progress in by_agent.items()}
            if from_start:
                begins = {agent: self._start(partition, task, agent) for agent in by_agent}
            start = {partition: max(first[partition], min(begins.values()))}
            for message in clients.read_range(settings, {partition: ends[partition]}, start):
                due = {a: p for a, p in by_agent.items() if begins[a] <= offset_of(message)}
                yield from self._route(message, due, now)
            moved = self._batch()
            # If Kafka has lost positions, a rewind may have got further than it seems.
            task.pass_to(ends[partition], moved, end_rewinds=self._diagnosis.is_lost("positions"))
            self.records += moved.state

    def _progress(
        self, partition: Partition, task: ReadingTask, trailing: int, now: int
    ) -> dict[str, ReadProgress]:
        offsets, certain = task.offsets, not self._diagnosis.is_lost("positions")
        by_agent = {}
        for agent, offset in offsets.items():
            earliest = self._job.starts.from_earliest[Reading(ROUTER, partition[0], agent)]
            since = 0 if earliest or certain else self._deployed_at.get(agent, now // 1000)
            position = offset if certain else trailing
            by_agent[agent] = ReadProgress(position, certain, since, offsets.keys() - {agent})
        return by_agent

    def _start(self, partition: Partition, task: ReadingTask, agent: str) -> int:
        start = self._job.starts.fixed[Reading(ROUTER, partition[0], agent)]
        lost = self._diagnosis.is_lost("positions")
        return 0 if lost else start.offset(task.topic_id, partition[1])

    def _route(
        self, message: Message, by_agent: dict[str, ReadProgress], now: int
    ) -> Iterator[Routed]:
        origin = origin_of(message, None)
        source, timestamp = Source(origin.topic, origin.partition, origin.offset), origin.timestamp
        for agent, progress in by_agent.items():
            out = self._batch()
            try:
                self._job.destination.deliver_from(origin.topic)(message, [agent], out, now)
            except Unavailable as outage:
                raise KeylaneError(
                    f"The records of {origin.topic} cannot be read for now: {outage}. "
                    "Run `keylane recover` again once they can."
                ) from None
            for record in out.records:
                if record[0] == self._kafka.settings.topic("commands"):
                    submit = _decode_submit(record[1] or b"")
                    yield Routed(submit, timestamp, None if submit.announced else progress)
                elif record[0] == self._letters and self._run_index.is_new(
                    source, timestamp, progress
                ):
                    self.records.append(record)

    def _batch(self) -> Batch:
        return Batch(ROUTER, self._letters, self._letter_limit)
