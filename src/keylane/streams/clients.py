"""Kafka clients with Keylane's settings, and plain reads and writes outside any loop."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import structlog
from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_INVALID,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.settings import PREFIX, Settings, kafka_variable
from keylane.streams.login.choice import login_for, login_so_far

log = structlog.get_logger()
Client = TypeVar("Client")
Answer = TypeVar("Answer")
Partition = tuple[str, int]

TIMEOUT = 8.0  # seconds for which a request to Kafka is waited on
MAX_RECORD_BYTES = 96 * 2**20  # a broker takes requests of up to 100 MiB
_MAX_SILENCE = 30  # longer than a dead writer's transaction stays open on default settings

_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]

_LEADER_UNKNOWN = {
    KafkaError._NOENT,  # the broker that was asked knows no leader
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
}

_COMMON = {
    "allow.auto.create.topics": False,
    "socket.nagle.disable": True,
    "socket.keepalive.enable": True,
    "reconnect.backoff.max.ms": 1000,
    "enable.metrics.push": False,
    # The clients' own logs would go to stderr. What matters in them also reaches `error_cb`.
    "log_level": 0,
}
_PRODUCER = {
    "linger.ms": 1,
    "retry.backoff.ms": 10,
    "message.max.bytes": MAX_RECORD_BYTES,
    "queue.buffering.max.kbytes": 128 * 1024,
}
_CONSUMER = {
    "auto.offset.reset": "earliest",
    "queued.max.messages.kbytes": 8 * 1024,
    "queued.min.messages": 20_000,
    "fetch.max.bytes": 8 * 2**20,
    "receive.message.max.bytes": 2 * MAX_RECORD_BYTES,
    "fetch.queue.backoff.ms": 10,
    "fetch.error.backoff.ms": 100,
}
# The guarantees rest on these, so no variable changes them.
_PRODUCER_FIXED = {"enable.idempotence": True, "partitioner": "murmur2_random"}
_CONSUMER_FIXED = {
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
}


class ThrottledLog:
    """Logs what goes wrong with Kafka, each kind at most twice a minute."""

    def __init__(self) -> None:
        self._logged: dict[object, float] = {}
        self.last_at = float("-inf")

    def report(self, kind: object, event: str, **fields: object) -> None:
        self.last_at = now = time.monotonic()
        if now >= self._logged.get(kind, now):
            self._logged[kind] = now + 30
            log.warning(event, **fields)

    def __call__(self, error: KafkaError) -> None:
        self.report(error.code(), "Kafka reports a problem", cause=error.str())


problems = ThrottledLog()


def _unmasked(call: Callable[..., Any]) -> Any:
    def method(*arguments: Any, **options: Any) -> Any:
        try:
            return call(*arguments, **options)
        except SystemError as error:
            cause: BaseException | None = error
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            if isinstance(cause, KafkaException):
                raise cause from None
            raise

    return method


class _Producer(Producer):
    """Its fatal errors, such as being fenced, are always a KafkaException.

    The client raises one from its error callback, and may then still call a delivery callback.
    Python makes a SystemError of that. These are the methods that serve callbacks.
    """

    poll = _unmasked(Producer.poll)
    flush = _unmasked(Producer.flush)
    commit_transaction = _unmasked(Producer.commit_transaction)
    abort_transaction = _unmasked(Producer.abort_transaction)


def producer(settings: Settings, *, patient: bool = False, **overrides: Any) -> Producer:
    """Overrides are librdkafka's properties, with underscores for dots.

    A process's first client raises if it can get no token that Kafka takes, unless it is `patient`.
    """
    fixed = _PRODUCER_FIXED | _properties(overrides)
    return _client(_Producer, settings, _PRODUCER, fixed, patient)


def consumer(settings: Settings, group: str, **overrides: Any) -> Consumer:
    """`group` is the group's full name."""
    fixed = _CONSUMER_FIXED | {"group.id": group} | _properties(overrides)
    return _client(Consumer, settings, _CONSUMER, fixed)


def admin(settings: Settings, **overrides: Any) -> AdminClient:
    return _client(AdminClient, settings, {}, _properties(overrides))


def _properties(overrides: dict[str, Any]) -> dict[str, Any]:
    return {
        name if name.endswith("_cb") or name.startswith("on_") else name.replace("_", "."): value
        for name, value in overrides.items()
    }


def _client(
    kind: Callable[[dict[str, Any]], Client],
    settings: Settings,
    defaults: dict[str, Any],
    fixed: dict[str, Any],
    patient: bool = False,
) -> Client:
    passed = settings.kafka_client()
    common = _COMMON | {"error_cb": problems} | defaults
    try:
        if not (login := login_for(passed)):
            return kind(common | passed | fixed)
        if (trouble := login.try_first(_COMMON, settings.topic("health"))) and not patient:
            raise trouble
        return login.client(kind, common | login.properties | fixed)
    except KafkaException as error:
        cause = error.args[0].str()
        named = [name for name in passed if name in re.findall(r"[\w.]*\w", cause)]
        variables = map(kafka_variable, named)
        raise UsageError(f"{', '.join(variables) or PREFIX + 'KAFKA_*'}: {cause}") from None


