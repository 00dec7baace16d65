"""Answers: JSON, pages of a list, and refusals."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from keylane.printable import printable
from keylane.web.rendering import render

Item = TypeVar("Item")

MAX_MESSAGE_LENGTH = 1000  # it may quote the request


class Page(msgspec.Struct, Generic[Item]):
    items: Sequence[Item]
    next: str | None  # the cursor of the following page


def page_of(found: Sequence[Item], limit: int, cursor: Callable[[Item], object]) -> Page[Item]:
    """`found` was fetched with `limit + 1`, which tells whether another page follows."""
    return Page(found[:limit], str(cursor(found[limit - 1])) if len(found) > limit else None)


def reply(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def refusal(request: Request, status: int, message: str, field: str | None = None) -> Response:
    message = printable(message[:MAX_MESSAGE_LENGTH])
    path = request.scope["path"]
    if path.startswith("/api/") and path != "/api/docs":
        named = {"field": printable(field[:MAX_MESSAGE_LENGTH])} if field else {}
        response = reply({"error": message} | named, status)
    elif status == 401:
        target = f"{path}?{request.scope['query_string'].decode('latin-1')}".rstrip("?")
        response = render(request, "sign_in", status, target=target, refused=False)
    else:
        response = render(request, "refusal", status, message=message, status_code=status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if status == 503:
        response.headers["retry-after"] = "1"
    return response
