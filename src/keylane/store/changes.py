"""What a run asks the database to store, and how a batch of that becomes one statement."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

SEPARATOR = "\x1e"  # joins JSON documents, which cannot contain it

Outgoing = tuple[str, bytes, bytes]  # a topic's short name, a key and a value


class Parcel(Struct, array_like=True):
    """One row of the outbox."""

    v: Literal[1]
    records: list[Outgoing]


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


class ClosedWait(Struct):
    token: str
    decision: str


class Move(Struct, gc=False):
    """The run gives up its slot. `mail` is how much of its mail it has seen."""

    run_id: str
    state: Literal["ready", "waiting", "lingering"]
    due: int | None = None
    mail: int = 0
    quarantine: str | None = None


class End(Struct, gc=False):
    run_id: str
    status: str
    at: int
    error: str | None = None
    check_failed: bool = False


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


def as_text(value: object) -> str:
    """JSON, for a text column."""
    return msgspec.json.encode(value).decode()


def json_or_null(rows: Sequence[object]) -> str | None:
    return as_text(rows) if rows else None


def parameters(changes: Sequence[Change]) -> tuple[str | bytes | None, ...]:
    """The arguments of the `apply_changes` function."""
    checkpoints = [(change.run_id, change.checkpoint) for change in changes if change.checkpoint]
    outgoing = [record for change in changes for record in change.outgoing]
    # A run can move twice in one batch, and one statement must not update its row twice.
    moves = {change.run_id: change.move for change in changes if change.move}.values()
    return (
        " ".join([run_id for run_id, _ in checkpoints]) or None,
        SEPARATOR.encode().join([body for _, body in checkpoints]).decode() or None,
        json_or_null([wait for change in changes for wait in change.opened]),
        json_or_null([wait for change in changes for wait in change.closed]),
        json_or_null([move for move in moves if type(move) is Move]),
        json_or_null([move for move in moves if type(move) is End]),
        msgspec.msgpack.encode(Parcel(1, outgoing)) if outgoing else None,
    )


def successor_parameters(changes: Sequence[Change]) -> tuple[object, ...]:
    """The last arguments of the `commit_batch` function."""
    successors = [change.successor for change in changes if change.successor]
    if not successors:
        return None, None, None
    return (
        " ".join(each.run_id for each in successors),
        SEPARATOR.encode().join(each.checkpoint or b"" for each in successors).decode(),
        [msgspec.msgpack.encode(Parcel(1, each.outgoing)) for each in successors],
    )
