"""The scheduler's decisions, on the internal `dispatch` topic, keyed by lane.

Every admitted run is dispatched at once, with its place in the lane. PostgreSQL starts a run when
no earlier one of its lane is left, so a busy key pays no trip through Kafka between runs.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from keylane.messages.commands import Event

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

    v: Literal[1] = 1
    event: Event
    payload: Raw
    seq: int
    state: Literal["ready", "queued", "held"]
    at: int  # also the time of its `queued` receipt
    seen: tuple[str, int] | UnsetType = UNSET  # its event id, and until when, for a recovery


class Release(Struct, frozen=True, kw_only=True, tag="release", gc=False):
    """A held run has been given the key."""

    v: Literal[1] = 1
    run_id: str


class Dismiss(Struct, frozen=True, kw_only=True, tag="dismiss"):
    """A held run was dropped or replaced. The scheduler has written its result."""

    v: Literal[1] = 1
    run_id: str
    at: int
    context: dict[str, Any]  # what the rule adds to the run's context


class Duplicate(Struct, frozen=True, kw_only=True, tag="duplicate", gc=False):
    """An announced run id names no run of its own: its event was a duplicate."""

    v: Literal[1] = 1
    run_id: str
    of: str


Dispatch = Admit | Release | Dismiss | Duplicate
