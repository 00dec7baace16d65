"""A loop's transactions, under one transactional id.

A user's topic rejects a whole batch for one record, and also for the batch's own size. So after a
rejection the same input is written one record at a time, to isolate those to be dead-lettered.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from keylane import clock
from keylane.errors import Unreachable
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.clients import TIMEOUT, Partition
from keylane.streams.output import Batch, KafkaRecord
from keylane.streams.refusals import is_rejection

# The group's offsets cost a transaction further requests, so most transactions leave them out.
_OFFSETS_EVERY = 2.0


def transaction_timeout(settings: Settings) -> float:
    return min(max(settings.lease_seconds / 2, 5), 60)


class Transactions:
    def __init__(self, settings: Settings, name: str, *, to_user_topic: bool = False) -> None:
        """`to_user_topic`: unlike Keylane's own, that topic may be missing or refuse a record."""
        self._timeout = transaction_timeout(settings)
        self._name = name
        self._to_user_topic = to_user_topic
        self._unsent: dict[Partition, int] = {}  # positions that the group's offsets do not show
        self._offsets_due_at = 0.0
        self.rejected: dict[tuple[str, bytes | None, bytes | None], str] = {}  # with the cause
        self.to_isolate = 0  # records that are still to be written one at a time
        self._hung = False  # a call never returned, so the producer is of no more use
        errors: list[KafkaError] = []
        self._errors = errors  # of this transaction's records, if they go to a user's topic
        careful: dict[str, Any] = {
            "on_delivery": lambda error, _: errors.append(error),
            "delivery_report_only_error": True,
            "topic_metadata_propagation_max_ms": 500,
            "topic_metadata_refresh_interval_ms": 2000,
            "batch_size": 2**14,  # a topic's size limit applies to whole batches
        }
        options = careful if to_user_topic else {}
        self._producer = transactional_producer(settings, name, self._timeout, **options)

    def record_ownership(self, positions: dict[Partition, int]) -> None:
        """Have the next transaction name this id as the owner of these partitions."""
        self._unsent |= positions
        self._offsets_due_at = 0

    def overdue(self) -> list[Partition]:
        """Those whose offsets need a transaction now, even if there is nothing else to write."""
        return list(self._unsent) if clock.uptime() >= self._offsets_due_at else []

    def commit(
        self,
        batch: Batch,
        positions: dict[Partition, int],
        generation: object,
        last_check: Callable[[], None],
    ) -> bool:
        """Write all of it or none. Returns which; after an exception the outcome is unknown."""
        began, unsent = clock.uptime(), self._unsent | positions
        with_offsets = self._to_user_topic or began >= self._offsets_due_at
        self._errors.clear()
        self._producer.begin_transaction()
        try:
            self._write(batch, unsent if with_offsets else {}, generation)
            last_check()
            self._retry_once(self._producer.commit_transaction)
        except (_Refused, KafkaException) as failure:
            if isinstance(failure, KafkaException) and not failure.args[0].txn_requires_abort():
                raise
            self._abort(failure.args[0], batch)
            return False
        self.to_isolate = max(0, self.to_isolate - len(batch.records))
        self.rejected.clear()
        if with_offsets:
            self._unsent, self._offsets_due_at = {}, began + _OFFSETS_EVERY
        else:
            self._unsent = unsent
        return True

    def close(self) -> None:
        if not self._hung:
            self._producer.purge(blocking=False)

    def _write(self, batch: Batch, offsets: dict[Partition, int], generation: object) -> None:
        if self.to_isolate:
            self._produce_singly(batch.records)
        else:
            self._produce(batch.records)
        if self._to_user_topic:
            # An open transaction holds up the readers of all it wrote, so the state waits until
            # the records are accepted. If one was refused, sending the offsets raises the cause.
            if self._producer.flush(self._timeout):
                raise _Refused(KafkaError(KafkaError._MSG_TIMED_OUT))
            self._send_offsets(offsets, generation)
        self._produce(batch.state)
        if offsets and not self._to_user_topic:
            self._send_offsets(offsets, generation)

    def _produce_singly(self, records: Iterable[KafkaRecord]) -> None:
        deadline = clock.uptime() + self._timeout
        for record in records:
            try:
                self._produce([record])
                if self._producer.flush(max(0, deadline - clock.uptime())):
                    raise _Refused(KafkaError(KafkaError._MSG_TIMED_OUT))
                if self._errors:
                    raise _Refused(self._errors[0])
            except _Refused as refusal:
                if is_rejection(refusal.args[0]):
                    topic, value, key, *_ = record
                    self.rejected[topic, key, value] = refusal.args[0].str()
                raise

    def _send_offsets(self, positions: dict[Partition, int], generation: object) -> None:
        offsets = [TopicPartition(*p, offset, self._name) for p, offset in positions.items()]
        send = partial(self._producer.send_offsets_to_transaction, offsets, generation)
        # librdkafka can wait here for ever, whatever the timeout, if the producer is fenced.
        self._retry_once(partial(self._call_or_abandon, send))

    def _call_or_abandon(self, call: Callable[[float], object], timeout: float) -> None:
        done: Future[object] = Future()

        def run() -> None:
            try:
                done.set_result(call(timeout))
            except Exception as error:
                done.set_exception(error)

        # A daemon, unlike an executor's thread, does not keep the process from ending.
        threading.Thread(target=run, name="watchdog", daemon=True).start()
        try:
            done.result(timeout + 2)
        except TimeoutError:
            self._hung = True
            raise Unreachable(f"the client has not answered for {timeout + 2:g} s") from None

    def _produce(self, records: Iterable[KafkaRecord]) -> None:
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

    def _retry_once(self, call: Callable[[float], None]) -> None:
        try:
            call(self._timeout)
        except KafkaException as failure:
            if not failure.args[0].retriable():
                raise
            call(self._timeout)

    def _abort(self, cause: KafkaError, batch: Batch) -> None:
        if self._to_user_topic and any(map(is_rejection, [cause, *self._errors])):
            self.to_isolate = max(self.to_isolate, len(batch.records))
        self._offsets_due_at = 0  # an abort may renew the id, so the group must vouch for it again
        if cause.code() not in (KafkaError.ILLEGAL_GENERATION, KafkaError.REBALANCE_IN_PROGRESS):
            event = "A transaction was aborted and will be tried again"
            group = self._name.rpartition(".")[0]
            clients.problems.report((group, cause.code()), event, group=group, cause=cause.str())
        self._retry_once(self._producer.abort_transaction)


class _Refused(Exception):
    """The producer did not take a record."""


def transactional_producer(
    settings: Settings, name: str, timeout: float, **overrides: Any
) -> Producer:
    producer = clients.producer(
        settings,
        transactional_id=name,
        transaction_timeout_ms=round(timeout * 1000),
        retry_backoff_ms=1,
        retry_backoff_max_ms=250,
        **overrides,
    )
    # Without a connection, the search for the coordinator would start half a second late.
    producer.list_topics(settings.topic("positions"), timeout=TIMEOUT)
    producer.init_transactions(TIMEOUT)
    return producer
