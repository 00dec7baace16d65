"""The sessions of LLM agents."""

from typing import Annotated

from fastapi import Query

from keylane.messages.agents import DeletedSession, SessionDetail, SessionSummary
from keylane.messages.api import Page
from keylane.operations import sessions
from keylane.store.database import Database
from keylane.web.api.shapes import OfAgent
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(tags=["Sessions"], dependencies=OPERATOR_ONLY)


@router.get("/sessions")
def list_sessions(db: Database, asked: Annotated[OfAgent, Query()]) -> Page[SessionSummary]:
    """In the order of their ids."""
    found = sessions.list_sessions(db, asked.agent, asked.cursor, asked.limit + 1)
    return page_of(found, asked.limit, "session_id", sessions.count_sessions(db, asked.agent))


@router.get("/sessions/{session_id}")
def show_session(db: Database, stores: Stores, session_id: str) -> SessionDetail:
    """A session with its messages, oldest first."""
    return sessions.show_session(db, stores.artifacts, session_id)


@router.delete("/sessions/{session_id}")
def delete_session(db: Database, session_id: str) -> DeletedSession:
    """Delete a session, with its history and cookies. The next run starts a new one."""
    return sessions.delete_session(db, session_id)
