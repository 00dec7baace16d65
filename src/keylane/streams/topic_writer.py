"""Writes to one topic, outside any transaction, so that its trouble holds up no other topic."""

import time
from collections.abc import Iterable

from confluent_kafka import KafkaError, KafkaException

from keylane import metrics
from keylane.settings import Settings
from keylane.streams import clients

RETRY_SECONDS = 1.0
_MESSAGE_TIMEOUT_MS = 15_000


class TopicWriter:
    """Takes one batch at a time. A batch that is not confirmed may still have been written.

    Only the first batch that the topic does not take is waited for. The writer is then `blocked`,
    and looks at later ones without waiting, until one gets through.
    """

    def __init__(self, settings: Settings, role: str, name: str) -> None:
        """`name` is the topic's short name."""
        self._settings = settings
        self._role = role
        self._topic = settings.topic(name)
        self._gauge = metrics.TOPIC_BLOCKED.labels(role, self._topic)
        self._retry_at = 0.0
        self.heard_at = 0.0  # when Kafka last answered, by `time.monotonic`
        self._clear()
        self._connect()

    @property
    def free(self) -> bool:
        return not self._sending and time.monotonic() >= self._retry_at

    def probe(self, timeout: float) -> None:
        """Fetch the topic's metadata. Raises KafkaException if no broker answers."""
        self._producer.list_topics(self._topic, timeout=timeout)
        self.heard_at = time.monotonic()

    def send(self, records: Iterable[tuple[bytes | None, bytes | None]]) -> None:
        """Start sending these keys and values. The writer must be free."""
        self._sending = True
        try:
            for key, value in records:
                self._producer.produce(self._topic, value, key)
        except KafkaException as failure:
            self._errors.append(failure.args[0])
        except BufferError:
            self._errors.append(KafkaError(KafkaError._QUEUE_FULL))

    def confirm(self, timeout: float) -> bool:
        """True, once, when Kafka has taken the whole batch."""
        self._producer.poll(0)
        if not self._sending:
            return False
        unanswered = self._producer.flush(0 if self.blocked or self._errors else timeout)
        if self._errors:
            self._block(self._errors[0].str())
            self._reconnect()
            self._retry_at = time.monotonic() + RETRY_SECONDS
        elif unanswered:
            self._block("it does not confirm them")
        else:
            self.heard_at = time.monotonic()
            self._clear()
        return not self.blocked

    def unblock(self) -> None:
        """Give up what the topic has not taken, for the caller no longer needs it sent."""
        if self.blocked:
            self._reconnect()
            self._clear()

    def close(self) -> None:
        self._producer.purge(blocking=False)

    def _connect(self) -> None:
        errors: list[KafkaError] = []
        self._errors = errors
        self._producer = clients.producer(
            self._settings,
            on_delivery=lambda error, _: errors.append(error),
            delivery_report_only_error=True,
            message_timeout_ms=_MESSAGE_TIMEOUT_MS,
            queue_buffering_max_messages=0,
            linger_ms=20,  # a flush sends at once
        )

    def _reconnect(self) -> None:
        self.close()
        self._connect()
        self._sending = False

    def _clear(self) -> None:
        self._sending = self.blocked = False
        self._gauge.set(0)

    def _block(self, cause: str) -> None:
        self.blocked = True
        self._gauge.set(1)
        where = {"role": self._role, "topic": self._topic}
        event = "A topic takes no records; they wait for it"
        clients.problems.report((self._role, self._topic), event, **where, cause=cause)
