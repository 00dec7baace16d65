"""The turns of runs that ended without saving one, for operators and for retention."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import structs

from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict
from keylane.journal import entries as e
from keylane.journal.conversation import turns
from keylane.journal.conversation.drafts import Unfinished, decode_draft
from keylane.journal.sessions import ALL_RUNS, Closing
from keylane.journal.values import decode, shown
from keylane.operations.queries import rows_of
from keylane.operations.runs import journal_rows
from keylane.store.database import Database
from keylane.store.sessions import decisions_of
from keylane.store.sql import SQL


def with_ended_drafts(db: Database, artifacts: Artifacts, life: int) -> turns.History:
    """A session's history as its next run will find it."""
    drafts = list(_ended(db, life))
    history = _history(db, life)
    for unfinished in drafts:
        draft = unfinished.draft
        if not draft.replaces and turns.attempts_in(history, [draft.run_id], draft.slot):
            continue  # a run has closed it between the two reads
        closing = _closing(db, artifacts, life, unfinished, history)
        added = [(history[-1][0] + 1 if history else 1, closing.body)] if closing.body else []
        history = [each for each in history if each[0] not in closing.replaced]
        history += turns.decode_history(added)
    return history


def close_drafts(db: Database, artifacts: Artifacts, run_ids: list[str]) -> None:
    """Before these runs' journals are deleted."""
    for (life,) in rows_of(db, "sessions_with_drafts_of", ids=run_ids):
        for unfinished in _ended(db, life):
            history = _history(db, life) if unfinished.draft.replaces else []
            closing = _closing(db, artifacts, life, unfinished, history)
            db.execute(SQL["close_draft"], structs.asdict(closing))


def read_decisions(db: Database, tokens: list[str]) -> dict[str, e.Decision | None]:
    return decisions_of(rows_of(db, "read_decisions", run_id=None, tokens=tokens))


def _history(db: Database, life: int) -> turns.History:
    return turns.decode_history(
        rows_of(db, "read_history", life=life, runs=ALL_RUNS, session_id=None)
    )


def _ended(db: Database, life: int) -> Iterator[Unfinished]:
    for (text,) in rows_of(db, "read_ended_drafts", life=life):
        run_id, rows = decode_draft(text).run_id, []
        with suppress(Conflict):
            rows = journal_rows(
                run_id, (it.body for it in rows_of(db, "read_journal", run_id=run_id))
            )
        yield Unfinished(text, rows)


def _closing(
    db: Database, artifacts: Artifacts, life: int, unfinished: Unfinished, history: turns.History
) -> Closing:
    def load(value: e.Stored) -> Any:
        try:
            return decode(artifacts.read_bytes(value.artifact)) if value.artifact else shown(value)
        except ArtifactError:
            raise LookupError from None

    return unfinished.closing(life, history, read_decisions(db, unfinished.doubts), load)
