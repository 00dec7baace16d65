"""The tools of an LLM agent: which are offered, and how a model's calls to them are answered."""

import asyncio
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from msgspec import structs

from keylane.agents.callables import Invocation
from keylane.agents.llm.cut_results import ONLY_THIS_RUN, CutResults
from keylane.agents.llm.deferring import Deferring
from keylane.agents.llm.tool_names import model_names
from keylane.agents.llm.tool_search import search
from keylane.agents.mcp.servers import Servers
from keylane.agents.mcp.tools import ServerTool
from keylane.agents.steps import Steps
from keylane.errors import ArgumentError, Rejected, StepFailed, StopProcessing, WaitTimeout
from keylane.journal.conversation.tool_results import ENDED, UNFINISHED, without_files
from keylane.journal.recorder import answering
from keylane.journal.values import as_json, decode, encode
from keylane.messages.conversations import File, Message, ToolSchema, ToolUse
from keylane.project.conditions import Condition, ConditionError
from keylane.project.tools import SEARCH_TOOLS, USE_TOOL, Tool, tool

_USE_TOOL = ToolSchema(
    USE_TOOL,
    f"Call a tool that {SEARCH_TOOLS} has found.",
    {
        "type": "object",
        "properties": {
            "tool_name": {"type": "string", "description": "Its name, as the search gave it."},
            "arguments": {
                "type": "object",
                "additionalProperties": True,
                "description": "Its arguments, which must fit its parameters.",
            },
        },
        "required": ["tool_name"],
    },
)


_Result = tuple[str, tuple[File, ...]]


class _Entry(NamedTuple):
    name: str  # what the model calls it
    tool: Tool
    condition: Condition | None
    discoverable: bool

    def schema(self) -> ToolSchema:
        return ToolSchema(self.name, self.tool.description, self.tool.schema)


async def open_toolbox(steps: Steps, builtin: list[tuple[Tool, Condition | None]]) -> "Toolbox":
    """This lists the tools of the agent's MCP servers."""
    local = [*steps.agent.tools, *builtin]
    if not steps.agent.spec.mcp_servers:
        return Toolbox(steps, local)
    servers = Servers(steps)
    try:
        return Toolbox(steps, local, await servers.tools(), servers)
    except BaseException:
        servers.close()
        raise


