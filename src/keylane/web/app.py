"""The API and the dashboard, as one application."""

import threading
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp

from keylane.errors import Conflict, KeylaneError, NotFound, Unreachable, UsageError
from keylane.messages.api import ApiError
from keylane.settings import Settings
from keylane.store.database import DatabaseRefused
from keylane.web.backend import Backend
from keylane.web.gate import Gate
from keylane.web.parameters import refuse_unknown_parameters
from keylane.web.replies import error_reply
from keylane.web.routes import API_ROUTERS, PAGE_ROUTERS
from keylane.web.routing import SCHEMAS, json_response
from keylane.web.tokens import Tokens

API_PREFIX = "/api/v1"

_STATUS = {UsageError: 400, NotFound: 404, Conflict: 409, Unreachable: 503, DatabaseRefused: 503}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"] |= SCHEMAS
        return document


def build_app(settings: Settings, stopping: threading.Event) -> ASGIApp:
    app = _App(
        title="Keylane",
        version=version("keylane"),
        openapi_url="/api/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = Backend(settings)
    app.state.stopping = stopping
    app.state.tokens = Tokens(settings)
    common = [
        Depends(HTTPBearer(auto_error=False)),  # for the document: the gate has already checked it
        Depends(refuse_unknown_parameters),
    ]
    refused: dict[int | str, Any] = {
        "4XX": json_response(ApiError, "Refused, with the cause."),
        503: json_response(ApiError, "PostgreSQL or Kafka is away."),
    }
    for router in API_ROUTERS:
        app.include_router(router, prefix=API_PREFIX, dependencies=common, responses=refused)
    for router in PAGE_ROUTERS:
        app.include_router(router)
    app.exception_handler(KeylaneError)(_known_failure)
    app.exception_handler(HTTPException)(_refused)
    app.exception_handler(RequestValidationError)(_malformed)
    app.exception_handler(ClientDisconnect)(_abandoned)
    return Gate(app, app.state.tokens, app.state.backend)


async def _known_failure(request: Request, error: KeylaneError) -> Response:
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    return error_reply(request, status, str(error))


async def _refused(request: Request, error: HTTPException) -> Response:
    response = error_reply(request, error.status_code, error.detail)
    response.headers.update(error.headers or {})
    return response


async def _malformed(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    place, *path = first["loc"]
    field = ".".join(part for part in path if isinstance(part, str)) or place
    cause = first["msg"]
    if isinstance(first.get("input"), bytes):
        cause = "send it with `Content-Type: application/json`"
    return error_reply(request, 422, f"{field}: {cause}.", field)


async def _abandoned(request: Request, _: ClientDisconnect) -> Response:
    return error_reply(request, 400, "The request was cut short.")
