"""Remembers event ids, so that an event that comes twice makes one run."""

from typing import cast

from keylane.clock import SECOND
from keylane.lanes.rows import LaneTable, SeenEvent, seen_key
from keylane.messages.commands import Event, Signal, Submit

_MAX_DEDUPE = 100 * 365 * 86400  # keeps the sum of times within 64 bits


def first_run(rows: LaneTable, command: Submit | Signal, now: int) -> str | None:
    """The run that this event id has already made. If there is none, this one is remembered."""
    event = command.event
    key = seen_key(event.lane, command.event_id or "")
    seen = cast("SeenEvent | None", rows.get(key))
    span = dedupe_span(command)
    if seen and _repeats(event, seen, span):
        return seen.run_id
    until = max(remembered_until(command), seen.until if seen else 0)
    seen = SeenEvent(1, event.run_id, until, event.rewind, event.written_at)
    rows.put(key, seen, due=max(until, max(now, event.at) + span))
    return None


def _repeats(event: Event, seen: SeenEvent, span: int) -> bool:
    """An event that a rewind brings is a duplicate only of another that it has brought."""
    if event.rewind not in (None, seen.rewind):
        return False
    if event.written_at is None or seen.written_at is None:
        # By the time of routing, so that a backlog of commands does not change the answer.
        return event.at < seen.until
    return written_together(event.written_at, seen.written_at, span)


def written_together(one: int, other: int, span: int) -> bool:
    """History is routed all at once, so its records' timestamps say how far apart they came."""
    return abs(one - other) * 1000 < span


def remembered_until(command: Submit | Signal) -> int:
    """A rewind does not renew an old id, or a new event that has it would be dropped."""
    event = command.event
    at = event.at if event.written_at is None else min(event.at, event.written_at * 1000)
    return at + dedupe_span(command)


def dedupe_span(command: Submit | Signal) -> int:
    return span_of(command.dedupe_for)


def span_of(dedupe_for: float) -> int:
    return int(min(dedupe_for, _MAX_DEDUPE) * SECOND)
