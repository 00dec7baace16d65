"""Finding a person's runs: those that are stored, and those whose event is still on its way."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec
from confluent_kafka import Message, TopicPartition
from confluent_kafka.admin import AdminClient
from msgspec import Raw

from keylane.errors import Conflict, NotFound
from keylane.journal.collected import Sent, events_in
from keylane.lanes.keys import decimal_key_text
from keylane.lanes.payloads import BadEvent
from keylane.messages.commands import Event, Signal, Submit
from keylane.messages.dispatch import Admit
from keylane.messages.events import ENVELOPE_HEADER, Envelope
from keylane.operations.erasure.naming import SIDES, IsDecimal, Naming, Namings, Side, decimals_in
from keylane.operations.erasure.sessions import openings
from keylane.operations.erasure.signals import Suspect, suspect_routed, suspect_sent
from keylane.operations.queries import rows_of
from keylane.operations.runs import find
from keylane.router.decoding import Record, carried_payload, origin_of
from keylane.router.position_records import ROUTER, PositionKey, read_positions
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.sql import SQL
from keylane.streams import clients, topics
from keylane.streams.output import headers_of
from keylane.streams.topic_ids import same_topic

BATCH = 5000

_decode_admit = msgspec.json.Decoder(Admit).decode
_decode_carrier = msgspec.json.Decoder(Submit | Admit | Signal).decode
_is_number = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?").fullmatch

Matches = dict[Side, set[str]]  # ids, by the key that has the value. A subject counts as the key


class _Event(NamedTuple):
    agent: str
    run_id: str
    payload: bytes | Raw
    is_decimal: IsDecimal


def no_matches() -> Matches:
    return {side: set() for side in SIDES}


def stored_runs(
    db: Database, naming: Naming, spellings: frozenset[str], sessions: set[str]
) -> Matches:
    """`sessions`: the ids that a session would have, if the person were its key."""
    found = no_matches()
    if not naming.subject:
        lanes = naming.digests(spellings)
        found["key"].update(id for (id,) in rows_of(db, "runs_of_lanes", lanes=lanes))
    # The lane of the decimal 42.00 is 42, so only its payload has the value as it was typed.
    padded = any(decimal_key_text(each) != each for each in spellings)
    in_payloads = naming.subject or naming.session_path or padded
    for ids in batches(db, naming) if in_payloads or naming.has_other_sessions else ():
        if in_payloads:
            for event in _events_like(db, spellings, ids):
                _match(found, naming, spellings, event)
        if sessions and not naming.subject:
            found["session"].update(each.run_id for each in openings(db, ids, sessions))
    return found


def _match(found: Matches, naming: Naming, spellings: frozenset[str], event: _Event) -> None:
    if spellings.isdisjoint(naming.people_in(event.payload, event.is_decimal)):
        return
    for side in SIDES if not naming.subject and naming.has_other_sessions else SIDES[:1]:
        if not spellings.isdisjoint(naming.only(side).people_in(event.payload, event.is_decimal)):
            found[side].add(event.run_id)


def batches(db: Database, naming: Naming) -> Iterator[list[str]]:
    for name in naming.names:
        after = ""
        while rows := rows_of(db, "next_runs_of_agent", agent=name, after=after, limit=BATCH):
            yield [id for (id,) in rows]
            after = rows[-1].run_id


def _events_like(db: Database, spellings: frozenset[str], ids: list[str]) -> Iterator[_Event]:
    """Payloads come one at a time, since each may have megabytes."""
    text = min(spellings, key=len)
    if text[0] in "[{" or "\0" in text:  # the payload spells it in another way
        text = ""
    asked = {"ids": ids, "text": text, "number": bool(_is_number(text))}
    with db.cursor() as cursor:
        for (body,) in cursor.stream(SQL["admissions_like"], asked):
            with suppress(msgspec.DecodeError):
                yield from _carried_by(_decode_admit(body))
    for (run_id,) in rows_of(db, "collectors_like", **asked):
        with suppress(Conflict, NotFound):  # this version cannot read its record, or it is gone
            record = find(db, run_id).record
            yield from _of_run(record.event, record.events)


def events_in_kafka(
    settings: Settings, db: Database, namings: Namings, spellings: frozenset[str]
) -> tuple[dict[str, Matches], dict[str, list[Suspect]]]:
    """Their run ids, and the signals that may be theirs, by agent.

    The topics are read in the order of an event's way through them.
    """
    found: dict[str, Matches] = defaultdict(no_matches)
    with db.cursor() as cursor:  # first, children that have yet to be sent there
        for (submit,) in cursor.stream(SQL["read_coming_children"]):
            for event in _carried_by(msgspec.json.decode(submit, type=Submit)):
                naming = namings.of(event.agent)
                _match(found[naming.agent], naming, spellings, event)
    signals: dict[str, list[Suspect]] = defaultdict(list)
    admin = clients.admin(settings)
    for name in ("events", "commands", "dispatch"):
        topic = settings.topic(name)
        passed: Iterable[tuple[int, int]]
        passed = rows_of(db, "read_positions") if name == "dispatch" else []
        with clients.reaching(settings):
            ends = clients.end_offsets(admin, clients.partitions_of(admin, topic))
            starts = clients.first_offsets(admin, ends)
            if name == "events":
                passed = _routed_up_to(settings, admin, ends)
            elif name == "commands":
                passed = _scheduled_up_to(settings, ends)
            for number, offset in passed:
                starts[topic, number] = max(offset, starts.get((topic, number), 0))
            for message in clients.read_range(settings, ends, starts):
                with suppress(ValueError, RecursionError, BadEvent):  # it carries no event
                    for each in [_sent(message)] if name == "events" else _routed(message):
                        if isinstance(each, _Event):
                            naming = namings.of(each.agent)
                            _match(found[naming.agent], naming, spellings, each)
                        else:
                            _suspect(signals, namings, spellings, each, message.value() or b"")
    return found, signals


def _suspect(
    found: dict[str, list[Suspect]],
    namings: Namings,
    spellings: frozenset[str],
    signal: Signal | Envelope,
    record: bytes,
) -> None:
    if isinstance(signal, Signal):
        naming = namings.of(signal.event.agent)
        suspect = suspect_routed(naming, spellings, signal)
    else:
        naming = namings.of(signal.agent)
        suspect = suspect_sent(naming, spellings, signal, record)
    if suspect:
        found[naming.agent].append(suspect)


def _routed_up_to(
    settings: Settings, admin: AdminClient, ends: dict[clients.Partition, int]
) -> Iterator[tuple[int, int]]:
    """What lies before has become a command or a dead letter, or was filtered out."""
    if not ends:
        return
    topic = settings.topic("events")
    topic_id = str(topics.describe(admin, [topic])[topic].result().topic_id)
    keys = [PositionKey(ROUTER, *each) for each in ends]
    for key, position in read_positions(settings, admin, keys).items():
        offset = min(position.offsets.values(), default=0)
        if same_topic(position.topic_id, topic_id):
            yield key.partition, offset


def _scheduled_up_to(
    settings: Settings, ends: dict[clients.Partition, int]
) -> list[tuple[int, int]]:
    """What lies before is on `dispatch`, or was a duplicate."""
    if not ends:
        return []
    group = settings.topic("scheduler")
    with closing(clients.consumer(settings, group, isolation_level="read_uncommitted")) as reader:
        stored = reader.committed([TopicPartition(*each) for each in ends], clients.TIMEOUT)
    return [(it.partition, it.offset) for it in stored if it.offset <= ends[it.topic, it.partition]]


def _sent(message: Message) -> _Event | Envelope:
    headers = headers_of(message)
    envelope = msgspec.json.decode(dict(headers).get(ENVELOPE_HEADER) or b"", type=Envelope)
    if envelope.signal:
        return envelope
    origin = envelope.origin or origin_of(message, None)
    payload = carried_payload(Record(message.value() or b"", origin, headers))
    return _Event(envelope.agent, envelope.run_id, payload.text, decimals_in(headers))


def _routed(message: Message) -> Sequence[_Event | Signal]:
    carrier = _decode_carrier(message.value() or b"")
    return [carrier] if isinstance(carrier, Signal) else _carried_by(carrier)


def _carried_by(carrier: Submit | Admit) -> list[_Event]:
    return _of_run(carrier.event, events_in(carrier.event, carrier.payload))


def _of_run(run: Event, events: list[Sent]) -> list[_Event]:
    return [_Event(run.agent, run.run_id, it.payload, it.event.has_decimal_at) for it in events]
