"""The verdicts, as a list and singly."""

from typing import Literal

from fastapi import Request
from starlette.responses import RedirectResponse, Response

from keylane.errors import NotFound
from keylane.messages.verdicts import NEEDS_PERSON, VerdictName
from keylane.operations import verdicts
from keylane.store.database import Database
from keylane.web.formats import link
from keylane.web.pages.shared import CARDS, ROWS, operator_page
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/verdicts")
def verdicts_page(
    request: Request,
    db: Database,
    verdict: VerdictName | Literal["acknowledged"] | None = None,
    cursor: str | None = None,
) -> Response:
    limit = CARDS if verdict in NEEDS_PERSON else ROWS
    found = verdicts.list_verdicts(
        db,
        verdicts=None if verdict is None or verdict == "acknowledged" else [verdict],
        acknowledged=None if verdict is None else verdict == "acknowledged",
        before=cursor,
        limit=limit + 1,
    )
    page = page_of(found, limit, verdicts.cursor_of)
    counts, states = verdicts.count_verdicts(db), verdicts.run_states(db, found)
    return operator_page(
        request, db, "verdicts", chosen=verdict, page=page, counts=counts, states=states
    )


@router.get("/verdict")
def verdict_page(request: Request, db: Database, workflow_id: str, run_id: str) -> Response:
    """A run that is known only by its receipts, such as one of Temporal's."""
    if not (found := verdicts.read_verdicts(db, [(workflow_id, run_id)])):
        raise NotFound("There is no verdict for that workflow id and run id.")
    if (workflow_id, run_id) in verdicts.run_states(db, found):
        return RedirectResponse(link("/runs", run_id), 303)
    return operator_page(request, db, "verdict", verdict=found[0])
