"""Connectors."""

import shlex

from fastapi import Request
from starlette.responses import Response

from keylane.operations.schedules.listing import list_schedules
from keylane.web.pages.shared import ROWS, Offset, operator_page
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/connectors")
def connectors_page(request: Request, stores: Stores, cursor: Offset = 0) -> Response:
    every = stores.connectors.connectors()
    page = page_of(every[cursor:], ROWS, lambda _: cursor + ROWS, len(every))
    with stores.database() as db:  # only now, since Kafka may be slow
        schedules = list_schedules(db)
        return operator_page(
            request, db, "connectors", page=page, schedules=schedules, quoted=shlex.quote
        )
