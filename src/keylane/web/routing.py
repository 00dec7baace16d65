"""What a route may ask for, and how its answer becomes JSON that OpenAPI describes."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request
from starlette.responses import Response

from keylane.web.backend import Backend
from keylane.web.replies import reply
from keylane.web.tokens import Caller

_REFERENCE = "#/components/schemas/{name}"
SCHEMAS: dict[str, Any] = {}  # of the structs that `json_response` has met, by name


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _body(request: Request) -> bytes | None:
    return await request.body() or None


Stores = Annotated[Backend, Depends(_backend)]
Who = Annotated[Caller, Depends(_caller)]
RawBody = Annotated[bytes | None, Depends(_body)]


async def _require_operator(caller: Who) -> None:
    if caller.owner is not None:
        raise HTTPException(403, f"This token sees and decides only the waits of {caller.owner}.")


OPERATOR_ONLY = [Depends(_require_operator)]


def json_response(kind: Any, description: str = "") -> dict[str, Any]:
    """An entry for a route's `responses`."""
    [schema], components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    SCHEMAS.update(components)
    return {"description": description, "content": {"application/json": {"schema": schema}}}


class Router(APIRouter):
    """A blocking route may take a `db`, and may return its annotated type instead of a response."""

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        signature = inspect.signature(endpoint)
        if signature.return_annotation is not Response:
            options["responses"] = {200: json_response(signature.return_annotation)}
        if not inspect.iscoroutinefunction(endpoint):
            endpoint = _adapted(endpoint, signature)
        super().add_api_route(path, endpoint, **options)


def _adapted(endpoint: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Response]:
    """A dependency would take the connection before the request is validated, on another thread."""

    @wraps(endpoint)
    def route(**arguments: Any) -> Response:
        if backend := arguments.pop("db", None):
            with backend.database() as db:
                answer = endpoint(db=db, **arguments)
        else:
            answer = endpoint(**arguments)
        return answer if isinstance(answer, Response) else reply(answer)

    parameters = [
        each.replace(annotation=Stores) if name == "db" else each
        for name, each in signature.parameters.items()
    ]
    vars(route)["__signature__"] = inspect.Signature(parameters, return_annotation=Response)
    return route
