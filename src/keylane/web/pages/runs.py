"""The list of runs, the preview of an action on it, and their costs."""

from typing import Any, Literal

from fastapi import Request
from starlette.responses import RedirectResponse, Response

from keylane.errors import Conflict, NotFound, UsageError
from keylane.messages.runs import ListedStatus
from keylane.operations import runs
from keylane.operations.bulk import previews
from keylane.operations.finding.counts import list_costs
from keylane.operations.finding.filters import RunFilter, typed_filter
from keylane.operations.finding.matching import Matching
from keylane.operations.search.by_name import Search
from keylane.operations.search.text import id_end
from keylane.store.database import Database
from keylane.web.api.bulk import refusals_page
from keylane.web.api.runs import Filters
from keylane.web.formats import link
from keylane.web.pages.shared import ROWS, Offset, operator_page, verdicts_of
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

_STATUS = {UsageError: 400, NotFound: 404, Conflict: 409}


def _filters(request: Request) -> dict[str, Any]:
    """Those in the address that are not blank."""
    given = request.query_params
    return {name: given[name] for name in Filters.model_fields if given.get(name, "").strip()}


def _address_of_id(db: Database, typed: str) -> str | None:
    """Where a run's id or its short form leads, unless it is also some run's key."""
    if not id_end(typed.strip()) or Matching(db, RunFilter(key=typed)).newest(1, None):
        return None
    found = Search(db, typed).runs(2)
    if len(found) > 1:
        return link("/search", text=typed)
    return link("/runs", found[0].run_id) if found else None


@router.get("/runs")
def runs_page(
    request: Request,
    db: Database,
    status: ListedStatus | Literal[""] = "",
    unresolved: bool = False,
    cursor: str | None = None,
) -> Response:
    given = _filters(request) | {"status": status, "unresolved": unresolved}
    filters: dict[str, Any] = {name: value for name, value in given.items() if value}
    if list(filters) == ["key"] and runs.resolve_ids(db, [filters["key"].strip()]):
        return RedirectResponse(link("/runs", filters["key"].strip()), 303)
    if address := _address_of_id(db, filters.get("key", "")):
        return RedirectResponse(address, 303)
    shown: dict[str, Any] = {"agents": runs.agent_names(db), "filters": filters}
    try:
        found, total = Matching(db, typed_filter(filters)).page(ROWS, cursor)
    except (UsageError, NotFound, Conflict) as error:
        response = operator_page(request, db, "runs/list", **shown, problem=str(error))
        response.status_code = _STATUS[type(error)]
        return response
    page, judged = page_of(found, ROWS, "run_id", total), verdicts_of(db, found)
    return operator_page(
        request, db, "runs/list", **shown, problem=None, page=page, verdicts=judged
    )


@router.get("/costs")
def costs_page(request: Request, db: Database, cursor: Offset = 0) -> Response:
    given = _filters(request)
    filters = {it: given[it] for it in given if it in ("agent", "tenant", "since", "until")}
    shown: dict[str, Any] = {"agents": runs.agent_names(db), "filters": filters}
    try:
        found, total = list_costs(db, typed_filter(filters), offset=cursor, limit=ROWS + 1)
    except (UsageError, NotFound) as error:
        response = operator_page(request, db, "runs/costs", **shown, problem=str(error))
        response.status_code = _STATUS[type(error)]
        return response
    page = page_of(found, ROWS, lambda _: cursor + ROWS, total)
    return operator_page(request, db, "runs/costs", **shown, problem=None, page=page)


@router.get("/bulk/{bulk_id}")
def bulk_page(request: Request, db: Database, bulk_id: str, cursor: Offset = 0) -> Response:
    action = previews.read(db, bulk_id)
    page = refusals_page(db, action, cursor, ROWS)
    return operator_page(
        request, db, "runs/bulk", action=action, filters=_filters(request), page=page
    )
