"""The API's own page."""

from fastapi import Request
from starlette.responses import Response

from keylane.web.rendering import render
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(include_in_schema=False, dependencies=OPERATOR_ONLY)


@router.get("/api/docs")
def api_page(request: Request) -> Response:
    return render(request, "api", specification=request.app.openapi())
