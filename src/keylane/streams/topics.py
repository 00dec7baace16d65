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

from keylane.errors import KeylaneError, Mismatch, UsageError
from keylane.settings import Settings
from keylane.streams import clients, refusals
from keylane.streams.clients import MAX_RECORD_BYTES, TIMEOUT, Partition

MIB = 2**20
_MINUTE = 60_000  # Kafka counts in milliseconds
# A transaction writes to every partition that it touches, so the default is one a broker.
MAX_DEFAULT_PARTITIONS = 6
DEFAULT_EVENT_LIMIT = MIB + 12  # a broker's own default
POSITIONS_PARTITIONS = 2  # where connectors start, and how far they are
# A wrapped event holds its key again, as JSON text and as base64, beside Keylane's own fields.
WRAPPING_FACTOR = 8
SIZE = "max.message.bytes"
# Confluent Cloud and MSK Serverless allow no larger records, and the first no smaller segments.
DEFAULT_RECORD_LIMIT = WRAPPING_FACTOR * MIB
_COMPACTION_LAG = "max.compaction.lag.ms"
_MANAGED_MINIMUMS = {
    "segment.bytes": 50 * MIB,
    "segment.ms": 240 * _MINUTE,
    _COMPACTION_LAG: 360 * _MINUTE,
}
# These only make restores quick and disks small. Some services let no one set them.
_TUNING = ("segment.bytes", "segment.ms", "delete.retention.ms", _COMPACTION_LAG)
_PROPAGATION_SECONDS = 2  # for every broker to hear of a new topic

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
    "replays": _COMPACTED,  # the dead letters that have been replayed, dismissed or erased
}
INTERNAL_INPUTS = ("events", "commands")  # their records are deleted once they are handled
_CARRY_EVENTS = ("events", "commands", "dispatch", "results", "dead-letters")
_CO_PARTITIONED = ("events", "commands", "lanes", "dispatch", "health", "evidence")


def milliseconds(days: float) -> int:
    return max(1, round(days * 86_400_000))


def topic_config(settings: Settings, name: str) -> Config:
    """The settings with which a topic is created."""
    days = settings.dead_letter_days if name == "dead-letters" else settings.retention_days
    retention = milliseconds(days)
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
    if name in ("lanes", "evidence", "verdicts"):  # so that what was replaced does not linger
        config[_COMPACTION_LAG] = str(retention)
    if name in ("results", "health"):
        config["retention.ms"] = str(retention)
    if name == "dead-letters":
        config |= _KEPT | {"retention.ms": str(retention)}
    if name in (*_CARRY_EVENTS, "lanes", "evidence"):
        config[SIZE] = str(DEFAULT_RECORD_LIMIT)
    return config


def _configs_to_try(settings: Settings, name: str) -> list[Config]:
    """The best settings, and then those for clusters with ever stricter policies."""
    best = topic_config(settings, name)
    larger = {
        key: str(max(int(best[key]), least))
        for key, least in _MANAGED_MINIMUMS.items()
        if key in best
    }
    return [best, best | larger, {key: best[key] for key in best if key not in _TUNING}]


def ensure_topics(settings: Settings, *, replace_lost: bool = False) -> int:
    """Create a new environment's topics, or check the others. Returns their partition count."""
    with connected(settings) as client:
        counts = _partition_counts(client, settings)
        if counts.keys() != REQUIRED.keys() and not replace_lost:
            counts = _require_none_lost(client, settings, counts)
        if "commands" not in counts:
            # One topic goes first, so that nodes which start together agree on the count.
            siblings = (counts[name] for name in _CO_PARTITIONED if name in counts)
            count = settings.partitions or next(siblings, 0) or _default_count(client)
            counts |= _create(client, settings, ["commands"], count)
        if missing := [name for name in REQUIRED if name not in counts]:
            counts |= _create(client, settings, missing, counts["commands"])
        clients.await_leaders(client, set(map(settings.topic, REQUIRED)))
        _check_counts(settings, counts)
        configs = own_configs(client, settings)
        _check_configs(settings, configs)
        _raise_size_limits(client, settings, configs, _wanted_limit(settings, configs, ()))
        return counts["commands"]


def _require_none_lost(
    client: AdminClient, settings: Settings, counts: dict[str, int]
) -> dict[str, int]:
    """A missing topic is lost once another has records. `health` has outside writers too."""
    used = [(settings.topic(n), p) for n in counts.keys() - {"health"} for p in range(counts[n])]
    if not any(clients.end_offsets(client, used).values()):
        return counts
    # Another process may just have created them all, and begun.
    deadline = time.monotonic() + _PROPAGATION_SECONDS
    while missing := REQUIRED.keys() - (counts := _partition_counts(client, settings)).keys():
        if time.monotonic() > deadline:
            raise Mismatch(describe_lost(settings, dict.fromkeys(sorted(missing), "is missing")))
        time.sleep(0.1)
    return counts


def describe_lost(settings: Settings, lost: dict[str, str]) -> str:
    """`lost` says what became of each topic, by its short name."""
    if len(lost) == len(REQUIRED):
        return f"All the topics {settings.topic('*')} were deleted."
    return " ".join(f"The topic {settings.topic(name)} {how}." for name, how in lost.items())


def _default_count(client: AdminClient) -> int:
    brokers = client.describe_cluster(request_timeout=TIMEOUT).result().nodes
    return min(len(brokers), MAX_DEFAULT_PARTITIONS)


