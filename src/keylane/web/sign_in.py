"""Trading a token for a browser's sign-in."""

import re
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from keylane.web import sign_outs
from keylane.web.gate import cookie_name, is_https
from keylane.web.rendering import render
from keylane.web.tokens import SIGN_IN_SECONDS

router = APIRouter(include_in_schema=False)

MAX_FORM_BYTES = 20_000
_OWN_PAGE = re.compile(r"/(\w[\w/.-]*)?(\?[\w%&=+.~-]*)?", re.ASCII)


@router.get("/login")
async def follow_link(request: Request, token: str | None = None) -> Response:
    if token is None:
        return render(request, "sign_in", target="/", refused=False)
    return _sign_in(request, token, "/") or RedirectResponse("/login#refused", 303)


@router.post("/login")
async def submit_form(request: Request) -> Response:
    request.state.body_limit = MAX_FORM_BYTES
    form = dict(parse_qsl((await request.body()).decode(errors="replace")))
    target = form.get("target", "/")
    return _sign_in(request, form.get("token", ""), target) or render(
        request, "sign_in", 401, target=target, refused=True
    )


@router.post("/logout")
def sign_out(request: Request) -> Response:
    if request.state.cookie:
        sign_outs.sign_out(request.app.state.backend, request.state.cookie)
    response = Response(status_code=204)
    response.delete_cookie(cookie_name(request))
    return response


def _sign_in(request: Request, token: str, target: str) -> Response | None:
    if not (caller := request.app.state.tokens.by_token(token.encode())) or caller.sender:
        return None
    if caller.owner or not _OWN_PAGE.fullmatch(target):
        target = "/inbox" if caller.owner else "/"
    cookie = caller.new_cookie()
    # A fragment reaches the page's script, and no server.
    response = RedirectResponse(f"{target}#proof={caller.proof(cookie)}", 303)
    response.set_cookie(
        cookie_name(request),
        cookie,
        max_age=SIGN_IN_SECONDS,
        httponly=True,
        samesite="lax",
        secure=is_https(request),
    )
    return response
