"""Which of the due ticks run, and which stored row goes on as which schedule. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from keylane.operations.schedules.rows import Row
from keylane.project.schedules.cron import Cron

BATCH = 100  # ticks in one commit
MAX_COUNTED = 10_000  # a longer gap is reported as "at least"


class Gap(NamedTuple):
    """Ticks in a row that get no run."""

    first: int
    last: int
    ticks: int


class Due(NamedTuple):
    run: list[int]
    gap: Gap | None
    next_at: int


def due(row: Row, now: int) -> Due:
    """A tick is missed once it is more than `missed_after` late. Any other runs."""
    cron, start = row.cron, row.next_at - 1
    gap = None
    if row.catch_up != "all" and (missed := cron.last_in(start, now - row.missed_after - 1)):
        is_latest = row.catch_up == "latest" and cron.next_after(missed) > now
        resume = missed - 1 if is_latest else missed
        gap, start = gap_in(cron, start, resume), resume
    run = list(islice(_until(cron, start, now), BATCH))
    return Due(run, gap, cron.next_after(run[-1] if run else start))


def gap_in(cron: Cron, after: int, until: int) -> Gap | None:
    if (last := cron.last_in(after, until)) is None:
        return None
    ticks = sum(1 for _ in islice(_until(cron, after, until), MAX_COUNTED))
    return Gap(cron.next_after(after), last, ticks)


def _until(cron: Cron, after: int, until: int) -> Iterator[int]:
    return takewhile(lambda at: at <= until, cron.after(after))


def matched(
    stored: Sequence[Row], wanted: Sequence[Row]
) -> Iterator[tuple[Row | None, Row | None]]:
    """Each stored row with the wanted one that it goes on as. Either may be missing.

    A schedule that comes as another goes, with its agent and its times, is that one renamed.
    """
    rest = {(row.name, row.original): row for row in stored}
    own = [rest.pop((row.name, row.original), None) for row in wanted]
    gone: dict[tuple[str, Cron], list[Row]] = {}
    for row in rest.values():
        gone.setdefault((row.original, row.cron), []).append(row)
    for old, new in zip(own, wanted, strict=True):
        earlier = gone.get((new.original, new.cron))
        yield earlier.pop() if earlier and not old else old, new
    yield from ((row, None) for rows in gone.values() for row in rows)
