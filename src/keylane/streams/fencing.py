"""Keeps a partition's former owner from committing anything more for it.

An owner's first transaction carries the partition's group offset, which names its transactional
id. The broker accepts that from a current member of the group only. The next owner reads the name,
and takes that id, after which the broker refuses all that the former one sends.
"""

import threading
import time
from contextlib import closing

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import Partition
from keylane.streams.transactions import transaction_timeout, transactional_producer

_STILL_PENDING = (KafkaError.UNSTABLE_OFFSET_COMMIT, KafkaError._TIMED_OUT)
_REQUEST_TIMEOUT = 2  # seconds, for a group's offsets
_BROKER_SWEEP_SECONDS = 12  # a broker looks for overdue transactions every 10 s


def fence(settings: Settings, transactional_id: str) -> None:
    """Taking an id also ends its open transaction, and frees the readers behind that."""
    transactional_producer(settings, transactional_id, clients.TIMEOUT)


def take_over(
    settings: Settings, member: str, partitions: list[Partition], cancel: threading.Event
) -> None:
    """Return once no former owner of these partitions can still commit anything for them.

    `member` is how this process's own transactional ids begin.
    """
    group = member.rpartition(".")[0]
    deadline = time.monotonic() + transaction_timeout(settings) + _BROKER_SWEEP_SECONDS
    fenced: set[str] = set()

    def fence_named(offsets: list[TopicPartition]) -> None:
        for former in {offset.metadata or "" for offset in offsets} - fenced:
            if former.startswith(f"{group}.") and not (
                former.startswith(member) or cancel.is_set()
            ):
                fence(settings, former)
                fenced.add(former)

    while not cancel.is_set():
        try:
            fence_named(_group_offsets(settings, group, partitions, stable=True))
            return
        except KafkaException as failure:
            if failure.args[0].code() not in _STILL_PENDING:
                raise
        # Pending offsets may yet name another owner. Most often they are the last one's.
        overdue = time.monotonic() > deadline
        fence_named(_group_offsets(settings, group, partitions, stable=False))
        if overdue:
            # No transaction lives this long, so these offsets belong to none that can commit.
            event = "Kafka still shows pending offsets of an ended transaction; going on"
            clients.problems.report((group, event), event, group=group)
            return
        cancel.wait(0.05)


def _group_offsets(
    settings: Settings, group: str, partitions: list[Partition], *, stable: bool
) -> list[TopicPartition]:
    # Never ask the admin client about a group: librdkafka ends the process if the coordinator has
    # moved, or if the request times out before it is found.
    isolation = "read_committed" if stable else "read_uncommitted"
    with closing(clients.consumer(settings, group, isolation_level=isolation)) as reader:
        offsets = reader.committed(
            [TopicPartition(*p) for p in partitions], timeout=_REQUEST_TIMEOUT
        )
    for offset in offsets:
        if offset.error:
            raise KafkaException(offset.error)
    return offsets
