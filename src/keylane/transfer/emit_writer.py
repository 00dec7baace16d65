"""Writes emitted records to one user's topic, each exactly once.

A batch commits with a *tally* on `positions`, which names its records. Whoever writes to the topic
next first takes the transactional id, which ends any earlier writer's transaction, and then reads
the tally. So a batch that Kafka has, and PostgreSQL still lists, is deleted and not written again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from keylane import metrics
from keylane.errors import KeylaneError
from keylane.journal.changes import Emit
from keylane.journal.emits import EmittedRecord, read_record
from keylane.messages.dead_letters import EMIT_ROLE
from keylane.messages.receipts import KEYLESS
from keylane.operations.letters.emitted import lacks_key, letter_headers
from keylane.router.tallies import Tally, read_tallies, tally_record
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.refusals import is_rejection
from keylane.streams.transactions import transaction_timeout, transactional_producer

BATCH = 500


class Waiting(NamedTuple):
    emit: Emit
    number: int
    rejected: bool | None  # None, unless a recovery has found that Kafka has it already
    erased: bool  # its run is being erased, so it may not become a dead letter


class EmitWriter:
    """Its methods block. After one has raised KafkaException, it is of no more use."""

    _producer: Producer

    def __init__(self, settings: Settings, topic: str) -> None:
        self._settings, self._topic = settings, topic
        self._role = f"{EMIT_ROLE}.{topic}"
        self._timeout = transaction_timeout(settings)
        self._errors: list[KafkaError] = []
        self._to_isolate = 0  # a topic rejects a whole batch for one record, or for its own size

    @property
    def room(self) -> int:
        return 1 if self._to_isolate else BATCH

    def open(self) -> Tally:
        errors = self._errors
        self._producer = transactional_producer(
            self._settings,
            self._settings.topic(self._role),
            self._timeout,
            on_delivery=lambda error, _: errors.append(error),
            delivery_report_only_error=True,
            topic_metadata_propagation_max_ms=500,
            topic_metadata_refresh_interval_ms=2000,
            batch_size=2**14,  # a topic's size limit applies to whole batches
        )
        self._producer.list_topics(self._topic, timeout=clients.TIMEOUT)
        return read_tallies(self._settings).get(self._topic, Tally())

    def write(self, batch: Sequence[Waiting]) -> Tally:
        """An empty tally means that the batch is to be given again, one record at a time."""
        tally = Tally(
            written=[each.emit.id for each in batch if not each.rejected],
            rejected=[each.emit.id for each in batch if each.rejected],
        )
        records = [_record_of(each.emit) for each in batch if each.rejected is None]
        try:
            self._commit(self._topic, records, tally)
        except KafkaException as failure:
            if not is_rejection(error := failure.args[0]):
                raise
            if len(batch) > 1:
                self._to_isolate = len(batch)
                return Tally()
            tally = self._set_aside(batch[0], records[0], error)
        self._to_isolate = max(0, self._to_isolate - 1)
        return tally

    def _set_aside(self, waiting: Waiting, record: EmittedRecord, error: KafkaError) -> Tally:
        size = len(record.key or b"") + len(record.value or b"")
        reason = (
            f"{self._topic} rejects the emitted record, of {size:,} bytes with its key: "
            f"{error.str()}"
        )
        if keyless := lacks_key(record.key, error):
            reason += f". It cannot be replayed: {KEYLESS}. Dismiss it, and acknowledge its run"
        ours = letter_headers(self._settings, waiting.emit, waiting.number, reason)
        letter = msgspec.structs.replace(record, headers=[*record.headers, *ours])
        tally = Tally(rejected=[waiting.emit.id], keyless=[waiting.emit.id] * keyless)
        letters = [] if waiting.erased else [letter]
        self._commit(self._settings.topic("dead-letters"), letters, tally)
        metrics.DEAD_LETTERS.labels(self._role).inc(len(letters))
        return tally

    def _commit(self, topic: str, records: list[EmittedRecord], tally: Tally) -> None:
        try:
            self._try(topic, records, tally)
        except KafkaException as failure:
            # A rejected batch leaves a gap in the client's numbers, which the next abort mends.
            if failure.args[0].code() != KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER:
                raise
            self._try(topic, records, tally)

    def _try(self, topic: str, records: list[EmittedRecord], tally: Tally) -> None:
        producer, positions = self._producer, self._settings.topic("positions")
        self._errors.clear()
        producer.begin_transaction()
        try:
            for record in records:
                self._produce(topic, record)
            # An open transaction holds up the readers of `positions`, so the records go first.
            if producer.flush(self._timeout) or self._errors:
                raise KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT))
            producer.produce(positions, *tally_record(self._topic, tally))
            producer.commit_transaction(self._timeout)
        except KafkaException as failure:
            cause = self._cause(failure.args[0])
            try:
                producer.abort_transaction(self._timeout)
            except KafkaException:
                if is_rejection(cause):  # or this writer would go on
                    raise
            raise KafkaException(cause) from None

    def _cause(self, error: KafkaError) -> KafkaError:
        """A failed transaction's records may say only that they were purged. Any call says why."""
        errors = [*self._errors, error]
        try:
            self._producer.begin_transaction()
        except KafkaException as failure:
            errors.append(failure.args[0])
        return max(errors, key=lambda each: (is_rejection(each), each.code() > 0))

    def _produce(self, topic: str, record: EmittedRecord) -> None:
        while True:
            try:
                self._producer.produce(topic, record.value, record.key, headers=record.headers)  # type: ignore[arg-type]
                return
            except BufferError:  # ends when the queue's records are sent or time out
                self._producer.poll(0.05)


def _record_of(emit: Emit) -> EmittedRecord:
    try:
        return read_record(emit.record)
    except msgspec.DecodeError as error:
        raise KeylaneError(
            f"A record that the run {emit.run_id} emitted cannot be read: {error}. "
            "If a newer Keylane wrote it, upgrade this node."
        ) from None
