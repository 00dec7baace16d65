"""The loop's slow work, on a thread of its own: checking topics and ends, trimming its input."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from keylane.errors import Unreachable
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, problems
from keylane.streams.job import Job
from keylane.streams.topic_ids import best_id, same_topic

_CHECK_EVERY = 2.0
_TRIM_EVERY = 30.0
_MIN_RECREATE_SECONDS = 0.1  # the client pauses for this long when its topic has gone


class Reconnect(Exception):
    """The clients must be replaced, and the state read again."""


class Watcher:
    def __init__(self, job: Job, admin: AdminClient) -> None:
        self.topics = job.topics(admin)
        self.reachable = True
        self.failure: Exception | None = None  # for the loop to raise
        self.waiting: list[Partition] = []  # which the loop's client may have stopped fetching
        self.ends: dict[Partition, int] = {}  # of those
        self._job = job
        self._admin = admin
        self._handled: dict[Partition, int] = {}
        self._trimmed: dict[Partition, int] = {}
        self._confirmed: dict[str, float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watcher")
        self._thread.start()

    def committed(self, positions: dict[Partition, int]) -> None:
        self._handled.update(positions)

    def confirm(self, expected: dict[str, str]) -> Callable[[], None]:
        """Start checking that these topics still have these ids. The result waits for the answer.

        The client reads on at its old offset in a topic that was deleted and created again.
        Records that it got that way must not be committed, as the topic is then read afresh.
        """
        now = time.monotonic()
        stale = [t for t in expected if now > self._confirmed.get(t, 0) + _MIN_RECREATE_SECONDS]
        answers = topics.describe(self._admin, stale) if stale else {}

        def wait() -> None:
            for topic, answer in answers.items():
                if not same_topic(str(answer.result().topic_id), expected[topic]):
                    raise Reconnect(f"the topic {topic} was created again")
                self._confirmed[topic] = now

        return wait

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self.reachable:
            self._trim()

    def _run(self) -> None:
        trim_at = time.monotonic() + _TRIM_EVERY
        while not self._closed.wait(_CHECK_EVERY):
            try:
                self._admin.poll(0)  # or its errors would pile up during an outage
                self.topics = {
                    topic: best_id(reported, self.topics.get(topic))
                    for topic, reported in self._job.topics(self._admin).items()
                }
                self.reachable = True
            except (KafkaException, Unreachable) as failure:
                problems.report("unreachable", "Waiting for Kafka", cause=str(failure))
                self.reachable = False
            except Exception as failure:
                self.failure = failure
                return
            if self.reachable:
                with suppress(KafkaException, Unreachable):  # the last ones known will do
                    self.ends = clients.end_offsets(self._admin, self.waiting)
            if self.reachable and time.monotonic() > trim_at:
                self._trim()
                trim_at = time.monotonic() + _TRIM_EVERY

    def _trim(self) -> None:
        positions = {
            partition: position
            for partition, position in self._handled.copy().items()
            if partition[0] == self._job.consumed and position > self._trimmed.get(partition, 0)
        }
        try:
            topics.trim(self._admin, positions)
            self._trimmed |= positions
        except KafkaException as failure:
            problems.report("trim", "Cannot delete consumed records", cause=failure.args[0].str())
