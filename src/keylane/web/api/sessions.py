"""The sessions of LLM agents."""

from operator import itemgetter
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from keylane.operations import sessions
from keylane.web.api.shapes import Listing, OfAgent
from keylane.web.context import OPERATOR_ONLY, Stores
from keylane.web.replies import page_of, reply

router = APIRouter(tags=["Sessions"], dependencies=OPERATOR_ONLY)


@router.get("/sessions", response_model=Listing)
def list_sessions(stores: Stores, asked: Annotated[OfAgent, Query()]) -> Response:
    """In the order of their ids."""
    with stores.database() as db:
        found = sessions.list_sessions(db, asked.agent, asked.cursor, asked.limit + 1)
    return reply(page_of(found, asked.limit, itemgetter("session_id")))


@router.get("/sessions/{session_id}")
def show_session(stores: Stores, session_id: str) -> Response:
    """A session with its messages, oldest first."""
    with stores.database() as db:
        return reply(sessions.show_session(db, session_id))


@router.delete("/sessions/{session_id}")
def delete_session(stores: Stores, session_id: str) -> Response:
    """Delete a session, with its history and cookies. The next run starts a new one."""
    with stores.database() as db:
        return reply(sessions.delete_session(db, session_id))
