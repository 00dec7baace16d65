"""One token for all the Kafka clients of a process, renewed before it expires."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from keylane.errors import KeylaneError

log = structlog.get_logger()

RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 10.0
_REMINDER_SECONDS = 30.0
_MAX_KEPT_SECONDS = 5.0  # by a client, so that it soon has the token that replaces a refused one


@dataclass(frozen=True)
class Token:
    value: str = field(repr=False)
    expires_at: float  # by `time.time`, which goes on while a machine sleeps
    advice: str  # what to check if a broker refuses it


class Issuer(Protocol):
    def issue(self) -> Token:
        """Raises `Unreachable` if another attempt may work, and else `KeylaneError`."""


class Tokens:
    """Renews at half a token's life, which leaves the other half for an issuer's outage."""

    def __init__(self, issuer: Issuer, extensions: Mapping[str, str] | None = None) -> None:
        self.token: Token | None = None
        self.failure: KeylaneError | None = None  # of the last attempt to get a token
        self._issuer = issuer
        self._extensions = dict(extensions or {})
        self._renewing = threading.Lock()
        self._due_at = self._remind_at = self._issued_at = 0.0
        self._pause = RETRY_SECONDS

    @property
    def lack(self) -> KeylaneError | None:
        """Why there is no token that is still good."""
        return None if self.token and time.time() < self.token.expires_at else self.failure

    def prepare(self) -> None:
        """Before a new client: get a token now, if the last one expired with no client to ask."""
        if not self.token or (time.time() >= self.token.expires_at and not self.failure):
            with self._renewing:
                self._renew()

    def replace_soon(self) -> None:
        """Kafka refuses the token. The issuer may have been mended since."""
        if not self.failure:  # or it is being asked already
            self._due_at = min(self._due_at, self._issued_at + _MAX_RETRY_SECONDS)

    def offer(self, _config: str | None) -> tuple[str, float, str, dict[str, str]]:
        """The `oauth_cb` of every client, which calls it on a thread of its own, polled or not.

        It neither waits nor raises: closing a client waits for it, and after an exception the
        client would ask again only in ten seconds. A client asks again shortly before the time
        that it is given, so that is no later than the renewal.
        """
        now = time.time()
        if now >= self._due_at and self._renewing.acquire(blocking=False):
            try:
                threading.Thread(target=self._renew_apart, name="kafka-token", daemon=True).start()
            except RuntimeError:  # the process is ending, or has too many threads
                self._renewing.release()
        value = self.token.value if self.token else "none"
        until = min(max(self._due_at, now + RETRY_SECONDS), now + _MAX_KEPT_SECONDS)
        return value, until, "keylane", self._extensions

    def _renew_apart(self) -> None:
        try:
            self._renew()
        finally:
            self._renewing.release()
        if self.failure and time.time() >= self._remind_at:
            self._remind_at = time.time() + _REMINDER_SECONDS
            log.warning("The token for Kafka cannot be renewed", cause=str(self.failure))

    def _renew(self) -> None:
        if time.time() < self._due_at:
            return
        try:
            token = self._issuer.issue()
        except KeylaneError as failure:
            # A copy, because a traceback would keep the caller's clients alive.
            self.failure = type(failure)(str(failure))
            self._due_at = time.time() + self._pause
            self._pause = min(2 * self._pause, _MAX_RETRY_SECONDS)
        else:
            self.token, self.failure, self._pause = token, None, RETRY_SECONDS
            self._issued_at = time.time()
            self._due_at = (self._issued_at + token.expires_at) / 2
