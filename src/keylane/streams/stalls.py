"""Tells when a service that is connected gets nothing done."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from confluent_kafka import Consumer, TopicPartition

from keylane.settings import Settings
from keylane.streams.clients import Partition, problems
from keylane.streams.transactions import transaction_timeout

_ABORT_DELAY = 10  # how often a broker looks for transactions that have timed out
# A producer may keep a transaction open on a user's topic for as long as a broker allows it to.
_LONGEST_TRANSACTION = 15 * 60


def patience(settings: Settings) -> float:
    """Longer than a dead writer's transaction holds its readers up."""
    return 2 * transaction_timeout(settings) + _ABORT_DELAY


@dataclass
class Attempt:
    stored: bool = True


class Stalls:
    """The service's thread tells it what happens, and any thread asks whether it is `stuck`.

    It outlasts a connection, so that a service which fails after each reconnect stays stuck.
    """

    def __init__(self, settings: Settings, service: str) -> None:
        self._service = service
        self._patience = patience(settings)
        self._ours = settings.topic("")
        self._turned_at = time.monotonic()
        self._failing: dict[Partition, tuple[float, float]] = {}  # the first and the last time
        self._held: dict[Partition, tuple[int, float]] = {}  # at this offset, since then
        self._cause: str | None = None

    @property
    def stuck(self) -> bool:
        hung = time.monotonic() > self._turned_at + self._patience
        if cause := "it waits for a call that does not return" if hung else self._cause:
            event = "A service is stuck"
            problems.report((event, self._service), event, service=self._service, cause=cause)
        return bool(cause)

    def turn(self) -> None:
        """The service's loop has come round."""
        self._turned_at = time.monotonic()

    @contextmanager
    def storing(self, partitions: Collection[Partition]) -> Iterator[Attempt]:
        """Around the commit of what it has made of these. It fails by raising, or by saying so."""
        attempt, began = Attempt(), time.monotonic()
        try:
            yield attempt
        except Exception:
            attempt.stored = False
            raise
        finally:
            now = time.monotonic()
            for partition in partitions:
                first, _ = self._failing.pop(partition, (began, now))
                if not attempt.stored:
                    self._failing[partition] = first, now
            self._judge(now)

    def measure(self, reader: Consumer, positions: dict[Partition, int]) -> None:
        """Look for partitions whose records do not arrive. Call it every few seconds."""
        now, held = time.monotonic(), {}
        for read in reader.position([TopicPartition(*partition) for partition in positions]):
            partition = read.topic, read.partition
            first, end = reader.get_watermark_offsets(read, cached=True)
            # The client's own position has also passed the transaction markers.
            reached = max(read.offset, first, positions[partition])
            before = self._held.get(partition)
            if before and before[0] == reached and not 0 <= end <= reached:
                held[partition] = before
            elif end > reached:
                held[partition] = reached, now
        self._held = held
        # One that is no longer tried has moved, or its last transaction did commit.
        self._failing = {p: at for p, at in self._failing.items() if now < at[1] + self._patience}
        self._judge(now)

    def _judge(self, now: float) -> None:
        causes = [
            f"what it reads from {topic} [{number}] cannot be passed on"
            for (topic, number), (first, last) in self._failing.items()
            if last > first + self._patience
        ] + [
            f"no records arrive from {topic} [{number}]. A transaction may be hanging there"
            for (topic, number), (_, since) in self._held.items()
            if now > since + self._wait_for(topic)
        ]
        self._cause = min(causes, default=None)

    def _wait_for(self, topic: str) -> float:
        return self._patience + (0 if topic.startswith(self._ours) else _LONGEST_TRANSACTION)