class Toolbox:
    deferring: Deferring | None = None

    def __init__(
        self,
        steps: Steps,
        local: list[tuple[Tool, Condition | None]],
        served: Sequence[ServerTool] = (),
        servers: Servers | None = None,
    ) -> None:
        self._steps = steps
        self._servers = servers
        hidden = steps.agent.discoverable
        entries = [_Entry(it.short_name, it, rule, it.name in hidden) for it, rule in local]
        taken = [entry.name for entry in entries]
        self._cut = CutResults(taken)
        if served:
            own = [(each.server.name, each.listed.name) for each in served]
            names = model_names(own, [*taken, self._cut.name, SEARCH_TOOLS, USE_TOOL])
            pairs = zip(names, served, strict=True)
            entries += [_Entry(name, it, None, it.server.discoverable) for name, it in pairs]
        self._entries = entries
        self._searches = any(entry.discoverable for entry in entries)
        # `use_tool` also takes a full name, as a system prompt may give it.
        self._by_name = {each.tool.name: each for each in entries} | {e.name: e for e in entries}

    def close(self) -> None:
        if self._servers:
            self._servers.close()

    def named(self, name: str) -> Tool | None:
        """By its full name."""
        return next((each.tool for each in self._entries if each.tool.name == name), None)

    def _allowed(self) -> dict[str, _Entry]:
        """Those whose condition holds now. One that cannot be evaluated does not."""
        conditional = any(entry.condition for entry in self._entries)
        context = self._steps.json_context() if conditional else {}
        return {each.name: each for each in self._entries if _holds(each.condition, context)}

    def schemas(self) -> list[ToolSchema]:
        allowed = self._allowed().values()
        schemas = [entry.schema() for entry in allowed if not entry.discoverable]
        if len(schemas) < len(allowed):
            schemas += [_Entry(SEARCH_TOOLS, self._searcher, None, False).schema(), _USE_TOOL]
        if self._cut.texts:
            schemas.append(_Entry(self._cut.name, self._cut.reader, None, False).schema())
        return schemas

    @cached_property
    def _searcher(self) -> Tool:
        return Tool.own(SEARCH_TOOLS, self._search)

    @tool(read_only=True)
    def _search(self, query: str, context: dict[str, Any]) -> dict[str, Any]:
        """Find further tools, which are not listed here. Then call one with use_tool.

        Args:
            query: A few words for what you need to do, or a tool's name.
        """
        found = (each for each in self._entries if each.discoverable)
        fields = as_json(dict(context))
        return search(query, [each.schema() for each in found if _holds(each.condition, fields)])

    def check(self, message: Message, schemas: list[ToolSchema]) -> tuple[Message, dict[str, str]]:
        """The reply as it can be sent back, and the reason for each call that will not be made."""
        names, calls, refusals = [schema.name for schema in schemas], [], {}
        for call in message.calls:
            arguments = _parsed(call.arguments)
            try:
                self._check(call, arguments, names)
            except ArgumentError as refusal:
                refusals[call.id] = str(refusal)
            # Servers parse the arguments in a history, and refuse it if they cannot.
            calls.append(structs.replace(call, arguments="{}") if arguments is None else call)
        if tuple(calls) != message.calls:
            message = structs.replace(message, calls=tuple(calls), native=None)
        return message, refusals

    def _check(self, call: ToolUse, arguments: dict[str, Any] | None, offered: list[str]) -> None:
        if call.name not in offered:
            raise ArgumentError(self._not_offered(call.name, offered))
        if arguments is None:
            given = call.arguments[:500]
            raise ArgumentError(f"The arguments must be a JSON object, but were: {given}")
        if own := self._own(call.name):
            bound = own.bind(arguments)
            if call.name == self._cut.name and (refusal := self._cut.refusal(**bound)):
                raise ArgumentError(refusal)
            return
        entry, arguments = self._target(call.name, arguments)
        if self._searches and call.name == USE_TOOL and entry.name not in self._allowed():
            raise _not_found(entry.name)
        if not self._steps.agent.hook_before:  # which may supply what is missing
            entry.tool.bind(arguments)

    def _not_offered(self, name: str, offered: list[str]) -> str:
        if name == self._cut.name:
            return ONLY_THIS_RUN
        if self._searches and (entry := self._allowed().get(name)) and entry.discoverable:
            return f"Call {name} by way of {USE_TOOL}."
        return f"There is no tool named {name}. The tools: {', '.join(offered) or 'none'}."

    def _own(self, name: str) -> Tool | None:
        if name == self._cut.name:
            return self._cut.reader
        return self._searcher if self._searches and name == SEARCH_TOOLS else None

    def _target(self, name: str, arguments: dict[str, Any]) -> tuple[_Entry, dict[str, Any]]:
        """The tool that a call is meant for, and its arguments. Raises `ArgumentError`."""
        if not (self._searches and name == USE_TOOL):
            if name not in self._by_name:  # an operator has migrated the run
                raise ArgumentError("That tool is no longer there.")
            return self._by_name[name], arguments
        wanted, inner = arguments.get("tool_name"), arguments.get("arguments")
        if inner is None or isinstance(inner, str):  # many models write a nested object as text
            inner = _parsed(inner or "{}")
        strays = arguments.keys() - {"tool_name", "arguments"}
        if strays or not (isinstance(wanted, str) and isinstance(inner, dict)):
            shape = '{"tool_name": "its name", "arguments": {...}}'
            raise ArgumentError(f"The arguments of {USE_TOOL} must be {shape}.")
        if wanted not in self._by_name:
            raise _not_found(wanted)
        return self._by_name[wanted], inner

    async def answer(
        self,
        message: Message,
        refusals: dict[str, str],
        turn: list[Message],
        approved: Invocation | None = None,
    ) -> None:
        """Make the calls side by side, and add a result for each, even if one stops the run.

        If one is `approved`, that is what the message's only call stands for.
        """
        results = (self._result(call, refusals, approved) for call in message.calls)
        tasks = [asyncio.ensure_future(each) for each in results]
        try:
            await asyncio.gather(*tasks)
        except (StopProcessing, StepFailed, Rejected, WaitTimeout) as stop:
            if isinstance(stop, StopProcessing):
                turn += map(_tool_message, message.calls, tasks)
            for task in tasks:
                task.cancel()
            if self.deferring:
                await self.deferring.finish()
            raise
        finally:
            for task in tasks:
                task.cancel()
            if self.deferring:
                self.deferring.abandon()
        turn += map(_tool_message, message.calls, tasks)

    async def _result(
        self, call: ToolUse, refusals: dict[str, str], approved: Invocation | None
    ) -> _Result:
        answering.set(call.id)
        if approved:
            result = await self._steps.call(approved, guarded=True)
        else:
            result = {"error": refusals[call.id]} if call.id in refusals else await self._make(call)
        if call.name == self._cut.name and isinstance(result, str):
            return result, ()
        result, files = without_files(result)
        return self._cut.shown(result, self._steps.redactions, self._steps.headers, call.id), files

    async def _make(self, call: ToolUse) -> Any:
        arguments, approval = decode(call.arguments), self._steps.agent.spec.approval
        try:
            if own := self._own(call.name):
                return await self._steps.call_own(_invocation(own, arguments))
            entry, arguments = self._target(call.name, arguments)
        except (ArgumentError, StepFailed) as error:
            return {"error": str(error)}
        defer = partial(self.deferring.defer, call) if self.deferring else None
        try:
            return await self._steps.call(
                _invocation(entry.tool, arguments), guarded=True, defer=defer
            )
        except Rejected as rejection:
            if approval and approval.on_rejection == "continue":
                return {"error": f"The call was not made: {rejection}"}
            raise


def _invocation(called: Tool, arguments: dict[str, Any]) -> Invocation:
    return Invocation.of_json(called, encode(arguments, "the arguments"))


def _not_found(name: str) -> ArgumentError:
    return ArgumentError(f"There is no tool named {name[:200]}. Find one with {SEARCH_TOOLS}.")


def _tool_message(call: ToolUse, task: "asyncio.Future[_Result]") -> Message:
    text, files = UNFINISHED, tuple[File, ...]()
    if task.done() and not task.cancelled():
        if not (error := task.exception()):
            text, files = task.result()
        elif isinstance(error, StopProcessing):
            text = ENDED
    return Message("tool", text, call_id=call.id, tool=call.name, files=files)


def _parsed(arguments: str) -> dict[str, Any] | None:
    try:
        value = decode(arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _holds(condition: Condition | None, context: dict[str, Any]) -> bool:
    try:
        return not condition or condition.holds(context=context, input=context["payload"])
    except ConditionError:
        return False
