"""Which of a topic's records have a run in PostgreSQL."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import msgspec
from confluent_kafka import Message

from keylane.journal.values import decode
from keylane.messages.dispatch import Admit
from keylane.operations.queries import rows_of
from keylane.store.database import Database, scalar
from keylane.store.renames import read_names
from keylane.store.sql import SQL
from keylane.streams.clients import offset_of

# Partition, offset and timestamp: a topic that was created again reuses offsets.
Spot = tuple[int, int, int | None]


def spot_of(message: Message) -> Spot:
    timestamp = message.timestamp()[1]
    return message.partition() or 0, offset_of(message), None if timestamp == -1 else timestamp


def spots_in(rows: Iterable[tuple[str | None]], topic: str) -> Iterator[tuple[str, Spot]]:
    """Of the admissions that come from this topic, each with its agent."""
    for (body,) in rows:
        with suppress(msgspec.DecodeError):
            admission = msgspec.json.decode(body or "", type=Admit)
            if (source := admission.event.source) and source.topic == topic:
                at = (decode(admission.payload).get("_kafka") or {}).get("timestamp")
                yield admission.event.agent, (source.partition, source.offset, at)


def with_runs(db: Database, topic: str, agent: str, spots: Collection[Spot]) -> set[Spot]:
    """Those that the agent has a run of. It looks through all of its runs."""
    if not (spots and scalar(db, SQL["has_table"], {"name": "erasures"})):
        return set()
    found = set[Spot]()
    places = [f'{partition},"offset":{offset}' for partition, offset, _ in spots]
    for ids in _run_ids(db, agent):
        with db.cursor() as cursor:
            rows = cursor.stream(SQL["admissions_at"], {"ids": ids, "places": places})
            found.update(spot for _, spot in spots_in(rows, topic))
    return found.intersection(spots)


def _run_ids(db: Database, agent: str) -> Iterator[list[str]]:
    for name in (agent, *read_names(db).others(agent)):
        after = ""
        while rows := rows_of(db, "next_runs_of_agent", agent=name, after=after, limit=5000):
            yield [id for (id,) in rows]
            after = rows[-1].run_id
