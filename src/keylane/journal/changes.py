"""What a run asks the database to store."""

from typing import Literal

import msgspec
from msgspec import Struct

Outgoing = tuple[str, bytes, bytes]  # a topic's short name, a key and a value


class WaitRow(Struct, kw_only=True):
    token: str
    run_id: str
    waiter: str
    agent: str
    kind: str
    name: str
    owner: str | None
    deadline: int | None
    detail: str
    opened_at: int
    decision: str | None = None
    outlives: bool = False
    call: str | None = None  # of one that `outlives` its run: the digest of its lane and its call
    linked_run: str | None = None  # that its decision has started


class ClosedWait(Struct):
    token: str
    decision: str


class Move(Struct, gc=False):
    """The run gives up its slot. `mail`, as in `live`, counts the notifications it has seen."""

    run_id: str
    state: Literal["ready", "waiting", "lingering"]
    due: int | None = None
    mail: int = 0
    quarantine: str | None = None
    keeper: int | None = None  # the worker in whose memory it rests


class End(Struct, gc=False):
    run_id: str
    status: str
    at: int
    error: str | None = None
    check_failed: bool = False
    # If it asked a model: tokens in and out, the dollars that are known, and unpriced requests.
    used: tuple[int, int, float, int] | msgspec.UnsetType = msgspec.UNSET


class Emit(Struct, frozen=True, gc=False):
    """A record for a user's topic."""

    id: str  # its operation id
    run_id: str
    agent: str
    topic: str
    at: int
    record: bytes = b""  # an `EmittedRecord`


class Write(Struct, frozen=True, gc=False):
    """A change to a table beside the journal. `apply_writes` in SQL gives each `kind` its rows."""

    kind: str
    run_id: str
    data: str  # a JSON object


class Change(Struct):
    """Stored whole or not at all."""

    run_id: str
    checkpoint: bytes | None = None
    outgoing: list[Outgoing] = []
    opened: list[WaitRow] = []
    closed: list[ClosedWait] = []
    move: Move | End | None = None
    # The first change of the next run of its lane. It is stored only if the same commit claims that
    # run, and nothing else has happened to it.
    successor: "Change | None" = None
    emits: tuple[Emit, ...] = ()  # only a worker's commit stores these
    writes: tuple[Write, ...] = ()  # likewise


def as_text(value: object) -> str:
    """JSON, for a text column."""
    return msgspec.json.encode(value).decode()
