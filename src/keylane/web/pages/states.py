"""The state of keys, as a list and singly."""

from fastapi import Request
from starlette.responses import Response

from keylane.operations.state import states
from keylane.store.database import Database
from keylane.web.api.states import StateFilter, page_for
from keylane.web.pages.shared import ROWS, operator_page
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/states")
def states_page(
    request: Request, db: Database, agent: str = "", key: str = "", cursor: str | None = None
) -> Response:
    asked = StateFilter(agent=agent.strip() or None, key=key or None, cursor=cursor, limit=ROWS)
    return operator_page(request, db, "state/list", asked=asked, page=page_for(db, asked))


@router.get("/states/{state_id}")
def state_page(request: Request, db: Database, state_id: str) -> Response:
    return operator_page(request, db, "state/one", state=states.show_state(db, state_id))
