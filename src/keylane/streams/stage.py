"""A handler with a changelog-backed table for each partition of its input."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, Literal

import msgspec
from confluent_kafka import Message
from confluent_kafka.admin import AdminClient
from prometheus_client import Gauge

from keylane.errors import KeylaneError, Mismatch
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, offset_of
from keylane.streams.handler import Handler, Row
from keylane.streams.job import Task, decoded, resume_at, unreadable
from keylane.streams.output import Batch, KafkaRecord
from keylane.streams.rows import NEWEST_VERSION, VERSION, RowStore, header_of
from keylane.streams.stamps import StampLog
from keylane.streams.table import ChangelogTable

MEMORY_LIMIT = 160 * 2**20  # for the rows of all partitions together
_WAKE_LIMIT = 5000  # rows of one partition in one transaction
_POSITION_KEY = b"\xffposition"  # not UTF-8, so no row has this key
_ROW_START = b"[%d," % VERSION


class _StagePosition(msgspec.Struct, gc=False):
    v: Literal[1]
    offset: int
    partitions: int


class _Versioned(msgspec.Struct):
    v: int = VERSION


_decode_position = msgspec.json.Decoder(_StagePosition).decode


@dataclass
class Stage(Generic[Row]):
    """A `Job` for a `Loop`. `gauge` counts this process's rows by their `label`, if any."""

    settings: Settings
    source: str  # this and the changelog are topics' full names
    changelog: str
    row_type: Any
    handler: Handler[Row]
    label: Callable[[Row], str | None] | None = None
    gauge: Gauge | None = None
    memory_limit: int = MEMORY_LIMIT
    in_order: str | None = None  # the topic that `Output.send_in_order` writes to

    def __post_init__(self) -> None:
        internal = self.source in map(self.settings.topic, topics.INTERNAL_INPUTS)
        self.consumed = self.source if internal else None
        self.partitions = self.in_order_partitions = 0
        self.ready = True

    def topics(self, admin: AdminClient) -> dict[str, str]:
        self.partitions = self.partitions or topics.ensure_topics(self.settings)
        if self.in_order and not self.in_order_partitions:
            described = topics.describe(admin, [self.in_order])[self.in_order].result()
            self.in_order_partitions = len(described.partitions)
        found = topics.describe(admin, [self.source])[self.source].result()
        self._check_count(len(found.partitions), self.partitions)
        return {self.source: str(found.topic_id)}

    def restore(
        self, admin: AdminClient, partitions: list[Partition], cancel: threading.Event
    ) -> dict[Partition, Task]:
        rows = {number: RowStore(self.memory_limit // self.partitions) for _, number in partitions}
        # Before the replay: if this process stalls, another may read on and trim past its position.
        first = clients.first_offsets(admin, partitions)
        positions = self._replay(admin, rows, cancel)
        if cancel.is_set():
            return {}
        ends = clients.end_offsets(admin, partitions)
        tasks: dict[Partition, Task] = {}
        for partition in partitions:
            number = partition[1]
            rows[number].replayed()
            in_range = first[partition] <= positions.get(number, 0) <= ends[partition]
            if self.consumed and not in_range:
                raise self._refusal(partition, positions.get(number))
            stored = positions.get(number, first[partition])
            position = resume_at(partition, stored, first[partition], ends[partition])
            tasks[partition] = _TableTask(self, number, rows[number], position, position != stored)
        return tasks

    def _refusal(self, partition: Partition, position: int | None) -> KeylaneError:
        """Nothing but this stage removes its input, so state or records have been lost."""
        if position is None:
            lost, reason = self.changelog, f"The topic {self.changelog} has lost its records."
        else:
            lost = self.source
            reason = f"The topic {lost} [{partition[1]}] no longer has the offset {position}."
        with closing(StampLog(self.settings)) as log:  # or it would pass once the topic has grown
            log.refuse(reason, [lost.removeprefix(self.settings.topic(""))])
        return Mismatch(reason)

    def _replay(
        self, admin: AdminClient, rows: dict[int, RowStore], cancel: threading.Event
    ) -> dict[int, int]:
        """Fill the rows from the changelog. Returns the positions that were stored with them."""
        positions = {}
        ends = clients.end_offsets(admin, [(self.changelog, number) for number in rows])
        for batch in clients.read_batches(self.settings, ends, cancel):
            changes: dict[Any, dict[Any, Any]] = defaultdict(dict)
            for message in batch:
                key, value = message.key(), message.value()
                if key == _POSITION_KEY:
                    position = decoded(_decode_position, message)
                    self._check_count(self.partitions, position.partitions)
                    positions[message.partition() or 0] = position.offset
                elif (
                    value is None
                    or value.startswith(_ROW_START)
                    or decoded(header_of, message).v == NEWEST_VERSION
                ):
                    changes[message.partition()][key] = value
                else:
                    raise unreadable(message)
            for number, changed in changes.items():
                rows[number].replay(changed)
        return positions

    def _check_count(self, count: int, former: int) -> None:
        if count != former:
            raise KeylaneError(
                f"{self.source} has {count} partitions and had {former}. A changed partition "
                "count moves keys away from their state. Use a new KEYLANE_ENVIRONMENT."
            )


def position_record(changelog: str, number: int, offset: int, partitions: int) -> KafkaRecord:
    """The record, in a changelog's partition, that says where its stage reads on."""
    value = msgspec.json.encode(_StagePosition(1, offset, partitions))
    return changelog, value, _POSITION_KEY, number, None


def read_changelog(
    admin: AdminClient,
    settings: Settings,
    partitions: list[Partition],
    on_row: Callable[[Message], object] = lambda _: None,
) -> dict[int, int]:
    """For readers other than the stage. Returns the positions, by partition number."""
    positions = {}
    for batch in clients.read_batches(settings, clients.end_offsets(admin, partitions)):
        for message in batch:
            if message.key() == _POSITION_KEY:
                positions[message.partition() or 0] = decoded(_decode_position, message).offset
            else:
                on_row(message)
    return positions


class _TableTask(Generic[Row]):
    def __init__(
        self, job: Stage[Row], number: int, rows: RowStore, position: int, unsaved: bool
    ) -> None:
        self.position = self._reached = position
        self._job = job
        self._number = number
        self._rows = rows
        self._table = ChangelogTable(rows, job.row_type, job.label, job.gauge)
        self._unsaved = unsaved
        self._due = rows.next_due()

    def due(self) -> int | None:
        return 0 if self._unsaved else self._due

    def process(self, messages: Sequence[Message], out: Batch, now: int) -> int:
        job, table = self._job, self._table
        out.partition, out.partitions = self._number, job.partitions
        out.in_order_partition = self._number % (job.in_order_partitions or 1)
        self._reached = offset_of(messages[-1]) + 1 if messages else self.position
        if messages:
            # Rows are often named after the key of the records that concern them.
            self._rows.load(key for message in messages if (key := message.key()))
            job.handler.handle(messages, table, out, now)
            if job.consumed:
                _refuse_newer(out.dead_lettered)
            out.dead_lettered.clear()
        now = out.timers.get((job.source, self._number), now)
        if self._due is not None and self._due <= now and (keys := table.due(now, _WAKE_LIMIT)):
            job.handler.wake(keys, table, out, now)
        for key, value, _ in table.changes():
            out.store(job.changelog, self._number, key, value)
        position = position_record(job.changelog, self._number, self._reached, job.partitions)
        out.state.append(position)
        return self._reached

    def commit(self) -> None:
        self._table.commit()
        self.position, self._unsaved = self._reached, False
        self._due = self._rows.next_due()

    def roll_back(self) -> None:
        self._table.roll_back()

    def close(self) -> None:
        self._table.close()


def _refuse_newer(dead_lettered: list[Message]) -> None:
    """One of Keylane's own records is no dead letter just because a newer version wrote it."""
    for message in dead_lettered:
        try:
            version = msgspec.json.decode(message.value() or b"", type=_Versioned).v
        except (ValueError, RecursionError):
            continue
        if version > VERSION:
            raise unreadable(message)
