"""Connections to servers, on the loop of async calls.

A run's HTTP connections are its own. A stdio server is one process for all the runs of a worker.
"""

import asyncio
import contextvars
import functools
import os
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import httpx2
import structlog
from mcp import Client, ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from keylane.agents.mcp.addresses import Address, Program, Url
from keylane.agents.mcp.failures import NoAnswer, NotSent, ToolFailed
from keylane.agents.mcp.results import value_of
from keylane.journal.values import hide

CONNECT_SECONDS = 10
CLOSE_SECONDS = 5
# Well below any server's own limit: a write that meets a closing connection would be in doubt.
KEEPALIVE_SECONDS = 1
MAX_EVENT_BYTES = 64 * 2**20
MAX_PAGES = 1000
MAX_TOOLS = 5000
MAX_LINE_BYTES = 4000
# These are given before a tool is called. A 5xx is not: a gateway may have lost the answer.
_TURNED_AWAY = (307, 308, 401, 403, 405, 406, 407, 413, 415, 429, 431)
_DENIED = (307, 308, 401, 403, 407, 413, 431)
_NOT_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)

log = structlog.get_logger()
_identity = types.Implementation(name="keylane", version=version("keylane"))
_certificates = functools.cache(httpx2.create_ssl_context)
_programs: dict[Program, "Connection"] = {}
_tasks: set[asyncio.Task[None]] = set()


@dataclass
class _Exchange:
    """What HTTP said of the latest request of one task. The SDK's errors leave that out."""

    posted: bool = False
    status: int | None = None
    turned_away: bool = False
    retry_after: float | None = None


# The SDK sends each message in the context of the task that made it.
_exchange: contextvars.ContextVar[_Exchange] = contextvars.ContextVar("exchange")


def _exchange_of(request: httpx2.Request) -> _Exchange | None:
    """None for a notification, and for the GET that takes up a broken stream."""
    is_request = request.method == "POST" and request.extensions.get("mcp.message_kind")
    return _exchange.get(None) if is_request == "request" else None


async def _note_request(request: httpx2.Request) -> None:
    if exchange := _exchange_of(request):
        exchange.posted, exchange.status, exchange.turned_away = True, None, False


async def _note_response(response: httpx2.Response) -> None:
    if exchange := _exchange_of(response.request):
        exchange.status = status = response.status_code
        # Where there are no sessions, a tool's own error may come as a 400 or a 404, in JSON.
        in_session = "mcp-session-id" in response.request.headers
        from_gateway = "json" not in response.headers.get("content-type", "").lower()
        unrouted = status in (400, 404) and (in_session or from_gateway)
        exchange.turned_away = unrouted or status in _TURNED_AWAY
        wait = response.headers.get("retry-after", "")
        exchange.retry_after = float(wait) if wait.isdecimal() else None


