"""Routes that are lent a connection, and that answer with a struct which OpenAPI describes."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import msgspec
from fastapi import APIRouter
from starlette.responses import Response

from keylane.web.context import Stores
from keylane.web.replies import reply

_REFERENCE = "#/components/schemas/{name}"
SCHEMAS: dict[str, Any] = {}  # of the structs that `json_response` has met, by name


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
