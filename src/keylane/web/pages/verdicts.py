"""The verdicts, as a list and singly."""

from fastapi import Request
from pydantic import AwareDatetime
from starlette.responses import RedirectResponse, Response

from keylane.errors import NotFound
from keylane.messages.receipts import SCHEDULES
from keylane.messages.verdicts import ACKNOWLEDGEABLE, NEEDS_PERSON, Counted, VerdictName
from keylane.operations import verdicts
from keylane.operations.clearing import acknowledging
from keylane.store.database import Database
from keylane.web.formats import link
from keylane.web.pages.shared import CARDS, ROWS, operator_page
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/verdicts")
def verdicts_page(
    request: Request, db: Database, verdict: Counted | None = None, cursor: str | None = None
) -> Response:
    limit = CARDS if verdict in NEEDS_PERSON else ROWS
    listed = verdicts.Filter(
        verdicts=None if verdict is None or verdict == "acknowledged" else [verdict],
        acknowledged=None if verdict is None else verdict == "acknowledged",
    )
    found = verdicts.listed_verdicts(db, listed, cursor, limit + 1)
    return operator_page(
        request,
        db,
        "verdicts",
        chosen=verdict,
        page=page_of(found, limit, verdicts.cursor_of, verdicts.total_of(db, listed)),
        counts=verdicts.count_verdicts(db),
        states=verdicts.run_states(db, found),
        acknowledgeable=ACKNOWLEDGEABLE,
    )


@router.get("/verdicts/acknowledge")
def acknowledge_page(
    request: Request, db: Database, verdict: VerdictName, until: AwareDatetime | None = None
) -> Response:
    """The preview. Its address holds its time, so that a refresh adds no verdict to it."""
    preview = acknowledging.acknowledge_listed(db, verdict, "", until=until, dry_run=True)
    if until is None:
        address = link("/verdicts/acknowledge", verdict=verdict, until=preview.until.isoformat())
        return RedirectResponse(address, 303)
    return operator_page(request, db, "acknowledge", preview=preview)


@router.get("/verdict")
def verdict_page(request: Request, db: Database, workflow_id: str, run_id: str) -> Response:
    """A run that is known only by its receipts, such as one of Temporal's."""
    if not (found := verdicts.read_verdicts(db, [(workflow_id, run_id)])):
        raise NotFound("There is no verdict for that workflow id and run id.")
    if (workflow_id, run_id) in verdicts.run_states(db, found):
        return RedirectResponse(link("/runs", run_id), 303)
    return operator_page(
        request, db, "verdict", verdict=found[0], of_schedule=workflow_id == SCHEDULES
    )
