"""The rows of the scheduler's table. They are arrays, so their fields' order is a format."""

from typing import Literal, Protocol

from msgspec import Struct

from keylane.messages.commands import Event


class Gathered(Struct, array_like=True, gc=False):
    """The events that one run answers, under `collect`, `debounce` or `restart`."""

    collects: bool
    tenant: str | None
    since: int  # when the oldest was routed, even if a newer one has replaced it
    count: int
    size: int  # of their payloads
    restarts: str | None = None  # the interrupted run whose place it takes


class Held(Struct, array_like=True, omit_defaults=True, gc=False):
    """A run that later events may replace or join, with what its result needs if it is replaced."""

    seq: int
    event: Event
    at: int
    gathered: Gathered | None = None
    quiet_at: int = 0  # when its debounce ends, if it has one
    max_wait: int = 0
    interrupted_at: int | None = None  # when the active run was last asked to make way for it


class Lane(Struct, array_like=True, tag="lane", gc=False):
    """A lane with open runs. `seq`, `run_id` and `after` are those of the first.

    That run is active, unless it is `held` for its debounce.
    """

    v: Literal[1, 2]  # 2 while it has a `Gathered`
    seq: int
    run_id: str
    after: int  # the seq of the run behind it
    last: int  # the seq of the last open run
    next_seq: int  # for the next run that comes
    held: Held | None = None
    active: Gathered | None = None  # of the active run, if that may be interrupted
    sealed: Held | None = None  # takes no more events, and waits to hear how the active run ends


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


def queued_key(name: str, seq: int) -> str:
    return f"{name}:{seq}"


def seen_key(name: str, event_id: str) -> str:
    return f"{name}#{event_id}"


def lane_of(key: str) -> str:
    """The lane that a row belongs to, and so its partition."""
    return key.partition(":")[0].partition("#")[0]
