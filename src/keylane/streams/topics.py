"""Keylane's topics: their settings, their creation, and the check of those that exist."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    ResourceType,
    TopicDescription,
)

from keylane.errors import KeylaneError, UsageError
from keylane.settings import Settings
from keylane.streams import clients, refusals
from keylane.streams.clients import LARGEST_RECORD, TIMEOUT, Partition

MIB = 2**20
_MINUTE = 60_000  # Kafka counts in milliseconds
# A transaction writes to every partition that it touches, so the default is one a broker.
MOST_DEFAULT_PARTITIONS = 6
DEFAULT_EVENT_LIMIT = MIB + 12  # a broker's own default
POSITIONS_PARTITIONS = 2  # where connectors start, and how far they are
# A wrapped event holds its key again, as JSON text and as base64, beside Keylane's own fields.
WRAPPING_FACTOR = 8
SIZE = "max.message.bytes"

Config = dict[str, str]
_KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_COMPACTED = {"cleanup.policy": "compact"}
# What a topic must have. Anything else would lose records that are still needed.
REQUIRED: dict[str, Config] = {
    "commands": _KEPT,
    "events": _KEPT,
    "lanes": _COMPACTED,
    "dispatch": _KEPT,
    "results": {"cleanup.policy": "delete"},
    "dead-letters": {"cleanup.policy": "delete"},
    "health": {"cleanup.policy": "delete"},
    "evidence": _COMPACTED,
    "verdicts": _COMPACTED,
    "positions": _COMPACTED,
    "replays": _COMPACTED,  # the dead letters that have been replayed
}
INTERNAL_INPUTS = ("events", "commands")  # their records are deleted once they are handled
_CARRY_EVENTS = ("events", "commands", "dispatch", "results", "dead-letters")
_CO_PARTITIONED = ("events", "commands", "lanes", "dispatch", "health", "evidence")


def topic_config(settings: Settings, name: str) -> Config:
    """The settings with which a topic is created."""
    retention = max(1, round(settings.retention_days * 86_400_000))
    # Only closed segments are compacted or removed, and a restore reads whatever is left.
    segment = min(max(retention // 2, _MINUTE // 2), 60 * _MINUTE)
    config = {"segment.bytes": str(64 * MIB), "segment.ms": str(segment)} | REQUIRED[name]
    # A tombstone must outlast a restore, or the row that it deleted would come back.
    tombstones = max(retention, 3 * _MINUTE)
    if name in ("lanes", "evidence", "positions"):
        config["segment.bytes"] = str((2 if name == "positions" else 16) * MIB)
        config["delete.retention.ms"] = str(min(tombstones, 60 * _MINUTE))
    if name == "verdicts":
        config["delete.retention.ms"] = str(min(tombstones, 24 * 60 * _MINUTE))
    if name in ("results", "health"):
        config["retention.ms"] = str(retention)
    if name == "dead-letters":
        config |= _KEPT
    if name in (*_CARRY_EVENTS, "lanes", "evidence"):
        config[SIZE] = str(DEFAULT_EVENT_LIMIT * WRAPPING_FACTOR)
    return config


def ensure_topics(settings: Settings) -> int:
    """Create the topics that are missing and check the others. Returns their partition count."""
    with _connected(settings) as client:
        counts = _partition_counts(client, settings)
        if "commands" not in counts:
            # One topic goes first, so that nodes which start together agree on the count.
            count = settings.partitions or _default_count(client)
            counts |= _create(client, settings, ["commands"], count)
        if missing := [name for name in REQUIRED if name not in counts]:
            counts |= _create(client, settings, missing, counts["commands"])
        clients.await_leaders(client, set(map(settings.topic, REQUIRED)))
        _check_counts(settings, counts)
        configs = _own_configs(client, settings)
        _check_configs(settings, configs)
        _make_room(client, settings, configs, _wanted_limit(settings, configs, ()))
        return counts["commands"]


def _default_count(client: AdminClient) -> int:
    brokers = client.describe_cluster(request_timeout=TIMEOUT).result().nodes
    return min(len(brokers), MOST_DEFAULT_PARTITIONS)


def event_limit(settings: Settings, sources: Sequence[str] = ()) -> int:
    """The largest event, in bytes: 1 MB, or more if the broker or a source topic carries more."""
    with _connected(settings) as client:
        configs = _own_configs(client, settings)
        for source in sources:
            # A source may not exist yet, and Keylane needs no right to see its settings.
            with suppress(KafkaException):
                configs |= _configs(client, [source])
        return _make_room(client, settings, configs, _wanted_limit(settings, configs, sources))


def describe(client: AdminClient, names: Iterable[str]) -> dict[str, Future[TopicDescription]]:
    """Each topic's id and partitions. The timeout is short, as this is how an outage is noticed."""
    return client.describe_topics(TopicCollection(list(names)), request_timeout=3)


def record_limit(client: AdminClient, topic: str) -> int:
    return int(_configs(client, [topic])[topic][SIZE])


def trim(client: AdminClient, positions: dict[Partition, int]) -> None:
    """Delete the records before these positions, which must have been committed."""
    before = [TopicPartition(*partition, offset) for partition, offset in positions.items()]
    if before:
        clients.find_leaders(client, {topic for topic, _ in positions})
        for answer in client.delete_records(before, request_timeout=2).values():
            answer.result()


