"""Sends the scheduler's receipts outside its transaction, which `health` could otherwise stop.

A `queued` receipt goes just before the commit. Its run exists even after an abort, and the
aggregator ignores repeats. One that `health` does not confirm goes as a header of its run's
`dispatch` record, in the transaction, and the intake puts it in the outbox.

A `cancelled` receipt is true only once it is committed, so it always goes as such a header. It is
sent after the commit as well, which is quicker and needs no PostgreSQL.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from confluent_kafka import KafkaException

from keylane.messages.dispatch import receipt_header, receipts_in
from keylane.settings import Settings
from keylane.streams.output import Batch, KafkaRecord
from keylane.streams.topic_writer import TopicWriter

DELIVERY_SECONDS = 1


class ReceiptSender:
    def __init__(self, settings: Settings) -> None:
        self._health, self._dispatch = settings.topic("health"), settings.topic("dispatch")
        self._writer = TopicWriter(settings, "scheduler", "health")
        self._probed = False

    def __call__(self, batch: Batch) -> None:
        """Take the receipts out of a batch. Each follows its `dispatch` record there."""
        receipts = [
            (key, value) for topic, value, key, *_ in batch.records if topic == self._health
        ]
        if not receipts:
            return
        in_headers = [
            each for *_, headers in batch.records if headers for each in receipts_in(headers)
        ]
        if in_headers:
            batch.after_commit(partial(self._send, in_headers))
        if self._send(receipts):
            batch.records = [record for record in batch.records if record[0] != self._health]
        else:
            batch.records = self._attached(batch.records)

    def _send(self, receipts: Iterable[tuple[bytes | None, bytes | None]]) -> bool:
        writer = self._writer
        if not self._probed:  # or the first batch would wait for the metadata
            self._probed = True
            with suppress(KafkaException):
                writer.probe(DELIVERY_SECONDS)
        writer.confirm(0)  # an earlier batch, which shows whether the topic is back
        if not writer.free:
            return False
        writer.send(receipts)
        return writer.confirm(DELIVERY_SECONDS)

    def _attached(self, records: list[KafkaRecord]) -> list[KafkaRecord]:
        kept: list[KafkaRecord] = []
        carrier = 0
        for record in records:
            if record[0] == self._health:
                topic, value, key, partition, headers = kept[carrier]
                headers = [*(headers or ()), receipt_header(record[2] or b"", record[1] or b"")]
                kept[carrier] = topic, value, key, partition, headers
                continue
            if record[0] == self._dispatch:
                carrier = len(kept)
            kept.append(record)
        return kept
