"""The MCP servers of one execution of a run: the steps that list their tools, and the calls."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from keylane.agents.mcp.addresses import BadAddress, Url, address_of
from keylane.agents.mcp.failures import NotSent, ToolFailed
from keylane.agents.mcp.tools import Listed, ServerTool
from keylane.agents.steps import Steps
from keylane.clock import SECOND
from keylane.engine.step import Abandoned, CutOff, Step
from keylane.engine.waits import MAX_WAIT_SECONDS
from keylane.errors import PermanentError, StepFailed, TransientError
from keylane.journal.effects import backoff
from keylane.journal.failures import MAX_MESSAGE_LENGTH, storable
from keylane.project.fields.mcp import McpServer, is_among
from keylane.project.problems import suggestion

if TYPE_CHECKING:
    from keylane.agents.mcp.connections import Connection

KIND = "mcp_tools"
OPERATION_ID = "keylane/operation_id"  # in a call's `_meta`


class Listing(Struct, frozen=True, omit_defaults=True):
    """The outcome of one attempt to list a server's tools."""

    tools: list[Listed] = []
    others: list[str] = []  # the names of those that the agent leaves out
    error: str | None = None  # then another attempt follows
    not_before: int = 0


class Servers:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._project = steps.execution.host.project
        self._options = steps.agent.spec.retry_options
        self._connections: dict[str, tuple[Url, Connection]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None  # of those
        self._closed = False

    def close(self) -> None:
        """From any thread. A call in flight goes on."""
        self._closed = True
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._retire)

    def _retire(self) -> None:
        while self._connections:
            self._connections.popitem()[1][1].retire()

    # On the replay loop

    async def tools(self) -> list[ServerTool]:
        servers = self._steps.agent.spec.mcp_servers
        tasks = [asyncio.ensure_future(self._tools_of(server)) for server in servers]
        try:
            return [tool for tools in await asyncio.gather(*tasks) for tool in tools]
        finally:
            for task in tasks:
                task.cancel()

    async def _tools_of(self, server: McpServer) -> list[ServerTool]:
        listing, attempt = Listing(), 0
        while not attempt or listing.error:
            attempt += 1
            perform = partial(self._list, server, attempt, listing.not_before)
            outcome = await self._steps.replay.ask(KIND, server.name, perform)
            listing = msgspec.convert(outcome, Listing)
        self._check_names(server, [*(each.name for each in listing.tools), *listing.others])
        chosen = (each for each in listing.tools if is_among(each.name, server.tools))
        return [ServerTool(server, each, self._call) for each in chosen]

    def _check_names(self, server: McpServer, names: list[str]) -> None:
        """A slip in an approval rule would otherwise let the real tool through."""
        steps, prefix = self._steps, f"{server.name}."
        fields = ("tools", "read_only", "idempotent", "atomic")
        wanted = {f"its `{field}`": getattr(server, field) for field in fields}
        for agent in (steps.agent, *steps.outer):
            rules = (rule for rule, _ in agent.approval_rules if isinstance(rule, str))
            own = [rule.removeprefix(prefix) for rule in rules if rule.startswith(prefix)]
            wanted[f"an approval rule of {agent.name}"] = own
        for place, patterns in wanted.items():
            for pattern in patterns:
                if not any(is_among(name, [pattern]) for name in names):
                    lacks = (
                        f"no tool {pattern!r}, which is named in {place}" if names else "no tools"
                    )
                    hint = suggestion(pattern, names)
                    raise StepFailed(f"the MCP server {server.name} has {lacks}{hint}")

    # On the worker's loop

    async def _list(self, server: McpServer, attempt: int, not_before: int, step: Step) -> Listing:
        if not_before:
            await step.back_off(not_before)
        await step.boundary()
        context = self._steps.context()
        if attempt > 1:
            await self._steps.rerun_middleware(step, context)
        try:
            found = await step.invoke(self._fetch, (server, context))
        except CutOff as cut:
            if step.abandoned:
                raise Abandoned from None
            found = NotSent(str(cut))
        if isinstance(found, NotSent):
            return self._setback(step, server, attempt, found)
        tools = {each["name"]: Listed.of(each) for each in found}
        others = [name for name in tools if not is_among(name, server.tools)]
        return Listing(
            [each for each in tools.values() if is_among(each.name, server.tools)], others
        )

    def _setback(self, step: Step, server: McpServer, attempt: int, failure: NotSent) -> Listing:
        options, left = self._options, step.execution.time_left()
        error = f"cannot list the tools of the MCP server {server.name}: {failure}"
        error = storable(step.recorder.log.hide(error), MAX_MESSAGE_LENGTH)
        if self._is_final(failure):
            raise StepFailed(error)
        if attempt >= options.attempts:
            raise StepFailed(f"{error} (attempt {attempt} of {options.attempts})")
        retry_after = min(failure.retry_after or 0, MAX_WAIT_SECONDS)
        delay = backoff(attempt, options.initial_delay, options.max_delay, retry_after)
        if left is not None and delay >= left:
            raise StepFailed(f"{error} (no time was left for another attempt)")
        return Listing(error=error, not_before=step.host.now() + int(delay * SECOND))

    def _is_final(self, failure: NotSent) -> bool:
        """Middleware that runs again may renew a credential."""
        return failure.denied and not self._options.rerun_middleware

    # On the loop of async calls

    @contextmanager
    def _connected(self, server: McpServer, context: Mapping[str, Any]) -> Iterator["Connection"]:
        from keylane.agents.mcp.connections import connection

        try:
            address = address_of(server, self._project, context)
        except BadAddress as error:
            raise NotSent(str(error), denied=True) from None
        self._loop = asyncio.get_running_loop()
        try:
            yield connection(server.name, address, self._connections)
        finally:
            if self._closed:
                self._retire()

    async def _fetch(self, server: McpServer, context: Mapping[str, Any]) -> Any:
        try:
            with self._connected(server, context) as connection:
                return await connection.tools(self._options.attempt_timeout)
        except NotSent as failure:
            return failure

    async def _call(self, tool: ServerTool, arguments: Any, context: Mapping[str, Any]) -> Any:
        server, name = tool.server, tool.listed.name
        meta = {OPERATION_ID: context["operation_id"]}
        # The SDK learns from a list which arguments are to be sent as headers too.
        list_first = "x-mcp-header" in str(tool.schema)
        try:
            with self._connected(server, context) as connection:
                return await connection.call(name, arguments, meta, list_first)
        except NotSent as failure:
            cause = f"the MCP server {server.name} did not take the call: {failure}"
            if self._is_final(failure):
                raise PermanentError(cause) from None
            raise TransientError(cause, retry_after=failure.retry_after) from None
        except ToolFailed as failure:
            if tool.declaration.safety != "undeclared" or is_among(name, server.atomic):
                raise PermanentError(str(failure)) from None
            raise
