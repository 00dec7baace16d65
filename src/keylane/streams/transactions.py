"""The transactional producer, and the fencing of one whose process is gone."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from confluent_kafka import (
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)

from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import TIMEOUT, Partition
from keylane.streams.output import Batch, Record
from keylane.streams.watchdog import Watchdog

# For about this long after a commit, the broker may still be writing its markers.
_SETTLING = 0.015
_STILL_PENDING = (KafkaError.UNSTABLE_OFFSET_COMMIT, KafkaError._TIMED_OUT)
_ASKING = 2  # seconds, for a group's offsets
_SWEEP = 12  # a broker looks for overdue transactions every 10 s


def _transaction_timeout(settings: Settings) -> float:
    return min(max(settings.lease_seconds / 2, 5), 60)


class Writer:
    def __init__(self, settings: Settings, owner: str, *, foreign: bool = False) -> None:
        """`foreign`: the records go to a user's topic, which may be missing or refuse them."""
        self._timeout = _transaction_timeout(settings)
        self._owner = owner
        self._foreign = foreign
        self._committed_at = 0.0
        careful = {
            "topic_metadata_propagation_max_ms": 500,
            "topic_metadata_refresh_interval_ms": 2000,
            "batch_size": 2**14,  # a topic's size limit applies to whole batches
        }
        self._producer = _transactional(settings, owner, self._timeout, careful if foreign else {})
        self._watchdog = Watchdog(self._timeout + 2)

    def commit(
        self,
        batch: Batch,
        positions: dict[Partition, int],
        generation: object,
        last_check: Callable[[], None],
    ) -> bool:
        """Write all of it or none. Returns which; after an exception the outcome is unknown."""
        self._producer.begin_transaction()
        try:
            self._write(batch, positions, generation)
            last_check()
            self._insist(self._producer.commit_transaction)
        except _Refused as refusal:
            self._abort(refusal.args[0])
            return False
        except KafkaException as failure:
            if not failure.args[0].txn_requires_abort():
                raise
            self._abort(failure.args[0])
            return False
        self._committed_at = time.monotonic()
        return True

    def close(self) -> None:
        self._watchdog.close()
        if not self._watchdog.gave_up:
            self._producer.purge(blocking=False)

    def offsets(self, positions: dict[Partition, int]) -> list[TopicPartition]:
        """Each offset names its owner, so that the next one knows whom to fence."""
        return [TopicPartition(*p, offset, self._owner) for p, offset in positions.items()]

    def _write(self, batch: Batch, positions: dict[Partition, int], generation: object) -> None:
        def send_offsets(timeout: float) -> None:
            # librdkafka can wait here for ever, whatever the timeout, if the producer is fenced.
            send = self._producer.send_offsets_to_transaction
            self._watchdog.call(partial(send, self.offsets(positions), generation, timeout))

        # Records and offsets can travel side by side. But if the broker is still ending the last
        # transaction, records are retried after a fixed 20 ms, and offsets after 1 ms.
        offsets_first = time.monotonic() < self._committed_at + _SETTLING
        if offsets_first:
            self._insist(send_offsets)
        self._produce(batch.records)
        if self._foreign:
            # An open transaction holds up the readers of all it wrote, so the state waits until
            # the records are accepted. If one was refused, sending the offsets raises the cause.
            if self._producer.flush(self._timeout):
                raise _Refused(KafkaError(KafkaError._MSG_TIMED_OUT))
            self._insist(send_offsets)
        self._produce(batch.state)
        if not (offsets_first or self._foreign):
            self._insist(send_offsets)

    def _produce(self, records: Iterable[Record]) -> None:
        produce = self._producer.produce
        for topic, value, key, partition, headers in records:
            while True:
                try:
                    if headers:
                        produce(topic, value, key, partition, headers=headers)  # type: ignore[arg-type]
                    else:
                        produce(topic, value, key, partition)
                    break
                except BufferError:  # ends when the queue's records are sent or time out
                    self._producer.poll(0.05)
                except KafkaException as failure:
                    raise _Refused(failure.args[0]) from None

    def _insist(self, call: Callable[[float], None]) -> None:
        try:
            call(self._timeout)
        except KafkaException as failure:
            if not failure.args[0].retriable():
                raise
            call(self._timeout)

    def _abort(self, cause: KafkaError) -> None:
        if cause.code() not in (KafkaError.ILLEGAL_GENERATION, KafkaError.REBALANCE_IN_PROGRESS):
            event = "A transaction was aborted and will be tried again"
            group = self._owner.rpartition(".")[0]
            clients.troubles.report((group, cause.code()), event, group=group, cause=cause.str())
        self._insist(self._producer.abort_transaction)


class _Refused(Exception):
    """The producer did not take a record."""


def _transactional(
    settings: Settings, owner: str, timeout: float, overrides: dict[str, Any]
) -> Producer:
    producer = clients.producer(
        settings,
        transactional_id=owner,
        transaction_timeout_ms=round(timeout * 1000),
        retry_backoff_ms=1,
        retry_backoff_max_ms=250,
        **overrides,
    )
    # Without a connection, the search for the coordinator would start half a second late.
    producer.list_topics(settings.topic("positions"), timeout=TIMEOUT)
    producer.init_transactions(TIMEOUT)
    return producer


def take_over(
    settings: Settings, owner: str, partitions: list[Partition], cancel: threading.Event
) -> None:
    """Return once no former owner of these partitions can still commit anything for them.

    Every transaction carries its partitions' offsets, which the broker accepts from current members
    only. So the one that remains to be waited for is a transaction whose offsets are pending. An
    owner that hands over in good order leaves none.
    """
    group = owner.rpartition(".")[0]
    deadline = time.monotonic() + _transaction_timeout(settings) + _SWEEP
    fenced = {owner}
    while not cancel.is_set():
        if time.monotonic() > deadline:
            # No transaction lives this long, so these offsets belong to none that can commit.
            event = "Kafka still shows pending offsets of an ended transaction; going on"
            clients.troubles.report((group, event), event, group=group)
            return
        try:
            _group_offsets(settings, group, partitions, stable=True)
            return
        except KafkaException as failure:
            if failure.args[0].code() not in _STILL_PENDING:
                raise
        for offset in _group_offsets(settings, group, partitions, stable=False):
            former = offset.metadata or ""
            if former.startswith(f"{group}.") and former not in fenced:
                # Taking its id aborts its open transaction now, and frees the readers behind it.
                _transactional(settings, former, TIMEOUT, {})
                fenced.add(former)
        cancel.wait(0.05)


def _group_offsets(
    settings: Settings, group: str, partitions: list[Partition], *, stable: bool
) -> list[TopicPartition]:
    # Never ask the admin client about a group: librdkafka ends the process if the coordinator has
    # moved, or if the request times out before it is found.
    isolation = "read_committed" if stable else "read_uncommitted"
    with closing(clients.consumer(settings, group, isolation_level=isolation)) as reader:
        offsets = reader.committed([TopicPartition(*p) for p in partitions], timeout=_ASKING)
    for offset in offsets:
        if offset.error:
            raise KafkaException(offset.error)
    return offsets