class Connection:
    def __init__(self, name: str, address: Address) -> None:
        self.retired = False
        self._name = name
        self._address = address
        self._session: ClientSession | None = None
        self._failure = NotSent("the connection was closed")
        self._settled, self._unused = asyncio.Event(), asyncio.Event()
        self._users = 0
        self._listed = False
        self._follower: threading.Thread | None = None  # of a program's standard error
        self._last_line = ""
        self._scope = anyio.CancelScope()
        # The SDK's contexts must be left in the task that entered them, which outlasts any call.
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())
        _tasks.add(self.task)
        self.task.add_done_callback(_tasks.discard)

    def retire(self) -> None:
        """It takes no new request, and closes after those in flight."""
        self.retired = True
        if not self._users and not self._unused.is_set():
            self._unused.set()
            grace = CLOSE_SECONDS if self._settled.is_set() else 0
            self._scope.deadline = asyncio.get_running_loop().time() + grace

    async def _hold(self) -> None:
        _exchange.set(exchange := _Exchange())
        try:
            with self._scope:
                async with self._transport() as transport:
                    # It would check a result by further requests, which could fail after a write.
                    options: Any = {"validate_tool_results": False, "cache": None}
                    async with Client(transport, client_info=_identity, **options) as client:
                        self._session = client.session
                        self._settled.set()
                        await self._unused.wait()
        except Exception as error:
            self._failure = self._not_sent(error, exchange)
            if self._follower:
                await asyncio.to_thread(self._follower.join, 1)
                if self._last_line:
                    self._failure = NotSent(f"{self._failure}. Its last line: {self._last_line}")
        finally:
            self._session, self.retired = None, True
            self._settled.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        if isinstance(self._address, Program):
            yield self._started(self._address)
            return
        async with httpx2.AsyncClient(
            headers=self._address.headers,
            verify=_certificates(),
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(keepalive_expiry=KEEPALIVE_SECONDS),
            event_hooks={"request": [_note_request], "response": [_note_response]},
        ) as http:
            yield streamable_http_client(
                self._address.url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )

    @asynccontextmanager
    async def _started(self, program: Program) -> AsyncIterator[Any]:
        """The SDK's streams, watched so that no call is written to a server that has exited."""
        keeper = ["-I", "-S", str(Path(__file__).with_name("keeper.py")), str(os.getpid())]
        parameters = StdioServerParameters(
            command=sys.executable,
            args=[*keeper, *program.command],
            env=dict(program.env),
            cwd=program.directory,
        )
        passing, passed = anyio.create_memory_object_stream[Any]()

        async def pass_on() -> None:
            with passing, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in read:
                    await passing.send(message)
                self.retire()

        async with AsyncExitStack() as stack:
            stack.enter_context(passed)
            with self._logging_errors() as errors:
                read, write = await stack.enter_async_context(stdio_client(parameters, errors))
            group = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(group.cancel_scope.cancel)
            group.start_soon(pass_on)
            yield passed, write

    @contextmanager
    def _logging_errors(self) -> Iterator[Any]:
        """A pipe into the worker's log, which keeps secrets out."""
        reading, writing = os.pipe()

        def follow() -> None:
            with open(reading, "rb") as pipe:
                whole = True
                while line := pipe.readline(MAX_LINE_BYTES):
                    if whole and (text := line.decode(errors="replace").rstrip()):
                        self._last_line = text
                        log.info("an MCP server wrote", server=self._name, line=text)
                    whole = line.endswith(b"\n")

        self._follower = threading.Thread(target=follow, name="mcp-stderr", daemon=True)
        self._follower.start()
        with open(writing, "w") as pipe:
            yield pipe

    @asynccontextmanager
    async def _using(self) -> AsyncIterator[tuple[ClientSession, _Exchange]]:
        self._users += 1
        mark = _exchange.set(exchange := _Exchange())
        try:
            await self._settled.wait()
            if not self._session:
                raise self._failure
            yield self._session, exchange
        finally:
            _exchange.reset(mark)
            self._users -= 1
            if self.retired:
                self.retire()

    async def tools(self, timeout: float) -> list[dict[str, Any]]:
        """Raises `NotSent`."""
        try:
            async with asyncio.timeout(timeout), self._using() as (session, exchange):
                return await self._list(session, exchange)
        except TimeoutError:
            self.retire()  # so a program that hangs is replaced
            raise NotSent(f"it gave no answer within {timeout:g} s") from None

    async def _list(self, session: ClientSession, exchange: _Exchange) -> list[dict[str, Any]]:
        tools: list[dict[str, Any]] = []
        cursor = None
        for _ in range(MAX_PAGES):
            try:
                page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            except Exception as error:
                self._forget_session()
                raise self._not_sent(error, exchange) from None
            tools += (each.model_dump(mode="json", by_alias=True) for each in page.tools)
            if len(tools) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                self._listed = True
                return tools
        limits = f"{MAX_TOOLS:,} tools or {MAX_PAGES:,} pages"
        raise NotSent(f"its list has more than {limits}", denied=True)

    async def call(self, tool: str, arguments: dict[str, Any], meta: Any, list_first: bool) -> Any:
        """One request, never two. Raises `NotSent`, `ToolFailed` or `NoAnswer`."""
        sent = False
        try:
            async with self._using() as (session, exchange):
                if list_first and not self._listed:
                    await self._list(session, exchange)
                    _exchange.set(exchange := _Exchange())
                sent = True
                try:
                    # Not `Client.call_tool`, which sends a call again after some answers.
                    result = await session.call_tool(tool, arguments, meta=meta)
                except Exception as error:
                    raise self._failure_of_call(error, exchange) from None
        except asyncio.CancelledError:
            if sent:
                raise
            raise NotSent("it was not ready in time") from None
        answer = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        if result.is_error:
            said = value_of({"content": answer["content"]}) or value_of(answer)
            raise ToolFailed(self._hidden(str(said or "the server gave no reason")))
        return value_of(answer)

    def _failure_of_call(self, error: Exception, exchange: _Exchange) -> Exception:
        code = error.code if type(error) is MCPError else None
        if code == types.INVALID_PARAMS and not exchange.turned_away:
            return ToolFailed(self._hidden(str(error)))  # some servers say so of a tool's output
        self._forget_session()
        unconnected = exchange.posted and not exchange.status
        unconnected &= isinstance(error.__cause__, _NOT_CONNECTED)
        if unconnected or exchange.turned_away or code == types.HEADER_MISMATCH:
            return self._not_sent(error, exchange)
        return NoAnswer(self._explained(error, exchange))

    def _forget_session(self) -> None:
        """After a failure over HTTP, since the server may have done so."""
        if isinstance(self._address, Url):
            self.retire()

    def _not_sent(self, error: BaseException, exchange: _Exchange) -> NotSent:
        cause, denied = self._explained(error, exchange), exchange.status in _DENIED
        return NotSent(cause, denied=denied, retry_after=exchange.retry_after)

    def _explained(self, error: BaseException, exchange: _Exchange) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error.__cause__, _NOT_CONNECTED):
            why = str(error.__cause__) or type(error.__cause__).__name__
            return f"it cannot be reached ({self._hidden(why)})"
        if isinstance(error, ConnectionClosedError):
            return "the connection was lost" if isinstance(self._address, Url) else "it exited"
        said = self._hidden(str(error)) if isinstance(error, MCPError) else type(error).__name__
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            said = f"it breaks the protocol at {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        if exchange.status and exchange.status >= 300:
            return f"it answered HTTP {exchange.status} ({said})"
        return f"it gave no usable answer ({said})"

    def _hidden(self, text: str) -> str:
        return hide(text, self._address.hidden) if isinstance(self._address, Url) else text


def connection(name: str, address: Address, own: dict[str, tuple[Url, Connection]]) -> Connection:
    """`own` has the run's HTTP connections, by server."""
    if isinstance(address, Program):
        if address not in _programs or _programs[address].retired:
            _programs[address] = Connection(name, address)
        return _programs[address]
    was, found = own.get(name, (None, None))
    if not found or found.retired or was != address:
        if found:
            found.retire()
        own[name] = address, (found := Connection(name, address))
    return found


async def stop_programs(directory: Path) -> None:
    """Those of one project. A later call starts its server again."""
    stopping = [_programs.pop(each) for each in list(_programs) if each.directory == directory]
    for each in stopping:
        each.retire()
    if stopping:
        await asyncio.wait([each.task for each in stopping], timeout=CLOSE_SECONDS)
