"""Reading dead letters and their marks from Kafka, in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from confluent_kafka import Message
from confluent_kafka.admin import AdminClient

from keylane.clock import from_datetime
from keylane.operations.dead_letters import Stored, read_letter
from keylane.operations.letters.marks import (
    Mark,
    Place,
    in_state,
    marked_place,
    place_of,
    read_mark,
)
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.scratch import Scratch, scratch
from keylane.streams.stamps import Stamp, identity_record

_NEAR = 1000  # it is quicker to read this many records than to seek past them
_MARKS = "CREATE TABLE marks (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID"


def later_stamp(stamp: Stamp | None, message: Message) -> Stamp | None:
    record = identity_record(message)
    if isinstance(record, Stamp) and (stamp is None or record.generation > stamp.generation):
        return record
    return stamp


class Marks:
    """All of `replays`, as it is now."""

    def __init__(self, settings: Settings, db: Scratch) -> None:
        self._settings, self._db = settings, db
        self.stamp: Stamp | None = None
        for message in clients.read_to_end(settings, settings.topic("replays")):
            if marked_place(message):
                db.execute("REPLACE INTO marks VALUES (?, ?)", (message.key(), message.value()))
            else:
                self.stamp = later_stamp(self.stamp, message)

    def get(self, place: Place) -> Mark | None:
        row = self._db.execute("SELECT value FROM marks WHERE key = ?", (place.key,)).fetchone()
        return read_mark(row[0]) if row and row[0] else None

    def letters(self, messages: Iterable[Message]) -> Iterator[Stored]:
        """Each in its state, and none that was erased."""
        for message in messages:
            stored = read_letter(self._settings, message)
            if (mark := self.get(place_of(stored.letter))) is None:
                yield stored
            elif mark.state != "erased":
                yield stored._replace(letter=in_state(stored.letter, mark.state))


@contextmanager
def read_marks(settings: Settings) -> Iterator[Marks]:
    with scratch(_MARKS) as db:
        yield Marks(settings, db)


def records(settings: Settings, since: datetime | None = None) -> Iterator[Message]:
    """The topic's records, up to its present end."""
    with clients.reaching(settings):
        admin = clients.admin(settings)
        partitions = clients.partitions_of(admin, settings.topic("dead-letters"))
        ends = clients.end_offsets(admin, partitions)
        starts = clients.offsets_at(admin, ends, max(0, from_datetime(since))) if since else None
        yield from clients.read_range(settings, ends, starts)


def stored_letters(
    settings: Settings, since: datetime | None = None, until: datetime | None = None
) -> Iterator[Stored]:
    """Those set aside in that time, in no order. Settled ones too, but none that was erased."""
    with read_marks(settings) as marks:
        for stored in marks.letters(records(settings, since)):
            if (since or stored.letter.at) <= stored.letter.at <= (until or stored.letter.at):
                yield stored


def records_around(
    settings: Settings, places: Iterable[tuple[int, int]], admin: AdminClient | None = None
) -> Iterator[Message]:
    """The records at these sorted partitions and offsets, and some that lie between them."""
    topic = settings.topic("dead-letters")
    with clients.reaching(settings):
        admin = clients.admin(settings) if admin is None else admin
        partitions = clients.partitions_of(admin, topic)
        firsts = clients.first_offsets(admin, partitions)
        ends = clients.end_offsets(admin, partitions)
        for part, first, last in _stretches(places):
            if (partition := (topic, part)) in ends:
                start, end = max(first, firsts[partition]), min(last + 1, ends[partition])
                yield from clients.read_range(settings, {partition: end}, {partition: start})


def _stretches(places: Iterable[tuple[int, int]]) -> Iterator[list[int]]:
    stretch: list[int] = []
    for part, place in places:
        if stretch and part == stretch[0] and place <= stretch[2] + _NEAR:
            stretch[2] = place
            continue
        if stretch:
            yield stretch
        stretch = [part, place, place]
    if stretch:
        yield stretch
