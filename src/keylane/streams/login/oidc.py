"""Tokens from an OAuth 2.0 or OpenID Connect issuer, by the client credentials grant."""

import base64
import json
import math
import os
import re
import ssl
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote_plus

import httpx2

from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.printable import printable
from keylane.scrubbing import HIDDEN
from keylane.settings import kafka_variable
from keylane.streams.login.tokens import Token

URL = "sasl.oauthbearer.token.endpoint.url"
CLIENT = "sasl.oauthbearer.client.id"
SECRET = "sasl.oauthbearer.client.secret"
SCOPE = "sasl.oauthbearer.scope"
AUDIENCE = "sasl.oauthbearer.audience"

TIMEOUT = 5.0
_ASSUMED_LIFE = 300.0  # seconds, for a token of which the issuer does not say
_MAX_QUOTED = 200
_BEARER = re.compile(r"[\x21-\x7e]+")


class OidcIssuer:
    def __init__(self, properties: Mapping[str, str]) -> None:
        # A value from a file or a Kubernetes Secret often ends with a line break.
        given = {name: value.strip() for name, value in properties.items()}
        for name in (CLIENT, SECRET):
            alias = name.replace("client.", "client.credentials.client.")
            given.setdefault(name, given.get(alias, ""))
        if missing := [kafka_variable(n) for n in (URL, CLIENT, SECRET) if not given.get(n)]:
            raise UsageError(f"OAUTHBEARER with OIDC needs {' and '.join(missing)}.")
        self._url, login = given[URL], (given[CLIENT], given[SECRET])
        # RFC 6749 has both form-encoded. Some issuers decode them, and others compare them as sent.
        self._logins = [*dict.fromkeys([login, (quote_plus(login[0]), quote_plus(login[1]))])]
        if not re.match(r"https?://[^/\s]", self._url, re.IGNORECASE):
            raise UsageError(f"{kafka_variable(URL)} must start with https:// or http://.")
        asked = {"scope": given.get(SCOPE), "audience": given.get(AUDIENCE)}
        self._form = {"grant_type": "client_credentials"} | {k: v for k, v in asked.items() if v}
        self._trust = _trust(given.get("https.ca.location"), given.get("https.ca.pem"))

    def issue(self) -> Token:
        asked_at = time.time()
        for login in tuple(self._logins):
            answer = self._ask(login)
            body = _object(answer.content)
            if not _is_about_login(answer.status_code, body):
                self._logins.sort(key=login.__ne__)
                break
        if not answer.is_success:
            raise self._refusal(answer.status_code, body)
        value = body.get("access_token")
        if not (isinstance(value, str) and _BEARER.fullmatch(value)):
            raise KeylaneError(
                f"The answer of {self._url} holds no access_token. "
                f"Check that {kafka_variable(URL)} is the issuer's token endpoint."
            )
        claims = _claims(value)
        # `exp` is by the issuer's clock, which may differ from ours.
        lives = _number(body.get("expires_in")), _number(claims.get("exp")) - asked_at
        life = min((each for each in lives if each > 0), default=_ASSUMED_LIFE)
        return Token(value, asked_at + life, _advice(claims, asked_at))

    def _ask(self, login: tuple[str, str]) -> httpx2.Response:
        try:
            return httpx2.post(
                self._url,
                data=self._form,
                auth=login,
                headers={"Accept": "application/json"},
                verify=self._trust,
                timeout=TIMEOUT,
            )
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise UsageError(f"{kafka_variable(URL)}: {error}") from None
        except (httpx2.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise KeylaneError(
                    f"The certificate of the token issuer at {self._url} is not trusted: {error}. "
                    f"Name its authority's file in {kafka_variable('https.ca.location')}."
                ) from None
            is_slow = isinstance(error, httpx2.TimeoutException)
            raise self._away(f"no answer in {TIMEOUT:g} s" if is_slow else str(error)) from None

    def _refusal(self, status: int, body: dict[str, Any]) -> KeylaneError:
        said = ": ".join(str(body[n]) for n in ("error", "error_description") if body.get(n))
        for login in self._logins:
            basic = base64.b64encode(":".join(login).encode(errors="replace")).decode()
            said = said.replace(basic, HIDDEN).replace(login[1], HIDDEN)
        cause = f"HTTP {status} {_quoted(said)}".strip()
        if status >= 500 or status in (408, 429):
            return self._away(cause)
        if _is_about_login(status, body):
            suspects = [CLIENT, SECRET]
        else:
            suspects = [SCOPE, AUDIENCE] if "error" in body and status != 404 else [URL]
        return KeylaneError(
            f"The issuer at {self._url} refuses a token for Kafka: {cause}. "
            f"Check {' and '.join(map(kafka_variable, suspects))}."
        )

    def _away(self, cause: str) -> Unreachable:
        return Unreachable(
            f"Cannot reach the issuer of Kafka's tokens at {self._url}: {cause}. "
            f"Check that it is running, and {kafka_variable(URL)}."
        )


def _is_about_login(status: int, body: dict[str, Any]) -> bool:
    return status == 401 or body.get("error") in ("invalid_client", "unauthorized_client")


def _trust(location: str | None, pem: str | None) -> ssl.SSLContext | bool:
    try:
        if pem:
            return ssl.create_default_context(cadata=pem)
        if not location or location == "probe":  # librdkafka's word for the system's own
            return True
        if os.path.isdir(location):
            return ssl.create_default_context(capath=location)
        return ssl.create_default_context(cafile=location)
    except (OSError, TypeError) as error:
        name = kafka_variable("https.ca.pem" if pem else "https.ca.location")
        raise UsageError(f"{name}: no certificate can be read: {error}") from None


def _object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _claims(token: str) -> dict[str, Any]:
    """Unchecked, which is the broker's job. A token that is no JWT has none."""
    try:
        return _object(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (IndexError, ValueError):
        return {}


def _number(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def _advice(claims: dict[str, Any], now: float) -> str:
    """A broker says only `invalid_token`, whatever is wrong."""
    if not claims:
        return "The token is no JWT. Check that the brokers take such tokens."
    if 0 < _number(claims.get("exp")) < now:
        return "The token had expired when it came. Check the issuer's clock, and this machine's."
    audience, issuer = (_quoted(json.dumps(claims.get(name))) for name in ("aud", "iss"))
    return (
        f"The token's audience is {audience} and its issuer {issuer}. Check that the brokers "
        f"expect these. {kafka_variable(SCOPE)} or _AUDIENCE asks for another audience."
    )


def _quoted(text: str) -> str:
    return printable(text[:_MAX_QUOTED])
