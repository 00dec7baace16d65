"""What every request passes first: who is calling, how much they may send, and browser rules."""

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keylane.web.rendering import SIGN_IN_STYLE_HASH
from keylane.web.replies import error_reply
from keylane.web.tokens import Caller, Tokens, same

MAX_BODY_BYTES = 1_000_000
PROOF_HEADER = "keylane-proof"

_HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' '{SIGN_IN_STYLE_HASH}'; "
        "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class Gate:
    def __init__(self, app: ASGIApp, tokens: Tokens, environment: str) -> None:
        self._app = app
        self._tokens = tokens
        self._environment = environment

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request, app = Request(scope), self._app
        request.state.caller = None
        request.state.environment = self._environment
        request.state.body_limit = MAX_BODY_BYTES
        try:
            if scope["path"] != "/login":
                request.state.caller = self._identify(request)
        except HTTPException as error:
            app = error_reply(request, error.status_code, error.detail)
        await app(scope, _limited(request, receive), send_with_headers)

    def _identify(self, request: Request) -> Caller:
        if (header := request.headers.get("authorization")) is not None:
            scheme, _, token = header.partition(" ")
            # Any other scheme is meant for a proxy in front.
            if scheme.lower() == "bearer":
                if caller := self._tokens.by_token(token.encode("latin-1")):
                    return caller
                raise HTTPException(401, "The token is not valid.")
        cookie = request.cookies.get(cookie_name(request), "")
        if not (caller := self._tokens.by_cookie(cookie)):
            raise HTTPException(401, "Sign in, or send a token as `Authorization: Bearer TOKEN`.")
        proven = same(caller.proof(cookie), request.headers.get(PROOF_HEADER, ""))
        if request.method not in ("GET", "HEAD") and not proven:
            raise HTTPException(403, "This browser's sign-in can only read. Sign in again to act.")
        return caller


def cookie_name(request: Request) -> str:
    """With the port, so that two dashboards on one host do not sign each other out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"keylane_{port}" if port.isascii() and port.isdigit() else "keylane"


def _limited(request: Request, receive: Receive) -> Receive:
    """A route may set `request.state.body_limit` before it reads the body."""
    announced, size = int(request.headers.get("content-length", 0)), 0

    def check() -> None:
        if max(announced, size) > (limit := request.state.body_limit):
            raise HTTPException(413, f"The request's body is larger than {limit:,} bytes.")

    async def limited() -> Message:
        nonlocal size
        check()
        message = await receive()
        size += len(message.get("body", b""))
        check()
        return message

    return limited
