"""How a batch becomes the arguments of one statement."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from keylane.journal.changes import Change, End, Move, as_text
from keylane.messages.dispatch import Admit, Dismiss, Dispatch, Duplicate
from keylane.store.outbox import outbox_record

SEPARATOR = "\x1e"  # joins JSON documents, which cannot contain it


class _Admitted(msgspec.Struct, gc=False):
    run_id: str
    agent: str
    lane: str
    seq: int
    key: str | None
    state: str
    at: int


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
        outbox_record(outgoing),
    )


def successor_parameters(changes: Sequence[Change]) -> tuple[object, ...]:
    """The last arguments of the `commit_batch` function."""
    successors = [change.successor for change in changes if change.successor]
    if not successors:
        return None, None, None
    return (
        " ".join(each.run_id for each in successors),
        SEPARATOR.encode().join(each.checkpoint or b"" for each in successors).decode(),
        [outbox_record(each.outgoing) for each in successors],
    )


def admit_arguments(decisions: Iterable[tuple[Dispatch, bytes]]) -> tuple[Any, ...]:
    """Those of the `admit` query, after the positions. Each decision comes with its JSON."""
    run_ids, bodies = [], []
    admitted, released, dismissed, duplicates = [], [], [], []
    for decision, body in decisions:
        if isinstance(decision, Admit):
            event = decision.event
            key = None if event.key is None else as_text(event.key)
            place = decision.seq, key, decision.state, event.at
            admitted.append(_Admitted(event.run_id, event.agent, event.lane, *place))
            run_ids.append(event.run_id)
            bodies.append(body)
        elif isinstance(decision, Dismiss):
            dismissed.append(End(decision.run_id, "cancelled", decision.at))
            run_ids.append(decision.run_id)
            bodies.append(body)
        elif isinstance(decision, Duplicate):
            duplicates.append(decision)
        else:
            released.append(decision.run_id)
    return (
        " ".join(run_ids),
        SEPARATOR.encode().join(bodies).decode(),
        as_text(admitted),
        released or None,
        json_or_null(dismissed),
        json_or_null(duplicates),
    )