@contextmanager
def _connected(settings: Settings) -> Iterator[AdminClient]:
    errors: list[KafkaError] = []
    client = clients.admin(settings, error_cb=errors.append)
    try:
        _await_answer(client, errors)
        yield client
    except KafkaException as failure:
        client.poll(0)
        raise refusals.explain(settings, failure.args[0], errors) from None


def _await_answer(client: AdminClient, errors: list[KafkaError]) -> None:
    """Wait for Kafka, but no longer once it has refused the credentials."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            client.list_topics(timeout=TIMEOUT / 4)
            return
        except KafkaException:
            client.poll(0)
            if any(map(refusals.is_about_credentials, errors)) or time.monotonic() > deadline - 1:
                raise


def _partition_counts(client: AdminClient, settings: Settings) -> dict[str, int]:
    found = client.list_topics(timeout=TIMEOUT).topics
    topics = {name: found.get(settings.topic(name)) for name in REQUIRED}
    return {name: len(t.partitions) for name, t in topics.items() if t and t.partitions}


def _create(
    client: AdminClient, settings: Settings, names: list[str], partitions: int
) -> dict[str, int]:
    """Returns the partition counts as a broker that has heard of these topics gives them."""
    topics = [
        NewTopic(
            settings.topic(name),
            POSITIONS_PARTITIONS if name == "positions" else partitions,
            config=topic_config(settings, name),
        )
        for name in names
    ]
    for topic, answer in client.create_topics(topics, request_timeout=3 * TIMEOUT).items():
        try:
            answer.result()
        except KafkaException as failure:
            error = failure.args[0]
            if refusals.may_pass(error):
                raise
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise KeylaneError(
                    f"Kafka refuses to create the topic {topic}: {error.str()} "
                    "Allow it, or create the topics as docs/topics.md describes."
                ) from None
    deadline = time.monotonic() + TIMEOUT
    while not (counts := _partition_counts(client, settings)).keys() >= set(names):
        if time.monotonic() > deadline:
            raise clients.unreachable(settings, "the topics that were created do not appear")
        time.sleep(0.02)
    # A leader that does not answer may not have heard of them, so here it is an error.
    clients.end_offsets(client, [(settings.topic(n), p) for n in names for p in range(counts[n])])
    return counts


def _own_configs(client: AdminClient, settings: Settings) -> dict[str, Config]:
    return clients.once_settled(lambda: _configs(client, map(settings.topic, REQUIRED)))


def _configs(client: AdminClient, topics: Iterable[str]) -> dict[str, Config]:
    resources = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
    return {
        resource.name: {name: entry.value for name, entry in answer.result().items()}
        for resource, answer in client.describe_configs(resources, request_timeout=TIMEOUT).items()
    }


def _check_counts(settings: Settings, counts: dict[str, int]) -> None:
    count = counts["commands"]
    for name in _CO_PARTITIONED:
        if counts[name] != count:
            raise KeylaneError(
                f"{settings.topic(name)} has {counts[name]} partitions and "
                f"{settings.topic('commands')} has {count}. A changed partition count moves keys "
                "away from their state. Use a new KEYLANE_ENVIRONMENT."
            )
    if settings.partitions not in (None, count):
        raise UsageError(
            f"KEYLANE_PARTITIONS is {settings.partitions}, but this environment's topics have "
            f"{count} partitions, which cannot change. Unset it, or use a new KEYLANE_ENVIRONMENT."
        )
    if counts["positions"] < POSITIONS_PARTITIONS:
        raise KeylaneError(
            f"{settings.topic('positions')} needs {POSITIONS_PARTITIONS} partitions. Add one."
        )


def _check_configs(settings: Settings, configs: dict[str, Config]) -> None:
    faults = [
        f"{topic} has {key}={configs[topic][key]}, which would lose records. Set it to {value}."
        for name, required in REQUIRED.items()
        for topic in [settings.topic(name)]
        for key, value in required.items()
        if configs[topic][key] != value
    ]
    if faults:
        raise KeylaneError("\n".join(faults))


def _wanted_limit(settings: Settings, configs: dict[str, Config], sources: Sequence[str]) -> int:
    # `health` has no limit of its own, so it shows the broker's.
    topics = [topic for topic in (settings.topic("health"), *sources) if topic in configs]
    limit = max(DEFAULT_EVENT_LIMIT, *(int(configs[topic][SIZE]) for topic in topics))
    return min(limit, LARGEST_RECORD // 2)


def _make_room(
    client: AdminClient, settings: Settings, configs: dict[str, Config], limit: int
) -> int:
    """Raise the size limits of the topics that carry events, so that one of `limit` bytes fits."""
    size = min(limit * WRAPPING_FACTOR, LARGEST_RECORD)
    entry = ConfigEntry(SIZE, str(size), incremental_operation=AlterConfigOpType.SET)
    for topic in map(settings.topic, _CARRY_EVENTS):
        if int(configs[topic][SIZE]) >= size:
            continue
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
        try:
            client.incremental_alter_configs([resource], request_timeout=TIMEOUT)[resource].result()
        except KafkaException as failure:
            if refusals.may_pass(failure.args[0]):
                raise
            if int(configs[topic][SIZE]) < 2 * limit:
                raise KeylaneError(
                    f"{topic} has {SIZE}={configs[topic][SIZE]}, too little for an event of "
                    f"{limit} bytes once it is wrapped. Set it to {size}."
                ) from None
    return limit
