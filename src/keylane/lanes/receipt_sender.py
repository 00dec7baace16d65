"""Sends the scheduler's receipts outside its transaction, which `health` could otherwise stop.

They go just before the commit. The lane rules decide the same after an abort, so a receipt is true
even then, and the aggregator ignores repeats. Those that `health` does not confirm ride on the
`dispatch` record that they are about, in the transaction, and the intake puts them in the outbox.
"""

from contextlib import suppress

from confluent_kafka import KafkaException

from keylane.messages.dispatch import RECEIPT_HEADER
from keylane.settings import Settings
from keylane.streams.outlet import Outlet
from keylane.streams.output import Batch, Record

DELIVERY_SECONDS = 1


class ReceiptSender:
    def __init__(self, settings: Settings) -> None:
        self._health, self._dispatch = settings.topic("health"), settings.topic("dispatch")
        self._outlet = Outlet(settings, "scheduler", "health")
        self._probed = False

    def __call__(self, batch: Batch) -> None:
        """Take the receipts out of a batch. Each follows its `dispatch` record there."""
        receipts = [
            (key, value) for topic, value, key, *_ in batch.records if topic == self._health
        ]
        if not receipts:
            return
        if self._send(receipts):
            batch.records = [record for record in batch.records if record[0] != self._health]
        else:
            batch.records = self._attached(batch.records)

    def _send(self, receipts: list[tuple[bytes | None, bytes | None]]) -> bool:
        outlet = self._outlet
        if not self._probed:  # or the first batch would wait for the metadata
            self._probed = True
            with suppress(KafkaException):
                outlet.probe(DELIVERY_SECONDS)
        outlet.confirm(0)  # an earlier batch, which shows whether the topic is back
        if not outlet.free:
            return False
        outlet.send(receipts)
        return outlet.confirm(DELIVERY_SECONDS)

    def _attached(self, records: list[Record]) -> list[Record]:
        kept: list[Record] = []
        carrier = 0
        for record in records:
            if record[0] == self._health:
                topic, value, key, partition, headers = kept[carrier]
                receipt = b"%b %b" % (record[2] or b"", record[1] or b"")
                headers = [*(headers or ()), (RECEIPT_HEADER, receipt)]
                kept[carrier] = topic, value, key, partition, headers
                continue
            if record[0] == self._dispatch:
                carrier = len(kept)
            kept.append(record)
        return kept
