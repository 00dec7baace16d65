"""Finds the records that a user's topic will never take, so that they can be set aside.

Kafka rejects a whole batch for one record, and also for the batch's own size. So after a rejection
the same input is *sifted*: written one record at a time, where a rejection can mean only that one.
"""

from confluent_kafka import KafkaError

from keylane.streams.output import KafkaRecord

SIFTING_BATCH = 20  # records in a transaction, as each takes a round trip

_ABOUT_THE_RECORD = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
)


def is_rejection(error: KafkaError) -> bool:
    """Whether it is about what was written. Errors about the topic are waited out."""
    return error.code() in _ABOUT_THE_RECORD


class Rejections:
    def __init__(self) -> None:
        self.causes: dict[tuple[str, bytes | None, bytes | None], str] = {}
        self._to_sift = 0

    @property
    def sifting(self) -> bool:
        return self._to_sift > 0

    def suspect(self, records: int) -> None:
        self._to_sift = max(self._to_sift, records)

    def add(self, record: KafkaRecord, error: KafkaError) -> None:
        topic, value, key, *_ = record
        self.causes[topic, key, value] = error.str()

    def committed(self, records: int) -> None:
        self._to_sift -= min(records, self._to_sift)
        self.causes.clear()
