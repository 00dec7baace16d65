"""Which of a topic's records an erasure has taken, as far as Keylane still knows."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from confluent_kafka import Message
from confluent_kafka.admin import AdminClient

from keylane.journal.values import decode
from keylane.messages.dispatch import Admit
from keylane.operations.queries import rows_of
from keylane.settings import Settings
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.clients import offset_of
from keylane.streams.output import headers_of


class Erased(NamedTuple):
    """A topic that was created again reuses offsets, so a record is also known by its time."""

    last_at: int | None  # of the environment's latest erasure
    records: set[tuple[int, int, int | None]]  # partition, offset and timestamp

    def has(self, message: Message) -> bool:
        place = message.partition() or 0, offset_of(message)
        return (*place, message.timestamp()[1]) in self.records or (*place, None) in self.records


def last_erasure(db: Database) -> int | None:
    if not scalar(db, SQL["has_table"], {"name": "erasures"}):  # only routers have ever run
        return None
    at: int | None = scalar(db, SQL["last_erasure"])
    return at


def erased_records(settings: Settings, admin: AdminClient, db: Database, topic: str) -> Erased:
    if (last_at := last_erasure(db)) is None:
        return Erased(None, set())
    return Erased(last_at, {*_of_runs(db, topic), *_of_letters(settings, admin, db, topic)})


def _of_runs(db: Database, topic: str) -> Iterator[tuple[int, int, int | None]]:
    with db.cursor() as cursor:
        for (body,) in cursor.stream(SQL["erased_admissions"]):
            with suppress(msgspec.DecodeError):
                admission = msgspec.json.decode(body or "", type=Admit)
                if (source := admission.event.source) and source.topic == topic:
                    kafka = decode(admission.payload).get("_kafka") or {}
                    yield source.partition, source.offset, kafka.get("timestamp")


def _of_letters(
    settings: Settings, admin: AdminClient, db: Database, topic: str
) -> Iterator[tuple[int, int, int]]:
    """The index keeps nothing of an erased letter but its place on the topic."""
    letters = settings.topic("dead-letters")
    places = {((letters, part), place) for part, place in rows_of(db, "erased_letter_places")}
    ends = {partition: place + 1 for partition, place in sorted(places)}
    first = clients.first_offsets(admin, ends)
    starts = {p: max(first[p], place) for p, place in sorted(places, reverse=True)}
    for message in clients.read_range(settings, ends, starts):
        if (clients.partition_of(message), offset_of(message)) not in places:
            continue
        headers = dict(headers_of(message))
        if headers.get("keylane-topic") == topic.encode():
            with suppress(ValueError):
                names = "keylane-partition", "keylane-offset", "keylane-timestamp"
                partition, offset, timestamp = (int(headers.get(name) or b"") for name in names)
                yield partition, offset, timestamp
