"""The API's own page."""

import re
from contextlib import suppress

from fastapi import Request
from starlette.responses import Response

from keylane.errors import Unreachable
from keylane.operations.waits import count_inbox
from keylane.web.examples import example_of
from keylane.web.gate import is_https
from keylane.web.reference import routes_of
from keylane.web.rendering import render
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)

_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", re.ASCII)  # it goes into a command


@router.get("/api/docs")
def api_page(request: Request, stores: Stores) -> Response:
    host = request.headers.get("x-forwarded-host") or request.headers.get("host", "")
    host = host.partition(",")[0].strip()
    scheme = "https" if is_https(request) else "http"
    origin = f"{scheme}://{host if _HOST.fullmatch(host) else '127.0.0.1:8470'}"
    routes = [(route, example_of(route, origin)) for route in routes_of(request.app.openapi())]
    inbox = {}
    with suppress(Unreachable), stores.database() as db:  # the page itself needs no database
        inbox = count_inbox(db)
    return render(request, "api", routes=routes, inbox=inbox)
