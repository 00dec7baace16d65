"""Sessions, as a list and singly."""

from fastapi import Request
from starlette.responses import Response

from keylane.operations import sessions
from keylane.store.database import Database
from keylane.web.formats import parsed
from keylane.web.pages.shared import ROWS, operator_page
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/sessions")
def sessions_page(
    request: Request, db: Database, agent: str | None = None, cursor: str | None = None
) -> Response:
    agent = (agent or "").strip() or None
    found = sessions.list_sessions(db, agent, cursor, ROWS + 1)
    page = page_of(found, ROWS, "session_id", sessions.count_sessions(db, agent))
    return operator_page(request, db, "sessions", agent=agent, page=page)


@router.get("/sessions/{session_id}")
def session_page(request: Request, db: Database, stores: Stores, session_id: str) -> Response:
    session = sessions.show_session(db, stores.artifacts, session_id)
    return operator_page(request, db, "session", session=session, parsed=parsed)
