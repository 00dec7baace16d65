"""Keeps a session from repeating a call of unknown effect, once its text is erased."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound
from keylane.journal.changes import as_text
from keylane.journal.conversation.doubts import doubts_in, without_content
from keylane.journal.conversation.drafts import is_opening
from keylane.journal.conversation.replies import ModelAnswer
from keylane.journal.conversation.turns import decode_history
from keylane.journal.entries import StepState
from keylane.journal.sessions import ALL_RUNS, Head
from keylane.journal.values import decode, shown
from keylane.messages.conversations import Doubt, ToolUse, Turn
from keylane.operations.queries import rows_of
from keylane.operations.runs import find
from keylane.store.database import Database


def keep_doubts_of_session(db: Database, life: int, session_id: str) -> None:
    rows = rows_of(db, "read_history", life=life, runs=ALL_RUNS, session_id=None)
    _keep(db, ((session_id, each) for each in doubts_in(decode_history(rows))))


def keep_doubts_of_runs(db: Database, artifacts: Artifacts, run_ids: list[str]) -> None:
    """A run that has saved no turn has them only in its journal."""
    for (run_id,) in rows_of(db, "runs_in_doubt", ids=run_ids):
        with suppress(Conflict, NotFound):  # this version cannot read its record, or it is gone
            _keep(db, _doubts(artifacts, find(db, run_id).record.steps))


def _doubts(artifacts: Artifacts, steps: list[StepState]) -> Iterator[tuple[str, Doubt]]:
    head, calls = None, dict[str | None, ToolUse]()
    for step in steps:
        result = step.finished.result if step.finished else None
        with suppress(msgspec.ValidationError, ArtifactError):
            if result and is_opening(step):
                head = msgspec.convert(shown(result), Head | None)
            elif result and step.asked.kind == "model":
                large = result.artifact
                answer = decode(artifacts.read_bytes(large)) if large else shown(result)
                calls |= {it.id: it for it in msgspec.convert(answer, ModelAnswer).message.calls}
        if head and step.effect == "unknown" and step.asked.call in calls:
            yield head.session_id, Doubt(step.effect_token, calls[step.asked.call])


def _keep(db: Database, doubts: Iterable[tuple[str, Doubt]]) -> None:
    for session_id, doubt in doubts:
        body = as_text(Turn(1, "", [], doubts=(without_content(doubt),)))
        rows_of(db, "keep_doubt", session_id=session_id, token=doubt.token, body=body)
