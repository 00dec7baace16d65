"""Sessions, as operators see them. Nothing here reads a session's cookies."""

from typing import Any

import msgspec

from keylane.errors import NotFound
from keylane.messages.conversations import Message, Turn
from keylane.operations.queries import Report, from_text, moment, now, rows_of
from keylane.store.database import Database


def list_sessions(
    db: Database, agent: str | None = None, after: str | None = None, limit: int | None = 100
) -> list[Report]:
    """In the order of their ids. `key` is None for an agent's shared session."""
    filters = {"agent": agent, "after": after, "session_id": None, "limit": limit}
    return [_summary(row) for row in rows_of(db, "list_sessions", now=now(db), **filters)]


def show_session(db: Database, session_id: str) -> Report:
    """A session with its `messages`, oldest first."""
    filters = {"agent": None, "after": None, "session_id": session_id, "limit": 1}
    if not (rows := rows_of(db, "list_sessions", now=now(db), **filters)):
        raise _missing(session_id)
    stored = rows_of(db, "read_history", life=rows[0].life, runs=rows[0].runs)
    turns = [msgspec.json.decode(body, type=Turn) for _, body in stored]
    messages = [_message(turn.run_id, message) for turn in turns for message in turn.messages]
    return _summary(rows[0]) | {"messages": messages}


def delete_session(db: Database, session_id: str) -> Report:
    """A run that has it open goes on, and saves nothing."""
    if not (rows := rows_of(db, "delete_session", session_id=session_id)):
        raise _missing(session_id)
    return {"session_id": session_id, "agent_name": rows[0].agent, "deleted": True}


def _missing(session_id: str) -> NotFound:
    return NotFound(f"No session has the id {session_id}. See `keylane sessions list`.")


def _summary(row: Any) -> Report:
    return {
        "session_id": row.session_id,
        "agent_name": row.agent,
        "key": from_text(row.key),
        "runs": row.runs,
        "summarised_runs": row.summarised,
        "has_browser_state": row.has_browser_state,
        "created_at": moment(row.created_at),
        "active_at": moment(row.active_at),
        "expires_at": moment(row.expires_at),
    }


def _message(run_id: str, message: Message) -> Report:
    report: Report = {"run_id": run_id, "role": message.role, "text": message.text}
    if message.calls:
        report["calls"] = msgspec.to_builtins(list(message.calls))
    if message.role == "tool":
        report |= {"tool": message.tool, "call_id": message.call_id}
    return report
