"""What each of a client's methods asks of the API."""

import math
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from keylane.client.attempts import ANSWER_SECONDS, Attempts, Exchange, Request, decoded
from keylane.client.bodies import json_body
from keylane.errors import Conflict, NotFound, StillRunning, Unreachable, UsageError
from keylane.messages.results import Result
from keylane.messages.run_change import RunChange
from keylane.messages.runs import RunRef
from keylane.messages.waits import KeySignal, SentSignal

T = TypeVar("T")
Key = str | int | uuid.UUID
Headers = Mapping[str, str] | None

POLL_SECONDS = 25  # proxies end a request that is silent for much longer
_LATE_SECONDS = 5  # for which a silent node may hold a call up, past its timeout
_KEY_HEADER = "idempotency-key"


class Calls:
    def __init__(self, retry_for: float) -> None:
        self._retry_for = retry_for

    def send(self, agent: str, payload: Any, key: Key | None, headers: Headers) -> Exchange[RunRef]:
        path = f"/agents/{_name(agent, 'an agent')}/events"
        return self._once(RunRef, path, json_body(payload), key, headers)

    def run(
        self, agent: str, payload: Any, key: Key | None, headers: Headers, timeout: float | None
    ) -> Exchange[Result]:
        deadline = _deadline(timeout)
        sent = yield from self.send(agent, payload, key, headers)
        return (yield from self._result(sent.run_id, deadline, reached=True))

    def result(self, run: str | RunRef, timeout: float | None) -> Exchange[Result]:
        return self._result(_id(run), _deadline(timeout), reached=False)

    def signal(
        self, run: str | RunRef, name: str, value: Any, key: Key | None
    ) -> Exchange[SentSignal]:
        path, body = f"/runs/{_id(run)}/signals/{_quoted(name)}", json_body(value)
        return self._once_stored(_id(run), lambda: self._once(SentSignal, path, body, key))

    def signal_key(
        self, agent: str, key: Key, name: str, value: Any, once: Key | None
    ) -> Exchange[KeySignal]:
        if not isinstance(key, Key) or isinstance(key, bool):
            raise UsageError("A key is text, a whole number or a UUID.")
        path = f"/agents/{_name(agent, 'an agent')}/signals/{_quoted(name)}"
        return self._once(KeySignal, path, json_body(value), once, query={"key": _text(key)})

    def cancel(self, run: str | RunRef, force: bool) -> Exchange[RunChange]:
        return self._once_stored(_id(run), lambda: self._cancel(_id(run), force))

    def _once(
        self,
        kind: type[T],
        path: str,
        body: bytes,
        key: Key | None,
        headers: Headers = None,
        query: Mapping[str, str] | None = None,
    ) -> Exchange[T]:
        given = {name.lower(): value for name, value in (headers or {}).items()}
        if key is not None and _KEY_HEADER in given:
            raise UsageError("Give the idempotency key once, and not in `headers` as well.")
        key = _checked(given.get(_KEY_HEADER, key))
        sent: dict[str, str | bytes] = {**given, _KEY_HEADER: key.encode()}
        request = Request("POST", path, body, query or {}, sent)
        try:
            return decoded((yield from Attempts(self._retry_for).ask(request)), kind)
        except Unreachable as error:
            advice = f"It may have been stored. Repeat the call with idempotency_key={key!r}."
            failure = Unreachable(f"{error} {advice}")
            failure.idempotency_key = key
            raise failure from None

    def _result(self, run_id: str, deadline: float, reached: bool) -> Exchange[Result]:
        """Once a node has answered, the address is right, and any outage is waited out."""
        while True:
            left = max(0, deadline - time.monotonic())
            wait = min(left, POLL_SECONDS)
            attempts = Attempts(left if reached else min(left, self._retry_for), reached)
            try:
                answer = yield from attempts.ask(_poll(run_id, wait, left))
            except Unreachable as error:
                if not reached:
                    raise
                raise StillRunning(run_id, str(error)) from None
            if answer.status_code == 200:
                return decoded(answer, Result)
            if time.monotonic() >= deadline:
                raise StillRunning(run_id)
            reached = True
            if answer.elapsed.total_seconds() < wait / 2:  # its node is stopping
                yield min(0.2, left)

    def _cancel(self, run_id: str, force: bool) -> Exchange[RunChange]:
        attempts = Attempts(self._retry_for)
        request = Request("POST", f"/runs/{run_id}/cancel", json_body({"force": force}))
        try:
            return decoded((yield from attempts.ask(request)), RunChange)
        except Conflict:
            if not attempts.failures:
                raise
            # An earlier attempt may have cancelled it.
            answer = yield from attempts.ask(Request("GET", f"/runs/{run_id}"))
            if (run := decoded(answer, RunChange)).status != "cancelled":
                raise
            return RunChange(run.run_id, run.agent_name, run.status, outcome="cancelled", ok=True)

    def _once_stored(self, run_id: str, call: Callable[[], Exchange[T]]) -> Exchange[T]:
        """An event that was just sent may still be on its way to being a run."""
        attempts, stored = Attempts(self._retry_for), False
        while True:
            try:
                return (yield from call())
            except NotFound:
                if stored:
                    raise
            stored = (yield from attempts.ask(_poll(run_id, 0))).status_code == 200
            late = f"The event of run {run_id} has not been admitted yet, so nothing was done."
            yield from attempts.pause(Unreachable(late))


def _poll(run_id: str, wait: float, left: float = math.inf) -> Request:
    timeout = min(wait + ANSWER_SECONDS, left + _LATE_SECONDS)
    path = f"/runs/{run_id}/result"
    return Request("GET", path, query={"wait": round(wait, 3)}, timeout=timeout)


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise UsageError("timeout must be a number of seconds from 0 up, or None for no limit.")
    return math.inf if timeout is None else time.monotonic() + timeout


def _id(run: str | RunRef) -> str:
    return _name(getattr(run, "run_id", run), "a run")


def _name(name: object, what: str) -> str:
    """One segment of a path. A slash would make it another route's."""
    if not isinstance(name, str) or not name or "/" in name:
        raise UsageError(f"{name!r:.100} cannot be the name or id of {what}.")
    return _quoted(name)


def _quoted(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def _text(key: Key) -> str:
    """As in a payload, where an enum's member is its value."""
    return str(msgspec.to_builtins(key))


def _checked(key: Key | None) -> str:
    if key is None:
        return uuid.uuid4().hex
    text = _text(key) if isinstance(key, Key) else ""
    if not text or text != text.strip() or not text.isprintable():
        raise UsageError(
            "An idempotency key is a number, a UUID or printable text with no space at its ends."
        )
    return text