def login_trouble(settings: Settings) -> KeylaneError | None:
    if not (login := login_so_far(settings)):
        return None
    return login.try_first(_COMMON, settings.topic("health")) or login.trouble()


def unreachable(settings: Settings, cause: str) -> Unreachable:
    if trouble := login_trouble(settings):
        return Unreachable(str(trouble))
    return Unreachable(
        f"Cannot reach Kafka at {settings.kafka_bootstrap_servers}: {cause}. "
        f"Check that it is running, and the {PREFIX}KAFKA_ settings."
    )


@contextmanager
def reaching(settings: Settings) -> Iterator[None]:
    try:
        yield
    except KafkaException as failure:
        raise unreachable(settings, failure.args[0].str()) from None


def partitions_of(client: AdminClient, topic: str) -> list[Partition]:
    found = client.list_topics(topic, timeout=TIMEOUT).topics[topic]
    if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
        raise KafkaException(found.error)
    return [(topic, number) for number in sorted(found.partitions)]


def first_offsets(client: AdminClient, partitions: Iterable[Partition]) -> dict[Partition, int]:
    return _offsets(client, partitions, _EARLIEST, IsolationLevel.READ_UNCOMMITTED)


def end_offsets(client: AdminClient, partitions: Iterable[Partition]) -> dict[Partition, int]:
    """The true ends: committed records may lie behind a transaction that is still open."""
    return _offsets(client, partitions, _LATEST, IsolationLevel.READ_UNCOMMITTED)


def stable_offsets(client: AdminClient, partitions: Iterable[Partition]) -> dict[Partition, int]:
    """The ends as a reader of committed records sees them now."""
    return _offsets(client, partitions, _LATEST, IsolationLevel.READ_COMMITTED)


