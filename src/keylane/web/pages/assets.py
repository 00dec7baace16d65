"""The pages' script, styles and icon."""

from starlette.responses import Response

from keylane.errors import NotFound
from keylane.web.rendering import ASSETS
from keylane.web.routing import Router

owners_router = Router(include_in_schema=False)  # a named token sees these too


@owners_router.get("/static/{name}")
async def asset(name: str) -> Response:
    if name not in ASSETS:
        raise NotFound("There is no such file.")
    text, media_type = ASSETS[name]
    return Response(text, media_type=media_type)
