"""Routes what the source topics and `events` hold beyond the runs that are known.

No router could: only here can a record be compared with PostgreSQL's runs.
"""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Message
from confluent_kafka.admin import AdminClient

from keylane.messages.commands import Submit
from keylane.messages.results import Source
from keylane.recovery.accounted import Accounted, Reader
from keylane.recovery.survey import Survey
from keylane.recovery.survivors import Survivors
from keylane.router.position_records import ROUTER, Reading
from keylane.router.positions import ReadingJob, ReadingTask
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, offset_of
from keylane.streams.output import Batch, Record

_decode_submit = msgspec.json.Decoder(Submit).decode


class Routed(NamedTuple):
    submit: Submit
    timestamp: int | None  # of its record
    reader: Reader | None  # None for an event that was sent, which is known by its run id


class Sources:
    def __init__(
        self,
        settings: Settings,
        admin: AdminClient,
        job: ReadingJob,
        found: Survey,
        accounted: Accounted,
        deployed_at: dict[str, int],
    ) -> None:
        """`deployed_at`: when each agent was first deployed, in milliseconds."""
        self.records: list[Record] = []  # positions and dead letters
        self._settings, self._admin, self._job = settings, admin, job
        self._found, self._accounted, self._deployed_at = found, accounted, deployed_at
        self._letters = settings.topic("dead-letters")
        self._letter_limit = 0

    def route(self, now: int, *, from_start: bool) -> Iterator[Routed]:
        """`from_start`: also the records that the routers had passed."""
        admin = self._admin
        names = self._job.topics(admin)
        self._letter_limit = topics.record_limit(admin, self._letters)
        partitions = [each for name in names for each in clients.partitions_of(admin, name)]
        tasks = self._job.restore(admin, partitions, threading.Event())
        first = clients.first_offsets(admin, partitions)
        ends = clients.stable_offsets(admin, partitions)
        trailing = {}
        if "positions" in self._found.lost and not self._found.reborn:
            trailing = Survivors(self._settings, admin).group_offsets(ROUTER, partitions)
        for partition, task in tasks.items():
            assert isinstance(task, ReadingTask)
            readers = self._readers(partition, task, trailing.get(partition, 0), now)
            begins = {
                agent: self._start(partition, task, agent, reader)
                if from_start
                else reader.position
                for agent, reader in readers.items()
            }
            start = {partition: max(first[partition], min(begins.values()))}
            for batch in clients.read_batches(
                self._settings, {partition: ends[partition]}, starts=start
            ):
                for message in (each for each in batch if offset_of(each) < ends[partition]):
                    due = {a: r for a, r in readers.items() if begins[a] <= offset_of(message)}
                    yield from self._route(message, due, now)
            moved = self._batch()
            task.move_to(ends[partition], moved)
            self.records += moved.state

    def _readers(
        self, partition: Partition, task: ReadingTask, trailing: int, now: int
    ) -> dict[str, Reader]:
        offsets, certain = task.offsets, not self._found.is_lost("positions")
        readers = {}
        for agent, offset in offsets.items():
            earliest = self._job.starts.from_earliest[Reading(ROUTER, partition[0], agent)]
            since = 0 if earliest or certain else self._deployed_at.get(agent, now // 1000)
            position = offset if certain else trailing
            readers[agent] = Reader(position, certain, since, offsets.keys() - {agent})
        return readers

    def _start(self, partition: Partition, task: ReadingTask, agent: str, reader: Reader) -> int:
        start = self._job.starts[Reading(ROUTER, partition[0], agent)]
        return start.offset(task.topic_id, partition[1]) if reader.certain else 0

    def _route(self, message: Message, readers: dict[str, Reader], now: int) -> Iterator[Routed]:
        topic, number = clients.partition_of(message)
        kind, stamped = message.timestamp()
        timestamp = None if kind == TIMESTAMP_NOT_AVAILABLE else stamped
        source = Source(topic, number, offset_of(message))
        for agent, reader in readers.items():
            out = self._batch()
            self._job.destination.deliver_from(topic)(message, [agent], out, now)
            for record in out.records:
                if record[0] != self._letters:
                    submit = _decode_submit(record[1] or b"")
                    yield Routed(submit, timestamp, None if submit.announced else reader)
                elif self._accounted.is_new(source, timestamp, reader):
                    self.records.append(record)

    def _batch(self) -> Batch:
        return Batch(ROUTER, self._letters, self._letter_limit)
