"""The lane rules: what a command does to a lane. No I/O and no clock.

    lane    mode      the new run                       an earlier run
    empty   any       ready
    busy    queue     queued
    busy    drop      held, and dismissed at once
    busy    coalesce  held, and released at its turn    the held one is dismissed

A lane's open runs form a linked list, so that a command costs the same whatever the lane's length
and wherever runs have left it. The first is in the lane's row; each other has a small row of its
own. The last one's `after` is the seq that the next run will get, so joining rewrites no neighbour.
"""

from typing import Any, Literal, Protocol, assert_never, cast

from msgspec import UNSET, Struct

from keylane.clock import SECOND
from keylane.messages.commands import Event, Finish, Submit
from keylane.messages.dispatch import Admit, Dismiss, Duplicate, Release

_MAX_DEDUPE = 100 * 365 * 86400  # keeps the sum of times within 64 bits


class Held(Struct, frozen=True, array_like=True, gc=False):
    """The run that waits under `coalesce`, with what its result needs if it is replaced."""

    seq: int
    event: Event
    at: int


class Lane(Struct, array_like=True, tag="lane", gc=False):
    """A busy lane. `seq`, `run_id` and `after` are those of its active run."""

    v: Literal[1]
    seq: int
    run_id: str
    after: int  # the seq of the run behind it
    last: int  # the seq of the last open run
    next_seq: int  # for the next run that comes
    held: Held | None = None


class Queued(Struct, array_like=True, tag="queued", gc=False):
    """An open run behind the active one, between the runs with seq `before` and `after`."""

    v: Literal[1]
    run_id: str
    before: int
    after: int


class SeenEvent(Struct, frozen=True, array_like=True, tag="seen", omit_defaults=True, gc=False):
    """An event id that has made a run."""

    v: Literal[1]
    run_id: str
    until: int
    rewind: str | None = None  # that brought its event
    written_at: int | None = None  # as in that event


Row = Lane | Queued | SeenEvent


class LaneTable(Protocol):
    def get(self, key: str) -> Row | None: ...

    def put(self, key: str, row: Row, due: int | None = None) -> None: ...

    def delete(self, key: str) -> None: ...


class Dismissal(Struct, frozen=True):
    event: Event
    outcome: Literal["dropped", "superseded"]
    dismiss: Dismiss


class Admission(Struct, frozen=True, gc=False):
    admit: Admit
    behind: str | None = None  # the lane's active run
    dismissal: Dismissal | None = None


class Handoff(Struct, frozen=True, gc=False):
    release: Release | None = None


_PLAIN_HANDOFF = Handoff()


def submit(rows: LaneTable, command: Submit, now: int) -> Admission | Duplicate:
    event = command.event
    if command.event_id is not None and (first := _first_run(rows, command, now)):
        return Duplicate(run_id=event.run_id, of=first)

    lane = cast("Lane | None", rows.get(event.lane))
    if lane is None:
        rows.put(event.lane, Lane(1, seq=0, run_id=event.run_id, after=1, last=0, next_seq=1))
        return Admission(_admit(command, 0, "ready", now))

    seq = lane.next_seq
    match command.on_conflict:
        case "queue":
            admit, dismissal = _admit(command, seq, "queued", now), None
            _append(rows, event.lane, lane, event.run_id)
        case "drop":
            admit = _admit(command, seq, "held", now)
            dismissal = _dismissal(event, "dropped", now + 1, dropped_by_concurrency_rule=True)
            _skip_seq(rows, event.lane, lane)
        case "coalesce" | "collect":
            admit = _admit(command, seq, "held", now)
            dismissal = _replace_held(rows, lane, event, now)
            _append(rows, event.lane, lane, event.run_id)
        case _:
            assert_never(command.on_conflict)
    rows.put(event.lane, lane)
    return Admission(admit, lane.run_id, dismissal)


def _admit(command: Submit, seq: int, state: Literal["ready", "queued", "held"], now: int) -> Admit:
    event, event_id = command.event, command.event_id
    seen = UNSET if event_id is None else (event_id, _remembered_until(command))
    return Admit(event=event, payload=command.payload, seq=seq, state=state, at=now, seen=seen)


