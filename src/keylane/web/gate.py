"""What every request passes first: who is calling, how much they may send, and browser rules."""

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keylane.errors import KeylaneError
from keylane.web.backend import Backend
from keylane.web.rendering import SIGN_IN_STYLE_HASH
from keylane.web.replies import error_reply
from keylane.web.senders import require_reach
from keylane.web.sign_outs import is_signed_out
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
    def __init__(self, app: ASGIApp, tokens: Tokens, backend: Backend) -> None:
        self._app = app
        self._tokens = tokens
        self._backend = backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request, app = Request(scope), self._app
        request.state.caller = None
        request.state.cookie = None  # set if that is how the caller came in
        request.state.environment = self._backend.settings.environment
        request.state.body_limit = MAX_BODY_BYTES
        try:
            if scope["path"] != "/login":
                caller = await self._identify(request)
                if caller.sender:
                    environment = request.state.environment
                    require_reach(request.method, scope["path"], environment, caller.sender)
                request.state.caller = caller
                if caller.owner and (request.method, scope["path"]) == ("GET", "/"):
                    app = RedirectResponse("/inbox", 303)
        except HTTPException as error:
            app = error_reply(request, error.status_code, error.detail)
        except KeylaneError as error:  # nobody can tell whether the sign-in still holds
            app = error_reply(request, 503, str(error))
        await app(scope, _limited(request, receive), send_with_headers)

    async def _identify(self, request: Request) -> Caller:
        if (header := request.headers.get("authorization")) is not None:
            scheme, _, token = header.partition(" ")
            # Any other scheme is meant for a proxy in front.
            if scheme.lower() == "bearer":
                if caller := self._tokens.by_token(token.encode("latin-1")):
                    return caller
                raise HTTPException(401, "The token is not valid.")
        cookie = request.cookies.get(cookie_name(request), "")
        caller = self._tokens.by_cookie(cookie)
        # The page that says that PostgreSQL is away needs its script and styles.
        if not caller or (
            not request.scope["path"].startswith("/static/")
            and await run_in_threadpool(is_signed_out, self._backend, cookie)
        ):
            raise HTTPException(401, "Sign in, or send a token as `Authorization: Bearer TOKEN`.")
        if request.method not in ("GET", "HEAD") and not _is_proven(request, caller.proof(cookie)):
            raise HTTPException(403, "This browser's sign-in can only read. Sign in again to act.")
        request.state.cookie = cookie
        return caller


def _is_proven(request: Request, proof: str) -> bool:
    """A browser that has lost its proof can still sign out. No other origin may set the header."""
    given = request.headers.get(PROOF_HEADER)
    return same(proof, given or "") or (request.scope["path"], given) == ("/logout", "")


def is_https(request: Request) -> bool:
    """Each proxy on the way may add its own protocol, and the browser's comes first."""
    forwarded = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower()
    return "https" in (request.scope["scheme"], forwarded)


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