def event_limit(settings: Settings, sources: Sequence[str] = ()) -> int:
    """The largest event, in bytes: 1 MB, or more if the broker or a source topic carries more.

    It is less than they carry where Keylane's own topics cannot be made to hold that much.
    """
    with connected(settings) as client:
        configs = own_configs(client, settings)
        for source in sources:
            # A source may not exist yet, and Keylane needs no right to see its settings.
            with suppress(KafkaException):
                configs |= _configs(client, [source])
        limit = _raise_size_limits(
            client, settings, configs, _wanted_limit(settings, configs, sources)
        )
    for source in sources:
        if source in configs and int(configs[source][SIZE]) > limit:
            event = "A source allows events larger than Keylane's topics can carry"
            clients.problems.report((event, source), event, topic=source, dead_letters_above=limit)
    return limit


def describe(client: AdminClient, names: Iterable[str]) -> dict[str, Future[TopicDescription]]:
    """Each topic's id and partitions. The timeout is short, as this is how an outage is noticed."""
    return client.describe_topics(TopicCollection(list(names)), request_timeout=3)


def record_limit(client: AdminClient, topic: str) -> int:
    return int(config_of(client, topic)[SIZE])


def config_of(client: AdminClient, topic: str) -> Config:
    return _configs(client, [topic])[topic]


def set_config(client: AdminClient, topic: str, name: str, value: str) -> None:
    entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
    client.incremental_alter_configs([resource], request_timeout=TIMEOUT)[resource].result()


def trim(client: AdminClient, positions: dict[Partition, int]) -> None:
    """Delete the records before these positions, which must have been committed."""
    before = [TopicPartition(*partition, offset) for partition, offset in positions.items()]
    if before:
        clients.find_leaders(client, {topic for topic, _ in positions})
        for answer in client.delete_records(before, request_timeout=2).values():
            answer.result()


@contextmanager
def connected(settings: Settings) -> Iterator[AdminClient]:
    errors: list[KafkaError] = []
    client = clients.admin(settings, error_cb=errors.append)
    try:
        _await_answer(client, errors)
        yield client
    except KafkaException as failure:
        if clients.login_trouble(settings):  # Kafka refuses a token that could not be renewed
            raise clients.unreachable(settings, failure.args[0].str()) from None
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
    untried = {name: _configs_to_try(settings, name) for name in names}
    while untried:
        configs = {name: left.pop(0) for name, left in untried.items()}
        refused = _request_topics(client, settings, configs, partitions)
        untried = {name: untried[name] for name in refused}
        for name, error in refused.items():
            if not (refusals.is_about_settings(error) and untried[name]):
                raise KeylaneError(
                    f"Kafka refuses to create the topic {settings.topic(name)}: "
                    f"{error.str().rstrip('.')}. "
                    "Allow it, or create the topics as docs/topics.md describes."
                )
    deadline = time.monotonic() + TIMEOUT
    while not (counts := _partition_counts(client, settings)).keys() >= set(names):
        if time.monotonic() > deadline:
            raise clients.unreachable(settings, "the topics that were created do not appear")
        time.sleep(0.02)
    # A leader that does not answer may not have heard of them, so here it is an error.
    clients.end_offsets(client, [(settings.topic(n), p) for n in names for p in range(counts[n])])
    return counts


def _request_topics(
    client: AdminClient, settings: Settings, configs: dict[str, Config], partitions: int
) -> dict[str, KafkaError]:
    """Returns why each of those that Kafka refused was refused."""
    topics = [
        NewTopic(
            settings.topic(name),
            POSITIONS_PARTITIONS if name == "positions" else partitions,
            config=config,
        )
        for name, config in configs.items()
    ]
    answers = client.create_topics(topics, request_timeout=3 * TIMEOUT)
    errors = {name: refusals.refusal_in(answers[settings.topic(name)]) for name in configs}
    return {
        name: error
        for name, error in errors.items()
        if error and error.code() != KafkaError.TOPIC_ALREADY_EXISTS
    }


def own_configs(client: AdminClient, settings: Settings) -> dict[str, Config]:
    return clients.retry_until_leader_known(lambda: _configs(client, map(settings.topic, REQUIRED)))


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
    return min(limit, MAX_RECORD_BYTES // 2)


def _raise_size_limits(
    client: AdminClient, settings: Settings, configs: dict[str, Config], limit: int
) -> int:
    """Raise the size limits of the topics that carry events, so that one of `limit` bytes fits.

    Returns the size of event that does fit, which is less if the cluster refuses.
    """
    sizes = {topic: int(configs[topic][SIZE]) for topic in map(settings.topic, _CARRY_EVENTS)}
    ample = min(limit * WRAPPING_FACTOR, MAX_RECORD_BYTES) if limit > DEFAULT_EVENT_LIMIT else 0
    for size in sorted({ample, 2 * limit, DEFAULT_RECORD_LIMIT}, reverse=True):
        entry = ConfigEntry(SIZE, str(size), incremental_operation=AlterConfigOpType.SET)
        small = [
            ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
            for topic in sizes
            if sizes[topic] < size
        ]
        if small:
            answers = client.incremental_alter_configs(small, request_timeout=TIMEOUT)
            sizes |= {each.name: size for each in small if not refusals.refusal_in(answers[each])}
    smallest = min(sizes, key=sizes.__getitem__)
    if sizes[smallest] < 2 * MIB:
        raise KeylaneError(
            f"{smallest} has {SIZE}={sizes[smallest]}, too little for an event of 1 MB once it is "
            f"wrapped. Set it to {DEFAULT_RECORD_LIMIT}."
        )
    return min(limit, sizes[smallest] // 2)
