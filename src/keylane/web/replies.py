"""Answers: JSON, pages of a list, and errors."""

from collections.abc import Callable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from keylane.messages.api import MAX_TOTAL, ApiError, Item, Page
from keylane.printable import printable
from keylane.web.rendering import render

MAX_MESSAGE_LENGTH = 1000  # it may quote the request


def page_of(
    found: list[Item], limit: int, cursor: str | Callable[[Item], object], total: int
) -> Page[Item]:
    """`found` was fetched with `limit + 1`, which tells whether another page follows.

    `cursor` is a field of the page's last item, or a function of it. `total` was counted as far as
    `MAX_TOTAL + 1`.
    """
    following = None
    if len(found) > limit:
        last = found[limit - 1]
        following = str(cursor(last) if callable(cursor) else getattr(last, cursor))
    return Page(found[:limit], following, min(total, MAX_TOTAL), total <= MAX_TOTAL)


def reply(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def error_reply(request: Request, status: int, message: str, field: str = "") -> Response:
    message = printable(message[:MAX_MESSAGE_LENGTH])
    path = request.scope["path"]
    if path.startswith("/api/") and path != "/api/docs":
        response = reply(ApiError(message, printable(field[:MAX_MESSAGE_LENGTH]) or None), status)
    elif status == 401:
        target = f"{path}?{request.scope['query_string'].decode('latin-1')}".rstrip("?")
        response = render(request, "sign_in", status, target=target, refused=False)
    else:
        response = render(request, "error", status, message=message, status_code=status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if status == 503:
        response.headers["retry-after"] = "1"
    return response