def offsets_at(client: AdminClient, ends: dict[Partition, int], at: int) -> dict[Partition, int]:
    """Each partition's first record from that time (microseconds) on, but at most this offset."""
    spec = OffsetSpec.for_timestamp(at // 1000)
    found = _offsets(client, ends, spec, IsolationLevel.READ_UNCOMMITTED)
    return {p: min(end, found[p]) if found[p] >= 0 else end for p, end in ends.items()}


def _offsets(
    client: AdminClient, partitions: Iterable[Partition], spec: Any, isolation: IsolationLevel
) -> dict[Partition, int]:
    asked = {TopicPartition(*partition): spec for partition in partitions}
    if not asked:
        return {}

    def ask() -> dict[Partition, int]:
        find_leaders(client, {partition.topic for partition in asked})
        answers = client.list_offsets(asked, isolation_level=isolation, request_timeout=TIMEOUT)
        found = {(p.topic, p.partition): answer.result().offset for p, answer in answers.items()}
        if OFFSET_INVALID in found.values():  # librdkafka's only sign that a request was cut off
            raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
        return found

    return retry_until_leader_known(ask)


def find_leaders(client: AdminClient, topics: Iterable[str]) -> None:
    """An admin client keeps to the leaders that it knows for 15 minutes, whatever they answer."""
    for topic in topics:
        client.list_topics(topic, timeout=TIMEOUT)


def await_leaders(client: AdminClient, topics: set[str]) -> None:
    """A new partition is listed before its leader takes writes, whichever process created it.

    If the leader refuses a producer's first batch and takes its second, librdkafka counts both as
    delivered. Such a leader says so at once. One that is down is not waited for.
    """

    def ask() -> None:
        found = client.list_topics(timeout=TIMEOUT).topics
        led = {
            TopicPartition(topic, partition.id): _LATEST
            for topic in topics & found.keys()
            for partition in found[topic].partitions.values()
            if partition.leader >= 0
        }
        for answer in client.list_offsets(led, request_timeout=1).values() if led else ():
            answer.result()

    with suppress(KafkaException):
        retry_until_leader_known(ask)


def retry_until_leader_known(ask: Callable[[], Answer]) -> Answer:
    """Ask again while a new topic, or a partition's new leader, is reaching the brokers."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            return ask()
        except KafkaException as failure:
            if failure.args[0].code() not in _LEADER_UNKNOWN or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def write(
    client: Producer, partition: Partition, records: dict[bytes, bytes], timeout: float = TIMEOUT
) -> None:
    """Write these values under their keys, or raise KafkaException. `timeout` is for metadata."""
    topic, number = partition
    outcomes: list[KafkaError | None] = []
    client.list_topics(topic, timeout=timeout)
    for key, value in records.items():
        client.produce(topic, value, key, number, on_delivery=lambda e, _: outcomes.append(e))
    if client.flush(TIMEOUT):
        outcomes.append(KafkaError(KafkaError._MSG_TIMED_OUT))
    for error in filter(None, outcomes):
        raise KafkaException(error)


def read_batches(
    settings: Settings,
    ends: dict[Partition, int],
    stop: threading.Event | None = None,
    starts: dict[Partition, int] | None = None,
) -> Iterator[list[Message]]:
    """Committed records from each partition's start, or the one given, at least as far as its end.

    It returns early once `stop` is set, and raises KafkaException if Kafka stays silent.
    """
    starts = starts or {}
    left = {partition: end for partition, end in ends.items() if end > starts.get(partition, 0)}
    if not left:
        return
    reader = consumer(
        settings, settings.topic("reader"), enable_partition_eof=True, fetch_wait_max_ms=10
    )
    try:
        _assign(reader, list(left), starts)
        heard = time.monotonic()
        while left and not (stop and stop.is_set()):
            batch = reader.consume(5000, 0.02)
            if records := [message for message in batch if message.error() is None]:
                yield records
                # A partition that is being written to may never report its end.
                _note_progress(left, records[-1], offset_of(records[-1]) + 1)
            if len(records) < len(batch):
                _drop_finished(batch, left)
            if batch:
                heard = time.monotonic()
            elif time.monotonic() > heard + _MAX_SILENCE:
                topic, number = min(left)
                cause = (
                    f"no records arrive from {topic} [{number}]. If it has a leader, a "
                    "transaction may be hanging there: see docs/operations.md"
                )
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, cause))
    finally:
        reader.close()


def read_range(
    settings: Settings, ends: dict[Partition, int], starts: dict[Partition, int] | None = None
) -> Iterator[Message]:
    """As `read_batches`, but record by record, and none from an end on."""
    for batch in read_batches(settings, ends, starts=starts):
        yield from (m for m in batch if offset_of(m) < ends[partition_of(m)])


def _assign(reader: Consumer, partitions: list[Partition], starts: dict[Partition, int]) -> None:
    # A client that does not know the leaders yet would try again only after half a second.
    for topic in {topic for topic, _ in partitions}:
        reader.list_topics(topic, timeout=TIMEOUT)
    reader.assign([TopicPartition(*p, starts.get(p) or OFFSET_BEGINNING) for p in partitions])


def _drop_finished(batch: list[Message], left: dict[Partition, int]) -> None:
    for message in batch:
        if (error := message.error()) is None:
            continue
        if error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        _note_progress(left, message, offset_of(message))


def _note_progress(left: dict[Partition, int], message: Message, position: int) -> None:
    partition = partition_of(message)
    if partition in left and position >= left[partition]:
        del left[partition]


def partition_of(message: Message) -> Partition:
    return message.topic(), message.partition()  # type: ignore[return-value]


def offset_of(message: Message) -> int:
    return message.offset()  # type: ignore[return-value]


def lag(
    reader: Consumer, positions: dict[Partition, int], ends: dict[Partition, int] | None = None
) -> Counter[str]:
    """How many records of each topic lie beyond these positions, by the ends last heard of.

    The client hears of none while it does not fetch a partition, so give that one's in `ends`.
    """
    behind: Counter[str] = Counter()
    # The client's own position has also passed the transaction markers, which are never delivered.
    for read in reader.position([TopicPartition(*partition) for partition in positions]):
        _, end = reader.get_watermark_offsets(read, cached=True)
        end = max(end, (ends or {}).get((read.topic, read.partition), 0))
        behind[read.topic] += max(0, end - max(read.offset, positions[read.topic, read.partition]))
    return behind


def read_to_end(settings: Settings, topic: str) -> Iterator[Message]:
    """A topic's committed records, by its full name, up to its present end, if it exists."""
    client = admin(settings)
    with reaching(settings):
        yield from read_range(settings, end_offsets(client, partitions_of(client, topic)))


def follow(
    settings: Settings,
    topic: str,
    stop: threading.Event | None = None,
    starts: dict[Partition, int] | None = None,
) -> Iterator[Message]:
    """A topic's committed records from its start or `starts`, as they come, until `stop` is set."""
    reader = consumer(settings, settings.topic("reader"))
    try:
        _assign(reader, partitions_of(admin(settings), topic), starts or {})
        while not (stop and stop.is_set()):
            if (message := reader.poll(0.2)) is None:
                continue
            if error := message.error():
                problems(error)
            else:
                yield message
    except KafkaException as failure:
        raise unreachable(settings, failure.args[0].str()) from None
    finally:
        reader.close()
