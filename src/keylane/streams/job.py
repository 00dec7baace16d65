"""What the loop needs to know of a role: what to read, and the state behind each partition."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import structlog
from confluent_kafka import Message
from confluent_kafka.admin import AdminClient

from keylane import metrics
from keylane.errors import KeylaneError
from keylane.streams.clients import Partition
from keylane.streams.output import Batch

log = structlog.get_logger()
T = TypeVar("T")


class Task(Protocol):
    """The state of one input partition. Only the loop's thread calls it."""

    @property
    def position(self) -> int:
        """The committed offset of the next record to handle."""

    def due(self) -> int | None:
        """When `process` should be called even without records."""

    def process(self, messages: Sequence[Message], out: Batch, now: int) -> int:
        """Handle records, add the changed state to `out`, and return the position reached."""

    def commit(self) -> None: ...

    def roll_back(self) -> None: ...

    def close(self) -> None: ...


class Job(Protocol):
    """Its methods run beside the loop. They may block, and raise KafkaException to be retried."""

    @property
    def ready(self) -> bool: ...

    @property
    def consumed(self) -> str | None:
        """The input topic whose records are deleted once they have been handled."""

    def topics(self, admin: AdminClient) -> dict[str, str]:
        """The id of each topic to read. It is asked again every few seconds."""

    def restore(
        self, admin: AdminClient, partitions: list[Partition], cancel: threading.Event
    ) -> Mapping[Partition, Task]:
        """Read these partitions' state. The result is discarded if `cancel` is set."""


def resume_at(partition: Partition, position: int, first: int, end: int, **who: str) -> int:
    """A stored position, moved to the earliest record if the topic no longer has it."""
    if first <= position <= end:
        return position
    topic, number = partition
    if position < first:
        event = "Retention removed records before they were read; resuming at the earliest"
        metrics.LOST_RECORDS.labels(topic).inc(first - position)
        log.error(event, topic=topic, partition=number, lost=first - position, **who)
    else:
        event = "The topic ends before the stored position; resuming at the earliest record"
        log.error(event, topic=topic, partition=number, position=position, end=end, **who)
    return first


def decoded(decode: Callable[[bytes], T], message: Message) -> T:
    """For a record that only Keylane writes, and that must not be skipped."""
    try:
        return decode(message.value() or b"")
    except (ValueError, RecursionError):
        raise unreadable(message) from None


def unreadable(message: Message) -> KeylaneError:
    return KeylaneError(
        f"The record at offset {message.offset()} of {message.topic()}, partition "
        f"{message.partition()}, has a format that this version of Keylane does not know. "
        "It was left in place. Run the newer version that wrote it."
    )