def finish(rows: LaneTable, command: Finish) -> Handoff | None:
    """None if the run is not open: it has finished before, or was dismissed."""
    name = command.lane
    lane = cast("Lane | None", rows.get(name))
    if lane is None:
        return None
    if command.seq == lane.seq:
        return _pass_key(rows, name, lane) if command.run_id == lane.run_id else None

    queued = cast("Queued | None", rows.get(_queued_key(name, command.seq)))
    if queued is None or queued.run_id != command.run_id:
        return None
    _unlink(rows, name, lane, command.seq)
    if lane.held and lane.held.seq == command.seq:
        lane.held = None
    rows.put(name, lane)
    return _PLAIN_HANDOFF


def _first_run(rows: LaneTable, command: Submit, now: int) -> str | None:
    """The run that this event id has already made. If there is none, this one is remembered."""
    event = command.event
    key = seen_key(event.lane, command.event_id or "")
    seen = cast("SeenEvent | None", rows.get(key))
    span = dedupe_span(command)
    if seen and _repeats(event, seen, span):
        return seen.run_id
    until = max(_remembered_until(command), seen.until if seen else 0)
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


def _remembered_until(command: Submit) -> int:
    """A rewind does not renew an old id, or a new event that has it would be dropped."""
    event = command.event
    at = event.at if event.written_at is None else min(event.at, event.written_at * 1000)
    return at + dedupe_span(command)


def _pass_key(rows: LaneTable, name: str, lane: Lane) -> Handoff:
    if lane.last == lane.seq:
        rows.delete(name)
        return _PLAIN_HANDOFF
    successor = _queued(rows, name, lane.after)
    rows.delete(_queued_key(name, lane.after))
    lane.seq, lane.run_id, lane.after = lane.after, successor.run_id, successor.after
    ending = _PLAIN_HANDOFF
    if lane.held and lane.held.seq == lane.seq:
        lane.held = None
        ending = Handoff(Release(run_id=lane.run_id))
    rows.put(name, lane)
    return ending


def _replace_held(rows: LaneTable, lane: Lane, event: Event, now: int) -> Dismissal | None:
    old, lane.held = lane.held, Held(lane.next_seq, event, now)
    if old is None:
        return None
    _unlink(rows, event.lane, lane, old.seq)
    return _dismissal(
        old.event,
        "superseded",
        max(now, old.at + 1),  # a run's receipts have rising times, whatever this clock says
        superseded_by_concurrency_rule=True,
        superseded_by=event.run_id,
    )


def _dismissal(
    event: Event, outcome: Literal["dropped", "superseded"], at: int, **context: Any
) -> Dismissal:
    return Dismissal(event, outcome, Dismiss(run_id=event.run_id, at=at, context=context))


def _append(rows: LaneTable, name: str, lane: Lane, run_id: str) -> None:
    seq = lane.next_seq
    rows.put(_queued_key(name, seq), Queued(1, run_id, before=lane.last, after=seq + 1))
    lane.last, lane.next_seq = seq, seq + 1


def _skip_seq(rows: LaneTable, name: str, lane: Lane) -> None:
    lane.next_seq += 1
    _point_forward(rows, name, lane, lane.last, lane.next_seq)


def _unlink(rows: LaneTable, name: str, lane: Lane, seq: int) -> None:
    leaving = _queued(rows, name, seq)
    rows.delete(_queued_key(name, seq))
    _point_forward(rows, name, lane, leaving.before, leaving.after)
    if seq == lane.last:
        lane.last = leaving.before
    else:
        follower = _queued(rows, name, leaving.after)
        follower.before = leaving.before
        rows.put(_queued_key(name, leaving.after), follower)


def _point_forward(rows: LaneTable, name: str, lane: Lane, seq: int, after: int) -> None:
    if seq == lane.seq:
        lane.after = after
    else:
        queued = _queued(rows, name, seq)
        queued.after = after
        rows.put(_queued_key(name, seq), queued)


def _queued(rows: LaneTable, name: str, seq: int) -> Queued:
    row = rows.get(_queued_key(name, seq))
    assert isinstance(row, Queued), f"lane {name} has lost its run at {seq}"
    return row


def _queued_key(name: str, seq: int) -> str:
    return f"{name}:{seq}"


def seen_key(name: str, event_id: str) -> str:
    return f"{name}#{event_id}"


def lane_of(key: str) -> str:
    """The lane that a row belongs to, and so its partition."""
    return key.partition(":")[0].partition("#")[0]


def dedupe_span(command: Submit) -> int:
    return span_of(command.dedupe_for)


def span_of(dedupe_for: float) -> int:
    return int(min(dedupe_for, _MAX_DEDUPE) * SECOND)
