"""What the search box leads to."""

from fastapi import Request
from starlette.responses import Response

from keylane.errors import UsageError
from keylane.messages.api import Page
from keylane.store.database import Database
from keylane.web.api.search import Name, Value, search, search_payloads
from keylane.web.pages.shared import ROWS, operator_page, verdicts_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/search")
def search_page(
    request: Request,
    db: Database,
    text: str = "",
    cursor: str | None = None,
    letters: str | None = None,
) -> Response:
    asked = Name(text=text, cursor=cursor, letters=letters, limit=ROWS)
    found = search(db, asked) if text.strip() else None
    judged = verdicts_of(db, found.runs.items if found else [])
    return operator_page(
        request, db, "search/by_name", text=text.strip(), found=found, verdicts=judged
    )


@router.get("/search/payloads")
def payload_search_page(
    request: Request,
    stores: Stores,
    text: str = "",
    since: str = "",
    until: str = "",
    cursor: str | None = None,
) -> Response:
    asked = Value(text=text, since=since, until=until, cursor=cursor, limit=ROWS)
    try:
        found, refusal = search_payloads(stores, asked), None
    except UsageError as error:  # shown beside the form, which keeps what was typed
        found, refusal = None, str(error)
    page = Page(found.runs, found.next, 0) if found else Page([], None, 0)
    with stores.database() as db:
        values = {"found": found, "page": page, "verdicts": verdicts_of(db, page.items)}
        return operator_page(
            request, db, "search/in_payloads", asked=asked, refusal=refusal, **values
        )
