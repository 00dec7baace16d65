"""Names the cause when Kafka has too few replicas, which its clients see only as timeouts."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import structlog
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ClusterMetadata,
    ConfigResource,
    ResourceType,
    TopicMetadata,
)

from keylane.errors import Unreachable
from keylane.settings import Settings
from keylane.streams import clients

log = structlog.get_logger()

# A broker creates these at their first use, and fails in silence if it has too few peers.
_REPLICATION_SETTINGS = {
    "__transaction_state": "transaction.state.log.replication.factor",
    "__consumer_offsets": "offsets.topic.replication.factor",
}
_DEFAULT_REPLICATION = 3
_MIN_ISR = "min.insync.replicas"
_REQUEST_TIMEOUT = 2  # seconds
_CHECK_EVERY = 30


class ReplicationWatch:
    """A `Service` that looks only when the node is slow to be ready or Kafka reports errors."""

    name = "replication"
    ready = True

    def __init__(self, settings: Settings, not_ready: Callable[[], list[str]]) -> None:
        self._settings = settings
        self._not_ready = not_ready

    def run(self, stop: threading.Event) -> None:
        ready_at = looked_at = time.monotonic()
        while not stop.wait(2):
            now = time.monotonic()
            if not self._not_ready():
                ready_at = now
            if now > ready_at + clients.TIMEOUT or clients.problems.last_at > looked_at:
                looked_at = now
                with suppress(KafkaException):  # an outage is logged by those whom it holds up
                    for cause in shortfalls(self._settings):
                        log.warning("Kafka has too few replicas", cause=cause)
                stop.wait(_CHECK_EVERY)


def explain(settings: Settings, error: KafkaError) -> Unreachable:
    """For a command whose transaction has failed."""
    if error.code() == KafkaError._TIMED_OUT:
        with suppress(KafkaException):
            if causes := list(shortfalls(settings)):
                return Unreachable(" ".join(causes))
    return clients.unreachable(settings, error.str())


def shortfalls(settings: Settings) -> Iterator[str]:
    client = clients.admin(settings, error_cb=lambda _: None)
    cluster = client.list_topics(timeout=_REQUEST_TIMEOUT)
    yield from _cannot_be_created(client, cluster)
    ours = sorted(name for name in cluster.topics if name.startswith(settings.topic("")))
    for names in (*([name] for name in _REPLICATION_SETTINGS), ours):
        topics = [cluster.topics[name] for name in names if name in cluster.topics]
        if cause := next(_cannot_be_written(client, topics), None):
            yield cause


def _cannot_be_created(client: AdminClient, cluster: ClusterMetadata) -> Iterator[str]:
    missing = {t: key for t, key in _REPLICATION_SETTINGS.items() if t not in cluster.topics}
    brokers = len(cluster.brokers)
    if not (missing and brokers):
        return
    [config] = _configs(client, ResourceType.BROKER, [str(min(cluster.brokers))])
    for topic, key in missing.items():
        # Without the right to see the broker's settings, the topic may only be hidden as well.
        wanted = int(config.get(key, _DEFAULT_REPLICATION))
        setting = (
            f"it has {key}={wanted}" if key in config else f"if it has the default {key}={wanted}"
        )
        if wanted > brokers:
            yield (
                f"Kafka cannot create {topic} on {_count(brokers, 'broker')}: {setting}. "
                f"Start more brokers, or set that to {brokers} on each."
            )


def _cannot_be_written(client: AdminClient, topics: list[TopicMetadata]) -> Iterator[str]:
    configs = _configs(client, ResourceType.TOPIC, [str(topic.topic) for topic in topics])
    for topic, config in zip(topics, configs, strict=True):
        wanted = int(config.get(_MIN_ISR, 1))
        for partition in topic.partitions.values():
            if len(partition.isrs) < wanted:
                yield (
                    f"{topic.topic} [{partition.id}] has {len(partition.isrs)} of "
                    f"{_count(len(partition.replicas), 'replica')} in sync, and "
                    f"{_MIN_ISR}={wanted}. Bring the others back, give it more, or lower that "
                    "setting on the topic."
                )


def _configs(client: AdminClient, kind: ResourceType, names: list[str]) -> list[dict[str, str]]:
    """Each one's settings, or none where Keylane may not see them."""
    resources = [ConfigResource(kind, name) for name in names]
    answers = (
        client.describe_configs(resources, request_timeout=_REQUEST_TIMEOUT) if resources else {}
    )
    return [
        {} if answer.exception() else {k: e.value for k, e in answer.result().items() if e.value}
        for answer in map(answers.__getitem__, resources)
    ]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
