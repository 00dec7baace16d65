"""The scheduler's decisions, on the internal `dispatch` topic, keyed by lane.

Every admitted run is dispatched at once, with its place in the lane. PostgreSQL starts a run when
no earlier one of its lane is left, so a busy key pays no trip through Kafka between runs.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from keylane.messages.commands import Burst, Event, Signal

_RECEIPT_HEADER = "keylane-receipt"


def receipt_header(key: bytes, receipt: bytes) -> tuple[str, bytes]:
    """For a decision that carries its receipt, which `health` may not have."""
    return _RECEIPT_HEADER, b"%b %b" % (key, receipt)


def receipts_in(headers: Iterable[tuple[str, Any]]) -> Iterator[tuple[bytes, bytes]]:
    for name, value in headers:
        if name == _RECEIPT_HEADER:
            key, _, receipt = value.partition(b" ")
            yield key, receipt


class Admit(Struct, frozen=True, kw_only=True, tag="admit", gc=False):
    """A new run.

    `ready`: its lane was empty. `queued`: it starts after the runs with a lower `seq`.
    `held`: the scheduler may still drop or replace it, so it waits for a Release or a Dismiss.
    """

    v: Literal[1, 2] = 1  # 2 for a decision's run, whose event an older worker would answer again
    event: Event
    payload: Raw
    seq: int
    state: Literal["ready", "queued", "held"]
    at: int  # also the time of its `queued` receipt
    collects: bool | UnsetType = UNSET  # true under `collect`: its payload has `_events`
    burst: Burst | UnsetType = UNSET  # that of its `Submit`
    quiet_at: int | UnsetType = UNSET  # when its debounce ends, unless a further event comes
    # Its event id, and until when, for a recovery. It stays last: `event_id_of` reads it there.
    seen: tuple[str, int] | UnsetType = UNSET


class Append(Struct, frozen=True, kw_only=True, tag="append", gc=False):
    """A further event for a held run, under `collect`. It is a row of that run's journal.

    It comes after the `Admit` of the event's own run, and before that run's `Dismiss`.
    """

    v: Literal[1] = 1
    run_id: str  # of the run that collects it
    event: Event
    payload: Raw
    at: int
    quiet_at: int | UnsetType = UNSET  # when that run's debounce now ends


class Release(Struct, frozen=True, kw_only=True, tag="release", gc=False):
    """A held run may start at its turn. No `Append` for it follows."""

    v: Literal[1] = 1
    run_id: str
    restarts: str | UnsetType = UNSET  # the run whose place it takes, which an `Interrupt` ended


class Interrupt(Struct, frozen=True, kw_only=True, tag="interrupt", gc=False):
    """Asks the lane's active run to make way for a newer event. It may end first, or refuse."""

    v: Literal[1] = 1
    run_id: str
    by: str  # the run that would take its place
    at: int


class Dismiss(Struct, frozen=True, kw_only=True, tag="dismiss"):
    """A held run was dropped, replaced or collected. The scheduler has written its result."""

    v: Literal[1] = 1
    run_id: str
    at: int
    context: dict[str, Any]  # what the rule adds to the run's context


class Duplicate(Struct, frozen=True, kw_only=True, tag="duplicate", gc=False):
    """An announced run id names no run of its own: its event was a duplicate."""

    v: Literal[1] = 1
    run_id: str
    of: str


Dispatch = Admit | Append | Release | Interrupt | Dismiss | Duplicate | Signal
