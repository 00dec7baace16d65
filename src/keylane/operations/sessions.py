"""Sessions, as operators see them. Nothing here reads a session's cookies."""

from msgspec import UNSET

from keylane.artifacts.store import Artifacts
from keylane.errors import NotFound
from keylane.journal.conversation.doubts import doubts_in, up_to_date
from keylane.messages.agents import DeletedSession, SessionDetail, SessionMessage, SessionSummary
from keylane.messages.conversations import Message, Turn
from keylane.operations.drafts import read_decisions, with_ended_drafts
from keylane.operations.queries import as_struct, now, rows_of, structs_of
from keylane.store.database import Database


def list_sessions(
    db: Database, agent: str | None = None, after: str | None = None, limit: int | None = 100
) -> list[SessionSummary]:
    """In the order of their ids."""
    filters = {"agent": agent, "after": after, "session_id": None, "limit": limit}
    return structs_of(db, SessionSummary, "list_sessions", now=now(db), **filters)


def show_session(db: Database, artifacts: Artifacts, session_id: str) -> SessionDetail:
    """A session with its `messages`, oldest first."""
    filters = {"agent": None, "after": None, "session_id": session_id, "limit": 1}
    if not (rows := rows_of(db, "list_sessions", now=now(db), **filters)):
        raise _missing(session_id)
    history = with_ended_drafts(db, artifacts, rows[0].life)
    decisions = read_decisions(db, [doubt.token for doubt in doubts_in(history)])
    messages = [
        _message(turn, up_to_date(each, decisions)) for _, turn in history for each in turn.messages
    ]
    return as_struct(SessionDetail, rows[0], messages=messages)


def delete_session(db: Database, session_id: str) -> DeletedSession:
    """A run that has it open goes on, and saves nothing."""
    if not (rows := rows_of(db, "delete_session", session_id=session_id)):
        raise _missing(session_id)
    return DeletedSession(session_id, rows[0].agent, deleted=True)


def _missing(session_id: str) -> NotFound:
    return NotFound(f"No session has the id {session_id}. See `keylane sessions list`.")


def _message(turn: Turn, message: Message) -> SessionMessage:
    tool, call_id = (message.tool, message.call_id) if message.role == "tool" else (UNSET, UNSET)
    files = [file.name or file.mime_type for file in message.files]
    calls, agent = message.calls or UNSET, turn.agent or UNSET
    return SessionMessage(
        turn.run_id, message.role, message.text, calls, tool, call_id, agent, files or UNSET
    )
