"""Sessions, as operators see them. Nothing here reads a session's cookies."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import UNSET

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound
from keylane.ids import time_of
from keylane.journal.conversation.doubts import doubts_in, up_to_date
from keylane.journal.conversation.drafts import is_opening
from keylane.journal.conversation.turns import in_order
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.values import shown
from keylane.messages.agents import DeletedSession, SessionDetail, SessionMessage, SessionSummary
from keylane.messages.api import MAX_TOTAL
from keylane.messages.conversations import Message, Turn
from keylane.messages.dispatch import Admit
from keylane.operations.drafts import read_decisions, with_ended_drafts
from keylane.operations.queries import as_struct, moment, now, rows_of, structs_of
from keylane.operations.runs import journal_rows
from keylane.store.database import Database

MAX_DETAILED_TURNS = 50  # in older turns, a call has the time of its run's end


def list_sessions(
    db: Database, agent: str | None = None, after: str | None = None, limit: int | None = 100
) -> list[SessionSummary]:
    """In the order of their ids."""
    filters = {"agent": agent, "after": after, "session_id": None, "limit": limit}
    return structs_of(db, SessionSummary, "list_sessions", now=now(db), **filters)


def count_sessions(db: Database, agent: str | None = None) -> int:
    return int(rows_of(db, "count_sessions", now=now(db), agent=agent, limit=MAX_TOTAL + 1)[0][0])


def sessions_of(db: Database, record: Record) -> list[str]:
    """Those that the run has opened, and that can still be read."""
    heads = (
        shown(step.finished.result) for step in record.steps if is_opening(step) and step.finished
    )
    lives = {head.get("session_id"): head.get("life") for head in heads if isinstance(head, dict)}
    found = (row for session_id in lives if session_id for row in find_session(db, session_id))
    return [row.session_id for row in found if row.life == lives[row.session_id]]


def find_session(db: Database, session_id: str) -> list[Any]:
    filters = {"agent": None, "after": None, "session_id": session_id, "limit": 1}
    return rows_of(db, "list_sessions", now=now(db), **filters)


def show_session(db: Database, artifacts: Artifacts, session_id: str) -> SessionDetail:
    """A session with its `messages`, oldest first."""
    if not (rows := find_session(db, session_id)):
        raise _missing(session_id)
    history = with_ended_drafts(db, artifacts, rows[0].life)
    decisions = read_decisions(db, [doubt.token for doubt in doubts_in(history)])
    turns = in_order(turn for _, turn in history)
    detailed = [turn.run_id for turn in turns if any(each.calls for each in turn.messages)]
    ids = {"ids": [turn.run_id for turn in turns], "detailed": detailed[-MAX_DETAILED_TURNS:]}
    runs = {row.run_id: row for row in rows_of(db, "read_turn_times", **ids)}
    messages = [
        _message(turn, up_to_date(each, decisions), at)
        for turn in turns
        for each, at in zip(turn.messages, _times(turn, runs.get(turn.run_id)), strict=True)
    ]
    return as_struct(SessionDetail, rows[0], messages=messages)


def delete_session(db: Database, session_id: str) -> DeletedSession:
    """A run that has it open goes on, and saves nothing."""
    if not (rows := rows_of(db, "delete_session", session_id=session_id)):
        raise _missing(session_id)
    return DeletedSession(session_id, rows[0].agent, deleted=True)


def _missing(session_id: str) -> NotFound:
    return NotFound(f"No session has the id {session_id}. See `keylane sessions list`.")


def _times(turn: Turn, run: Any) -> Iterator[int | None]:
    """A turn stores none, so they are its run's: of the event, of each call, and of the end."""
    steps = []
    with suppress(Conflict):
        if run and run.bodies and isinstance((rows := journal_rows("", run.bodies))[0], Admit):
            steps = SalvagedRecord(rows).steps
    calls = {step.asked.call: step for step in steps if step.asked.call}
    for message in turn.messages:
        if not run:
            yield time_of(turn.run_id) if message.role == "user" else None
        elif message.role == "user":
            yield run.created_at
        elif message.calls and (step := calls.get(message.calls[0].id)):
            yield step.asked.at
        elif message.call_id and (step := calls.get(message.call_id)) and step.finished:
            yield step.finished.at
        else:
            yield run.ended_at


def _message(turn: Turn, message: Message, at: int | None) -> SessionMessage:
    tool, call_id = (message.tool, message.call_id) if message.role == "tool" else (UNSET, UNSET)
    files = [file.name or file.mime_type for file in message.files]
    calls, agent = message.calls or UNSET, turn.agent or UNSET
    return SessionMessage(
        turn.run_id,
        message.role,
        message.text,
        calls,
        tool,
        call_id,
        agent,
        files or UNSET,
        moment(at),
    )
