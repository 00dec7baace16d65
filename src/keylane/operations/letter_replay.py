"""Replaying dead letters. A letter is sent and marked as replayed in one transaction."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from typing import IO, NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from keylane import clock
from keylane.errors import Conflict, NotFound
from keylane.ids import new_run_id
from keylane.messages.dead_letters import Letter, Replayed
from keylane.messages.events import ENVELOPE_HEADER, EVENT_ID_HEADER, Envelope, Origin
from keylane.messages.receipts import MAX_RECEIPT_BYTES
from keylane.operations.dead_letters import (
    envelope_of,
    letter_fields,
    mark_of,
    number,
    stored_letters,
)
from keylane.operations.events import produce
from keylane.router.outbound import outbound_key
from keylane.settings import Settings
from keylane.streams import clients, replication, topics
from keylane.streams.output import headers_of
from keylane.streams.refusals import is_rejection
from keylane.streams.stamps import StampLog

_PER_TRANSACTION = 200
_TIMEOUT = 30
_NO_SUCH_DESTINATION = (
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)


class _Record(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None
    headers: dict[str, bytes | None]


class _Plan(NamedTuple):
    order: tuple[str, int, int]
    replay: Replayed
    start: int  # of its records, in the spool
    length: int
    outbound_topic: str | None


def replay_letters(
    settings: Settings, letter_ids: Collection[str] | None = None, *, agent: str | None = None
) -> list[Replayed]:
    """Replay these letters, or with None all open ones, or all open ones that concern `agent`."""
    topics.ensure_topics(settings)
    producer = clients.producer(
        settings,
        transactional_id=settings.topic("replay"),
        transaction_timeout_ms=_TIMEOUT * 1000,
        topic_metadata_propagation_max_ms=3000,  # an outbound topic may be gone
    )
    try:
        # First, because it fences any other replay: the marks that are read next are then final.
        producer.init_transactions(clients.TIMEOUT)
        # Letters lie in several partitions. They wait on disk to go out in their first order.
        with tempfile.TemporaryFile() as spool:
            chosen, restored_at = _choose(settings, letter_ids, agent), _last_restore(settings)
            plans = sorted(
                (_plan(settings, *each, restored_at, spool) for each in chosen),
                key=lambda plan: plan.order,
            )
            own = [plan for plan in plans if not plan.outbound_topic]
            for start in range(0, len(own), _PER_TRANSACTION):
                _commit(producer, own[start : start + _PER_TRANSACTION], spool)
            left = dict(_commit_results(producer, plans, spool))
    except KafkaException as failure:
        error = failure.args[0]
        if error.code() in (KafkaError._FENCED, KafkaError.INVALID_PRODUCER_EPOCH):
            raise Conflict("Another replay has started. Try again for what it leaves.") from None
        raise replication.explain(settings, error) from None
    return [left.get(plan.replay.letter_id, plan.replay) for plan in plans]


def _choose(
    settings: Settings, letter_ids: Collection[str] | None, agent: str | None
) -> Iterator[tuple[Letter, Message]]:
    missing = set(letter_ids or ())
    for letter, message in stored_letters(settings):
        if letter.letter_id in missing:
            if letter.replayed:
                raise Conflict(f"The dead letter {letter.letter_id} has already been replayed.")
            missing.remove(letter.letter_id)
            yield letter, message
        elif letter_ids is None and not letter.replayed and agent in (None, *letter.agents):
            yield letter, message
    if missing:
        raise NotFound(
            f"There is no dead letter {min(missing)!r}. See `keylane dead-letters list`."
        )


def _last_restore(settings: Settings) -> int | None:
    with closing(StampLog(settings)) as log:
        log.catch_up()
        return log.stamp.restored_at if log.stamp else None


def _plan(
    settings: Settings, letter: Letter, message: Message, restored_at: int | None, spool: IO[bytes]
) -> _Plan:
    envelopes = _envelopes(settings, letter, message)
    if restored_at and message.timestamp()[1] * 1000 <= restored_at:
        envelopes = [msgspec.structs.replace(each, restored_at=restored_at) for each in envelopes]
    records = [
        _Record(
            settings.topic("events"),
            message.value(),
            envelope.agent.encode(),
            {ENVELOPE_HEADER: msgspec.json.encode(envelope)},
        )
        for envelope in envelopes
    ]
    if letter.topic in (settings.topic("health"), settings.topic("commands")):
        records = [_Record(letter.topic, message.value(), message.key(), {})]
    run_ids = [envelope.run_id for envelope in envelopes]
    if letter.outbound_topic:
        records = [_Record(letter.outbound_topic, message.value(), outbound_key(message), {})]
        run_ids = [letter.run_id] if letter.run_id else []

    if obstacle := _obstacle(settings, letter, message, records):
        replay, records = Replayed(letter.letter_id, [], obstacle), []
    else:
        replay = Replayed(letter.letter_id, run_ids)
        mark = msgspec.json.encode({"v": 1, "at": clock.now()})
        records.append(_Record(settings.topic("replays"), mark, mark_of(message), {}))
    start = spool.tell()
    length = spool.write(msgspec.msgpack.encode(records))
    order = letter.topic, letter.partition, letter.offset
    return _Plan(order, replay, start, length, letter.outbound_topic)


def _obstacle(
    settings: Settings, letter: Letter, message: Message, records: list[_Record]
) -> str | None:
    if "truncated" in letter_fields(message):
        return "it was too large to be kept whole"
    if letter.topic == settings.topic("health") and letter.size > MAX_RECEIPT_BYTES:
        return "it is too large for a receipt"
    return None if records else "it is not an agent's event, a receipt or a result"


def _envelopes(settings: Settings, letter: Letter, message: Message) -> list[Envelope]:
    """One for each agent that did not get the event."""
    if envelope := envelope_of(settings, message):
        return [envelope]
    if letter.topic.startswith(settings.topic("")):
        return []
    timestamp = number(letter_fields(message), "timestamp")
    origin = Origin(
        letter.topic,
        letter.partition,
        letter.offset,
        timestamp if timestamp >= 0 else None,
        message.key(),
    )
    event_id = dict(headers_of(message)).get(EVENT_ID_HEADER)
    return [
        Envelope(v=1, agent=agent, run_id=new_run_id(), event_id=event_id, origin=origin)
        for agent in letter.agents
    ]


def _commit_results(
    producer: Producer, plans: list[_Plan], spool: IO[bytes]
) -> Iterator[tuple[str, Replayed]]:
    """Each has a transaction to itself, as its topic may refuse it again. Yields those it does."""
    closed: dict[str, str] = {}  # the topics that take nothing, and why
    for plan in plans:
        if not (topic := plan.outbound_topic):
            continue
        if not (cause := closed.get(topic)):
            try:
                _commit(producer, [plan], spool)
                continue
            except KafkaException as failure:
                error = failure.args[0]
                if not (is_rejection(error) or error.code() in _NO_SUCH_DESTINATION):
                    raise
                cause = _rejection_cause(topic, error)
                if not is_rejection(error):
                    closed[topic] = cause
        yield plan.replay.letter_id, Replayed(plan.replay.letter_id, [], cause)


def _rejection_cause(topic: str, error: KafkaError) -> str:
    if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
        return f"it is still too large for {topic}. Raise that topic's max.message.bytes"
    return f"{topic} does not take it: {KafkaError(error.code()).str()}"


def _commit(producer: Producer, plans: list[_Plan], spool: IO[bytes]) -> None:
    producer.begin_transaction()
    try:
        for plan in plans:
            spool.seek(plan.start)
            for record in msgspec.msgpack.decode(spool.read(plan.length), type=list[_Record]):
                produce(producer, record.topic, record.value, record.key, headers=record.headers)
        producer.commit_transaction(_TIMEOUT)
    except BaseException:
        with suppress(KafkaException):  # left open, it would hold the router up
            producer.abort_transaction(clients.TIMEOUT)
        raise
