"""Finding a person's runs: those that are stored, and those whose event is still on its way."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from confluent_kafka import Message

from keylane.lanes.payloads import BadEvent, Payload, kafka_field
from keylane.messages.commands import Submit
from keylane.messages.dispatch import Admit
from keylane.messages.events import ENVELOPE_HEADER, Envelope
from keylane.operations.erasure.naming import Naming, Namings
from keylane.operations.erasure.sessions import openings
from keylane.operations.queries import rows_of
from keylane.router.routing import origin_of
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.output import headers_of

BATCH = 5000

_decode_admit = msgspec.json.Decoder(Admit).decode
_decode_carrier = msgspec.json.Decoder(Submit | Admit).decode
_is_number = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?").fullmatch


def stored_runs(
    db: Database, naming: Naming, spellings: frozenset[str], sessions: set[str]
) -> set[str]:
    """`sessions`: the ids that a session would have, if the person were its key."""
    found: set[str] = set()
    if naming.subject:
        for ids in _batches(db, naming):
            found.update(_named_in(db, naming, spellings, ids))
        return found
    found.update(id for (id,) in rows_of(db, "runs_of_lanes", lanes=naming.digests(spellings)))
    if naming.has_other_sessions:
        for ids in _batches(db, naming):
            found.update(_named_in(db, naming, spellings, ids) if naming.session_path else ())
            found.update(each.run_id for each in (openings(db, ids, sessions) if sessions else ()))
    return found


def _batches(db: Database, naming: Naming) -> Iterator[list[str]]:
    for name in naming.names:
        after = ""
        while rows := rows_of(db, "next_runs_of_agent", agent=name, after=after, limit=BATCH):
            yield [id for (id,) in rows]
            after = rows[-1].run_id


def _named_in(db: Database, naming: Naming, spellings: frozenset[str], ids: list[str]) -> list[str]:
    """Payloads come one at a time, since each may have megabytes."""
    text = min(spellings, key=len)
    if text[0] in "[{" or "\0" in text:  # the payload spells it in another way
        text = ""
    found, asked = [], {"ids": ids, "text": text, "number": bool(_is_number(text))}
    with db.cursor() as cursor:
        for (body,) in cursor.stream(SQL["admissions_like"], asked):
            with suppress(msgspec.DecodeError):
                admission = _decode_admit(body)
                if not spellings.isdisjoint(naming.people_in(admission.payload)):
                    found.append(admission.event.run_id)
    return found


def events_in_kafka(
    settings: Settings, db: Database, namings: Namings, spellings: frozenset[str]
) -> dict[str, set[str]]:
    """Their run ids, by agent. The topics are read in the order of an event's way through them."""
    found: dict[str, set[str]] = defaultdict(set)
    admin = clients.admin(settings)
    for name in ("events", "commands", "dispatch"):
        topic = settings.topic(name)
        copied = rows_of(db, "read_positions") if name == "dispatch" else []
        with clients.reaching(settings):
            ends = clients.end_offsets(admin, clients.partitions_of(admin, topic))
            starts = clients.first_offsets(admin, ends)
            for number, offset in copied:
                starts[topic, number] = max(offset, starts.get((topic, number), 0))
            for message in clients.read_range(settings, ends, starts):
                with suppress(ValueError, RecursionError, BadEvent):  # it carries no event
                    agent, run_id, payload = (_sent if name == "events" else _routed)(message)
                    naming = namings.of(agent)
                    if not spellings.isdisjoint(naming.people_in(payload)):
                        found[naming.agent].add(run_id)
    return found


def _sent(message: Message) -> tuple[str, str, bytes]:
    header = dict(headers_of(message)).get(ENVELOPE_HEADER)
    envelope = msgspec.json.decode(header or b"", type=Envelope)
    origin = kafka_field(envelope.origin or origin_of(message, None))
    payload = Payload(message.value() or b"", origin, clients.MAX_RECORD_BYTES)
    return envelope.agent, envelope.run_id, payload.text


def _routed(message: Message) -> tuple[str, str, bytes]:
    carrier = _decode_carrier(message.value() or b"")
    return carrier.event.agent, carrier.event.run_id, bytes(carrier.payload)
