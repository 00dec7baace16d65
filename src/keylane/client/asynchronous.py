"""The client for async code."""

import asyncio
from typing import Any, Self, TypeVar

import httpx2

from keylane.client.attempts import Answer, Exchange, Request
from keylane.client.calls import Calls, Headers, Key
from keylane.client.connection import http_options, request_options
from keylane.client.pools import Pools
from keylane.messages.results import Result
from keylane.messages.run_change import RunChange
from keylane.messages.runs import RunRef
from keylane.messages.waits import KeySignal, SentSignal

T = TypeVar("T")


class AsyncClient:
    """`Client`, for async code."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for: float = 60,
        **options: Any,
    ) -> None:
        """`retry_for` is in seconds. The `options` are httpx's, such as `verify`."""
        options = http_options(url, token, options)
        self._pools = Pools(lambda: httpx2.AsyncClient(**options))
        self._calls = Calls(retry_for)

    async def send(
        self,
        agent: str,
        payload: Any,
        *,
        idempotency_key: Key | None = None,
        headers: Headers = None,
    ) -> RunRef:
        """Send an event, once however often it has to be tried."""
        return await self._perform(self._calls.send(agent, payload, idempotency_key, headers))

    async def run(
        self,
        agent: str,
        payload: Any,
        *,
        idempotency_key: Key | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> Result:
        """Send an event and wait for its result, whatever its `status`."""
        return await self._perform(
            self._calls.run(agent, payload, idempotency_key, headers, timeout)
        )

    async def result(self, run: str | RunRef, *, timeout: float | None = None) -> Result:
        """Wait for a run's result. Raises `StillRunning` after `timeout` seconds."""
        return await self._perform(self._calls.result(run, timeout))

    async def signal(
        self, run: str | RunRef, name: str, value: Any = None, *, idempotency_key: Key | None = None
    ) -> SentSignal:
        """Send a run a signal, which is kept until the run waits for it."""
        return await self._perform(self._calls.signal(run, name, value, idempotency_key))

    async def signal_key(
        self,
        agent: str,
        key: Key,
        name: str,
        value: Any = None,
        *,
        idempotency_key: Key | None = None,
    ) -> KeySignal:
        """Send a signal to the run that holds a key, or else to the key's next run."""
        return await self._perform(self._calls.signal_key(agent, key, name, value, idempotency_key))

    async def cancel(self, run: str | RunRef, *, force: bool = False) -> RunChange:
        """`force` skips a workflow's handlers."""
        return await self._perform(self._calls.cancel(run, force))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _http(self) -> httpx2.AsyncClient:
        return self._pools.own(asyncio.get_running_loop())

    async def _perform(self, exchange: Exchange[T]) -> T:
        answer: Answer = None
        while True:
            try:
                step = exchange.send(answer)
            except StopIteration as end:
                value: T = end.value
                return value
            if not isinstance(step, Request):
                await asyncio.sleep(step)
                continue
            try:
                answer = await self._http.request(**request_options(step))
            except httpx2.RequestError as error:
                answer = error
