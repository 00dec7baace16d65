"""Which of a topic's records an erasure has taken, as far as Keylane still knows."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka.admin import AdminClient

from keylane.operations.connectors.stored_runs import Spot, spots_in, with_runs
from keylane.operations.queries import from_text, rows_of
from keylane.settings import Settings
from keylane.store.database import Database, scalar
from keylane.store.renames import read_names
from keylane.store.sql import SQL
from keylane.streams import clients
from keylane.streams.clients import offset_of
from keylane.streams.output import headers_of


class Erased(NamedTuple):
    last_at: int | None  # of the environment's latest erasure
    records: set[Spot]
    own: dict[str, set[Spot]]  # by agent: those of its own erased runs
    kept: dict[str, set[Spot]]  # by agent: those that the erasure has left it a run of

    def holds_for(self, agent: str, spot: Spot) -> bool:
        """An agent that has never had the record, such as a new one, does not get it either."""
        return spot in self.records and spot not in self.kept.get(agent, ())


def last_erasure(db: Database) -> int | None:
    if not scalar(db, SQL["has_table"], {"name": "erasures"}):  # only routers have ever run
        return None
    at: int | None = scalar(db, SQL["last_erasure"])
    return at


def erased_records(
    settings: Settings, admin: AdminClient, db: Database, topic: str, agents: Collection[str]
) -> Erased:
    if (last_at := last_erasure(db)) is None:
        return Erased(None, set(), {}, {})
    names, by_original = read_names(db), defaultdict(set)
    with db.cursor() as cursor:
        for agent, spot in spots_in(cursor.stream(SQL["erased_admissions"]), topic):
            by_original[names.original(agent)].add(spot)
    records = set[Spot](_of_letters(settings, admin, db, topic)).union(*by_original.values())
    sources = (from_text(source) for (source,) in rows_of(db, "erased_signal_sources"))
    records.update(tuple(spot) for name, *spot in sources if name == topic)
    own = {agent: by_original[names.original(agent)] for agent in agents}
    kept = {agent: with_runs(db, topic, agent, records - own[agent]) for agent in agents}
    return Erased(last_at, records, own, kept)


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
