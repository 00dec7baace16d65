"""Who is calling: the API's tokens, and the browser sign-ins that are made from them.

A browser sends a cookie to every port of a host, so the cookie is not the token and only reads.
To act it takes a proof as well, which the sign-in hands to the dashboard's own origin, once.
"""

import hashlib
import hmac
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from keylane import clock
from keylane.errors import UsageError
from keylane.settings import Settings

OPERATOR = "operator"
SIGN_IN_SECONDS = 7 * 86400


class Caller(NamedTuple):
    owner: str | None  # none for the operator, who may do anything, and for a sender
    secret: bytes  # the token's digest
    sender: str | None = None  # the gate keeps one to what `senders.py` lists

    @property
    def name(self) -> str:
        return self.owner or self.sender or OPERATOR

    def __repr__(self) -> str:
        return f"Caller({self.name})"

    def new_cookie(self) -> str:
        payload = f"{clock.now() // clock.SECOND + SIGN_IN_SECONDS}.{secrets.token_hex(8)}"
        return f"{payload}.{self.sign('cookie', payload)}"

    def proof(self, cookie: str) -> str:
        return self.sign("proof", cookie)

    def sign(self, purpose: str, text: str) -> str:
        return hmac.new(self.secret, f"{purpose} {text}".encode(), "sha256").hexdigest()


class Tokens:
    def __init__(self, settings: Settings) -> None:
        token = settings.api_token.get_secret_value() if settings.api_token else ""
        if not token.strip():
            raise UsageError(
                "KEYLANE_API_TOKEN is not set, and the api role does not start without it. Set it "
                "to a long random secret, such as `openssl rand -hex 32` prints."
            )
        if "KEYLANE_SEND_TOKEN" in settings.variables:
            raise UsageError("KEYLANE_SEND_TOKEN needs a name, as in KEYLANE_SEND_TOKEN_SHOP.")
        self._callers = [Caller(None, _digest(token.encode(errors="surrogateescape")))]
        for owner, secret in self._named(settings, "API_TOKEN_", "owner"):
            self._callers.append(Caller(owner, secret))
        for sender, secret in self._named(settings, "SEND_TOKEN_", "sender"):
            self._callers.append(Caller(None, secret, sender))

    def _named(self, settings: Settings, prefix: str, what: str) -> Iterator[tuple[str, bytes]]:
        for name, token in settings.family(prefix).items():
            variable = f"KEYLANE_{prefix}{name.upper()}"
            if name in ("", OPERATOR):
                raise UsageError(f"{variable} names no {what}. The operator has KEYLANE_API_TOKEN.")
            secret = token.encode(errors="surrogateescape")
            if not secret.strip() or self.by_token(secret):
                raise UsageError(f"{variable} is blank or repeats another token. Give it its own.")
            yield name, _digest(secret)

    def by_token(self, token: bytes) -> Caller | None:
        given = _digest(token)
        found = [each for each in self._callers if hmac.compare_digest(each.secret, given)]
        return found[0] if found else None

    def by_cookie(self, cookie: str) -> Caller | None:
        payload, _, signature = cookie.rpartition(".")
        found = [each for each in self._callers if same(each.sign("cookie", payload), signature)]
        return found[0] if found and expiry_of(cookie) > clock.now() else None


def unsigned(cookie: str) -> str:
    """It names the sign-in, and cannot be used as one."""
    return cookie.rpartition(".")[0]


def expiry_of(cookie: str) -> int:
    return int(cookie.partition(".")[0]) * clock.SECOND


def same(expected: str, given: str) -> bool:
    return hmac.compare_digest(expected.encode(), given.encode())


def _digest(token: bytes) -> bytes:
    """Of one length whatever the token's. A secret from a file often ends in a newline."""
    return hashlib.sha256(token.strip()).digest()
