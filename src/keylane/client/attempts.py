"""One request, repeated until it is answered. It does no I/O: a client performs what it yields."""

import logging
import random
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import httpx2
import msgspec

from keylane.errors import Conflict, KeylaneError, NotAllowed, NotFound, Unreachable, UsageError
from keylane.messages.api import ApiError

T = TypeVar("T")

ANSWER_SECONDS = 30  # for a node to answer, beyond what it was asked to wait
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_PASSING = {408, 429, 500, 502, 503, 504}
_REFUSALS = {401: NotAllowed, 403: NotAllowed, 404: NotFound, 409: Conflict}

log = logging.getLogger("keylane.client")
_random = random.Random()  # a program's own seeded numbers are not used up


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: bytes | None = None
    query: Mapping[str, str | float] = field(default_factory=dict)
    headers: Mapping[str, str | bytes] = field(default_factory=dict)
    timeout: float = ANSWER_SECONDS


# It yields a request or the seconds of a pause. It is sent the answer, or why there was none.
Answer = httpx2.Response | httpx2.RequestError | None
Exchange = Generator[Request | float, Answer, T]


class Attempts:
    """The tries of one call, which has `seconds` to be answered."""

    def __init__(self, seconds: float, reached: bool = False) -> None:
        self.failures = 0
        self._reached = reached
        self._deadline = time.monotonic() + seconds
        self._pause = _FIRST_PAUSE

    def ask(self, request: Request) -> Exchange[httpx2.Response]:
        while True:
            answer = yield request
            if isinstance(answer, httpx2.Response) and not self._may_pass(answer):
                if not answer.is_success:
                    raise _refusal(answer)
                return answer
            self.failures += 1
            cause = _cause(answer)
            yield from self.pause(Unreachable(cause))
            if self.failures.bit_count() == 1:  # the first, the second, the fourth and so on
                log.warning("Asking again. %s", cause)

    def _may_pass(self, answer: httpx2.Response) -> bool:
        """Some proxies answer 404, or with a code of their own, while no node is behind them."""
        if answer.status_code in _PASSING:
            return True
        no_node = (answer.status_code == 404 or answer.is_server_error) and not _said(answer)
        return no_node and (self._reached or self.failures > 0)

    def pause(self, otherwise: KeylaneError) -> Exchange[None]:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise otherwise from None
        yield min(left, self._pause * _random.uniform(0.5, 1))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def decoded(response: httpx2.Response, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        raise UsageError(f"{_not_keylanes(response)} It cannot be read: {error}.") from None


def _said(response: httpx2.Response) -> str | None:
    try:
        return msgspec.json.decode(response.content, type=ApiError).error
    except msgspec.DecodeError:
        return None


def _refusal(response: httpx2.Response) -> KeylaneError:
    if said := _said(response):
        return _REFUSALS.get(response.status_code, UsageError)(said)
    return UsageError(f"{_not_keylanes(response)} Check the client's address.")


def _cause(answer: Answer) -> str:
    if isinstance(answer, httpx2.Response):
        return _said(answer) or _not_keylanes(answer)
    assert answer is not None
    return f"{_origin(answer.request)} did not answer: {str(answer) or type(answer).__name__}."


def _not_keylanes(response: httpx2.Response) -> str:
    status = f"{response.status_code} {response.reason_phrase}".strip()
    return f"The answer of {_origin(response.request)} is {status}, and not one of Keylane's API."


def _origin(request: httpx2.Request) -> str:
    return f"{request.url.scheme}://{request.url.netloc.decode()}"
