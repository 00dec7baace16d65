"""Lanes and deployments."""

from fastapi import Request
from starlette.responses import Response

from keylane.operations import agents
from keylane.store.database import Database
from keylane.web.pages.shared import ROWS, Offset, operator_page, verdicts_of
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/lanes")
def lanes_page(
    request: Request, db: Database, agent: str | None = None, cursor: Offset = 0
) -> Response:
    agent = (agent or "").strip() or None
    found = agents.list_lanes(db, agent=agent, offset=cursor, limit=ROWS + 1)
    page = page_of(found, ROWS, lambda _: cursor + ROWS, agents.count_lanes(db, agent))
    return operator_page(
        request, db, "lanes", agent=agent, page=page, verdicts=verdicts_of(db, found)
    )


@router.get("/deployments")
def deployments_page(request: Request, db: Database, cursor: Offset = 0) -> Response:
    found = agents.list_deployments(db, offset=cursor, limit=ROWS + 1)
    page = page_of(found, ROWS, lambda _: cursor + ROWS, agents.count_deployments(db))
    return operator_page(request, db, "deployments", page=page, none_alive=agents.none_alive(db))
