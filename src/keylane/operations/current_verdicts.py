"""Verdicts for a command, which needs Kafka alone.

A large topic is not read if its copy in PostgreSQL has all that it holds.
"""

import heapq
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import msgspec

from keylane.health.published import read_published
from keylane.messages.api import MAX_TOTAL, Page
from keylane.messages.verdicts import Verdict
from keylane.operations import verdicts
from keylane.operations.letters.shelves import database_if_any
from keylane.operations.queries import rows_of
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.streams import clients

QUICKLY_READ = 5000  # records
_COPY_SECONDS = 3  # a node that copies them takes less


def verdicts_of_run(settings: Settings, run_id: str) -> list[Verdict]:
    with _copy(settings) as db:
        if db:
            return verdicts.list_verdicts(db, run_id=run_id, limit=MAX_TOTAL)[::-1]
    with read_published(settings, run_id) as published:
        return list(published.current())


def every_verdict(settings: Settings, name: str | None, before: str | None) -> Iterator[Verdict]:
    """Oldest first."""
    end = verdicts.parse_cursor(before)
    with read_published(settings, listed_as=name) as published:
        yield from (each for each in published.current() if verdicts.rank_of(each) < end)


def newest_verdicts(
    settings: Settings, name: str | None, before: str | None, limit: int
) -> Page[Verdict]:
    """The page itself is oldest first, like the whole list."""
    end, names = verdicts.parse_cursor(before), None if name is None else [name]
    with _copy(settings) as db:
        if db:
            found = verdicts.list_verdicts(db, verdicts=names, before=before, limit=limit + 1)
            total = verdicts.total_of(db, verdicts.Filter(names))
        else:
            seen = count()
            listed = (
                each for each, _ in zip(every_verdict(settings, name, None), seen, strict=False)
            )
            earlier = (each for each in listed if verdicts.rank_of(each) < end)
            found, total = heapq.nlargest(limit + 1, earlier, key=verdicts.rank_of), next(seen)
    following = verdicts.cursor_of(found[limit - 1]) if len(found) > limit else None
    return Page(found[:limit][::-1], following, total)


@contextmanager
def _copy(settings: Settings) -> Iterator[Database | None]:
    """None if it is better to read the topic."""
    with clients.reaching(settings):
        admin = clients.admin(settings)
        partitions = clients.partitions_of(admin, settings.topic("verdicts"))
        ends = clients.stable_offsets(admin, partitions)
        if sum(ends.values()) <= QUICKLY_READ:
            yield None
            return
        with database_if_any(settings, "read_verdict_position") as db:
            yield db if db and _has_all(settings, db, ends) else None


def _has_all(settings: Settings, db: Database, ends: dict[clients.Partition, int]) -> bool:
    def copied() -> dict[clients.Partition, int]:
        rows = rows_of(db, "read_verdict_position")
        offsets = msgspec.json.decode(rows[0].offsets if rows else "{}", type=dict[int, int])
        return {partition: offsets.get(partition[1], 0) for partition in ends}

    starts = copied()
    if sum(ends.values()) - sum(starts.values()) > QUICKLY_READ:
        return False
    # The copy's position stops short of the markers that end a transaction.
    rest = clients.read_range(settings, ends, starts)
    last = {clients.partition_of(each): clients.offset_of(each) for each in rest}
    deadline = time.monotonic() + _COPY_SECONDS
    while any(offset <= last.get(partition, -1) for partition, offset in copied().items()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
