"""The list of runs."""

from typing import Any, Literal

from fastapi import Request
from starlette.responses import RedirectResponse, Response

from keylane.messages.runs import ListedStatus
from keylane.operations import runs
from keylane.store.database import Database
from keylane.web.formats import link
from keylane.web.pages.shared import ROWS, operator_page, verdicts_of
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/runs")
def runs_page(
    request: Request,
    db: Database,
    agent: str = "",
    status: ListedStatus | Literal[""] = "",
    key: str = "",
    cursor: str | None = None,
) -> Response:
    if runs.resolve_ids(db, [key.strip()]) and not (agent or status):
        return RedirectResponse(link("/runs", key.strip()), 303)
    filters: dict[str, Any] = {"agent": agent or None, "status": status or None, "key": key or None}
    found = runs.list_runs(db, **filters, before=cursor, limit=ROWS + 1)
    page, judged = page_of(found, ROWS, "run_id"), verdicts_of(db, found)
    names = runs.agent_names(db)
    return operator_page(
        request, db, "runs", agents=names, filters=filters, page=page, verdicts=judged
    )
