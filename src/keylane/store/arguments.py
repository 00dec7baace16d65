"""How a batch becomes the arguments of one statement."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from keylane.journal.changes import Change, End, Move, as_text
from keylane.messages.dispatch import Admit, Append, Dismiss, Dispatch, Duplicate, Release
from keylane.store.outbox import outbox_record

SEPARATOR = "\x1e"  # joins JSON documents, which cannot contain it


class _Admitted(msgspec.Struct, omit_defaults=True, gc=False):
    run_id: str
    agent: str
    lane: str
    seq: int
    key: str | None
    state: str
    at: int
    tenant: str | None = None
    priority: float = 0


def _json_or_null(rows: Sequence[object]) -> str | None:
    return as_text(rows) if rows else None


def _journal_rows(rows: Sequence[tuple[str, bytes]]) -> tuple[str | None, str | None]:
    """The run ids and the bodies, as the `append_journal` function takes them."""
    if not rows:
        return None, None
    run_ids, bodies = zip(*rows, strict=True)
    return " ".join(run_ids), SEPARATOR.encode().join(bodies).decode()


def change_arguments(changes: Sequence[Change]) -> tuple[str | bytes | None, ...]:
    """The arguments of the `apply_changes` function."""
    checkpoints = [(change.run_id, change.checkpoint) for change in changes if change.checkpoint]
    outgoing = [record for change in changes for record in change.outgoing]
    # A run can move twice in one batch, and one statement must not update its row twice.
    moves = {change.run_id: change.move for change in changes if change.move}.values()
    return (
        *_journal_rows(checkpoints),
        _json_or_null([wait for change in changes for wait in change.opened]),
        _json_or_null([wait for change in changes for wait in change.closed]),
        _json_or_null([move for move in moves if type(move) is Move]),
        _json_or_null([move for move in moves if type(move) is End]),
        outbox_record(outgoing),
    )


def commit_arguments(changes: Sequence[Change]) -> tuple[object, ...]:
    """Those of `commit_batch`, after `greedy`: the changes, and then their successors' attempts."""
    successors = [change.successor for change in changes if change.successor]
    return (
        *change_arguments(changes),
        *_journal_rows([(each.run_id, each.checkpoint or b"") for each in successors]),
        [outbox_record(each.outgoing) for each in successors] or None,
    )


def commit_query(changes: Sequence[Change]) -> tuple[str, tuple[object, ...]]:
    """The cheapest query that stores these, and the arguments that it takes besides."""
    emits = [emit for change in changes for emit in change.emits]
    writes = [write for change in changes for write in change.writes]
    if not (emits or writes):
        return "commit_batch", ()
    names = as_text([(each.id, each.run_id, each.agent, each.topic, each.at) for each in emits])
    records = [each.record for each in emits]
    if not writes:
        return "commit_with_emits", (names, records)
    columns = [*zip(*map(msgspec.structs.astuple, writes), strict=True)]
    return "commit_with_writes", (names, records, *map(list, columns))


def admit_arguments(
    decisions: Iterable[tuple[Dispatch, bytes]], carried: Sequence[tuple[str, bytes]] = ()
) -> tuple[Any, ...]:
    """Those of the `admit` query, after the positions. Each decision comes with its JSON."""
    journal, admitted, released, dismissed, duplicates = [], [], [], [], []
    for decision, body in decisions:
        if isinstance(decision, Admit):
            event = decision.event
            key = None if event.key is None else as_text(event.key)
            tenant = None if event.tenant is None else as_text(event.tenant)
            place = decision.seq, key, decision.state, event.at, tenant, event.priority
            admitted.append(_Admitted(event.run_id, event.agent, event.lane, *place))
            journal.append((event.run_id, body))
        elif isinstance(decision, Dismiss):
            dismissed.append(End(decision.run_id, "cancelled", decision.at))
            journal.append((decision.run_id, body))
        elif isinstance(decision, Append):
            journal.append((decision.run_id, body))
        elif isinstance(decision, Duplicate):
            duplicates.append(decision)
        elif isinstance(decision, Release):
            released.append(decision.run_id)
    return (
        *_journal_rows([*journal, *carried]),
        as_text(admitted),
        released or None,
        _json_or_null(dismissed),
        _json_or_null(duplicates),
    )
