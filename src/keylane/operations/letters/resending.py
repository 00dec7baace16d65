"""The records that replay a letter, and the transaction that writes them with its mark."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, Producer
from msgspec import Struct, structs

from keylane.ids import new_run_id
from keylane.lanes.headers import is_ours
from keylane.messages.dead_letters import Letter
from keylane.messages.events import (
    DECODED_HEADER,
    DECODED_KEY_HEADER,
    ENVELOPE_HEADER,
    EVENT_ID_HEADER,
    SIGNALS_HEADER,
    Envelope,
)
from keylane.messages.receipts import KEYLESS, MAX_RECEIPT_BYTES
from keylane.messages.results import Source
from keylane.operations.dead_letters import Stored, letter_fields
from keylane.operations.events import produce
from keylane.operations.letters import emitted
from keylane.operations.letters.marks import Mark, place_of
from keylane.operations.letters.rewound import Rewinds
from keylane.router.outbound import copy_of
from keylane.router.outbound_replays import Request, request_prefix
from keylane.router.position_records import Topology, read_positions, topology_key
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.handler import Headers
from keylane.streams.refusals import is_rejection

TIMEOUT = 30
_NO_SUCH_DESTINATION = (
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)


class Record(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None
    headers: Headers


class Plan(Struct):
    """How one letter is settled."""

    letter: Letter
    mark: Mark
    records: list[Record] = []
    error: str | None = None  # why it is left where it is

    @property
    def writes_result(self) -> bool:
        return any(record.topic == self.letter.outbound_topic for record in self.records)


def deployed_topology(settings: Settings) -> Topology:
    """The connectors that the routers have now."""
    key = topology_key(settings)
    stored = read_positions(settings, clients.admin(settings), [key]).get(key)
    return (stored and stored.topology) or Topology([], [])


def plan_replay(
    settings: Settings,
    stored: Stored,
    mark: Mark,
    restored_at: int | None,
    topology: Callable[[], Topology],
    rewinds: Rewinds,
) -> Plan:
    letter, value = stored.letter, stored.message.value()
    missed = _envelopes(settings, stored)
    envelopes = [each for each in missed if not rewinds.supersede(stored, each.agent)]
    if missed and not envelopes:
        return Plan(letter, mark, error="a rewind has taken its record again since. Dismiss it")
    if restored_at and place_of(letter).at * 1000 <= restored_at:
        envelopes = [structs.replace(each, restored_at=restored_at) for each in envelopes]
    kept = DECODED_HEADER, DECODED_KEY_HEADER
    headers = [each for each in stored.headers if each[0] in kept or not is_ours(each[0])]
    records = [
        Record(
            settings.topic("events"),
            value,
            envelope.agent.encode(),
            [*headers, (ENVELOPE_HEADER, msgspec.json.encode(envelope))],
        )
        for envelope in envelopes
    ]
    if letter.topic in (settings.topic("health"), settings.topic("commands")):
        records = [Record(letter.topic, value, stored.key, [])]
    if letter.emitted and (topic := letter.outbound_topic):
        mark = structs.replace(mark, emitted=emitted.operation_id(stored))
        _, key, receipt = emitted.replay_receipt(stored)
        records = [
            Record(topic, value, stored.key, emitted.own_headers(stored)),
            Record(settings.topic("health"), receipt, key, []),
        ]
    elif topic := letter.outbound_topic:
        if letter.connector and all(each.role != letter.role for each in topology().connections):
            return Plan(letter, mark, error=f"no connector writes to {topic} now")
        records = [_for_result(settings, stored, topic, topic in topology().shaped)]
    if obstacle := _obstacle(settings, stored, records):
        return Plan(letter, mark, error=obstacle)
    events = {envelope.run_id: envelope.agent for envelope in envelopes}
    return Plan(letter, structs.replace(mark, events=events), records)


def _for_result(settings: Settings, stored: Stored, topic: str, shaped: bool) -> Record:
    """Only a router has the project, and so only it can write more than a copy."""
    if not shaped:
        key, value, headers = copy_of(stored.message)
        return Record(topic, value, key, headers)
    place = place_of(stored.letter)
    request = msgspec.json.encode(Request(partition=place.part, offset=place.place, at=place.at))
    return Record(settings.topic("replays"), request, request_prefix(topic) + place.key, [])


def _obstacle(settings: Settings, stored: Stored, records: list[Record]) -> str | None:
    if "truncated" in letter_fields(stored.message):
        return "it was too large to be kept whole"
    if stored.letter.topic == settings.topic("health") and stored.letter.size > MAX_RECEIPT_BYTES:
        return "it is too large for a receipt"
    return None if records else "it is not an agent's event, a receipt or a result"


def _envelopes(settings: Settings, stored: Stored) -> list[Envelope]:
    """One for each agent that did not get the event."""
    if stored.envelope:
        # The id of a signal that has expired stays that of the expired one.
        again = stored.envelope.signal and stored.letter.role == "scheduler"
        return [structs.replace(stored.envelope, run_id=new_run_id()) if again else stored.envelope]
    if stored.letter.topic.startswith(settings.topic("")):
        return []
    event_id = dict(stored.headers).get(EVENT_ID_HEADER)
    return [
        Envelope(
            v=2 if name else 1,
            agent=agent,
            run_id=new_run_id(),
            event_id=event_id,
            origin=stored.origin,
            signal_name=name,
        )
        for agent, name in _ways(stored)
    ]


def _ways(stored: Stored) -> list[tuple[str, str | None]]:
    """Each agent, with the name of the signal that the record was to be for it, if any."""
    with suppress(ValueError):
        ways = dict(stored.headers).get(SIGNALS_HEADER) or b""
        return msgspec.json.decode(ways, type=list[tuple[str, str | None]])
    return [(agent, None) for agent in stored.letter.agents]


def commit_result(
    settings: Settings, producer: Producer, plan: Plan, closed: dict[str, str]
) -> None:
    """In a transaction to itself, as its topic may refuse it again. That is then its error.

    `closed` has the topics that take nothing, and why.
    """
    topic = plan.records[0].topic
    if topic in closed:
        plan.error = closed[topic]
        return
    try:
        commit(settings, producer, [plan])
    except KafkaException as failure:
        error = failure.args[0]
        if not (is_rejection(error) or error.code() in _NO_SUCH_DESTINATION):
            raise
        plan.error = _rejection_cause(topic, error)
        if plan.letter.emitted and emitted.lacks_key(plan.records[0].key, error):
            plan.error = f"{KEYLESS}. Dismiss it, and acknowledge its run"
        if not is_rejection(error):
            closed[topic] = plan.error


def _rejection_cause(topic: str, error: KafkaError) -> str:
    if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
        return f"it is still too large for {topic}. Raise that topic's max.message.bytes"
    return f"{topic} does not take it: {KafkaError(error.code()).str()}"


def commit(settings: Settings, producer: Producer, plans: Sequence[Plan]) -> None:
    producer.begin_transaction()
    try:
        located = False
        for plan in plans:
            for record in plan.records:
                # A receipt, a command or a request has no run id to be followed by, only its place.
                locate = not (plan.mark.events or plan.writes_result)
                note = {"on_delivery": partial(_note_place, plan)} if locate else {}
                located |= locate
                produce(producer, *record[:3], headers=record.headers, **note)
        if located:
            producer.flush(TIMEOUT)
        for plan in plans:
            mark = msgspec.json.encode(plan.mark)
            produce(producer, settings.topic("replays"), mark, place_of(plan.letter).key)
        producer.commit_transaction(TIMEOUT)
    except BaseException:
        with suppress(KafkaException):  # left open, it would hold the router up
            producer.abort_transaction(clients.TIMEOUT)
        raise


def _note_place(plan: Plan, error: KafkaError | None, message: Message) -> None:
    if error is None:
        sent_to = Source(*clients.partition_of(message), clients.offset_of(message))
        plan.mark = structs.replace(plan.mark, sent_to=sent_to)
