"""The tools of an LLM agent: which are offered, and how a model's calls to them are answered."""

import asyncio
from typing import Any

from msgspec import structs

from keylane.agents.callables import Invocation
from keylane.agents.steps import Steps
from keylane.errors import ArgumentError, Rejected, StopProcessing
from keylane.journal.recorder import answering
from keylane.journal.tool_results import UNFINISHED, result_text
from keylane.journal.values import decode, encode
from keylane.messages.conversations import Message, ToolSchema, ToolUse
from keylane.project.conditions import Condition, ConditionError
from keylane.project.tools import Tool


async def open_toolbox(steps: Steps, builtin: list[tuple[Tool, Condition | None]]) -> "Toolbox":
    return Toolbox(steps, [*steps.agent.tools, *builtin])


class Toolbox:
    def __init__(self, steps: Steps, tools: list[tuple[Tool, Condition | None]]) -> None:
        self._steps = steps
        self._rules = tools
        self._tools = {tool.short_name: tool for tool, _ in tools}

    def close(self) -> None:
        """Let go of what the run holds open."""

    def schemas(self) -> list[ToolSchema]:
        """Of the tools whose condition holds now. One that cannot be evaluated does not."""
        context = self._steps.json_context() if any(rule for _, rule in self._rules) else {}
        tools = dict.fromkeys(tool for tool, rule in self._rules if _holds(rule, context))
        return [
            ToolSchema(t.short_name, t.parameters.description, t.parameters.schema) for t in tools
        ]

    def check(self, message: Message, schemas: list[ToolSchema]) -> tuple[Message, dict[str, str]]:
        """The reply as it can be sent back, and the reason for each call that will not be made."""
        names, calls, refusals = [schema.name for schema in schemas], [], {}
        for call in message.calls:
            arguments = _parsed(call.arguments)
            if refusal := self._refusal(call, arguments, names):
                refusals[call.id] = refusal
            # Servers parse the arguments in a history, and refuse it if they cannot.
            calls.append(structs.replace(call, arguments="{}") if arguments is None else call)
        if tuple(calls) != message.calls:
            message = structs.replace(message, calls=tuple(calls), native=None)
        return message, refusals

    def _refusal(self, call: ToolUse, arguments: Any, offered: list[str]) -> str | None:
        if call.name not in offered:
            return f"There is no tool named {call.name}. The tools: {', '.join(offered) or 'none'}."
        if arguments is None:
            return f"The arguments must be a JSON object, but were: {call.arguments[:500]}"
        try:
            if not self._steps.agent.hook_before:  # which may supply what is missing
                self._tools[call.name].bind(arguments)
        except ArgumentError as error:
            return str(error)
        return None

    async def answer(self, message: Message, refusals: dict[str, str], turn: list[Message]) -> None:
        """Make the calls side by side, and add a result for each, even if one stops the run."""
        tasks = [asyncio.ensure_future(self._result(call, refusals)) for call in message.calls]
        try:
            await asyncio.gather(*tasks)
        except StopProcessing:
            turn += map(_tool_message, message.calls, tasks)
            raise
        finally:
            for task in tasks:
                task.cancel()
        turn += map(_tool_message, message.calls, tasks)

    async def _result(self, call: ToolUse, refusals: dict[str, str]) -> str:
        answering.set(call.id)
        return result_text(await self._make(call, refusals), self._steps.redactions, call.id)

    async def _make(self, call: ToolUse, refusals: dict[str, str]) -> Any:
        # A tool can be missing here only if an operator has migrated the run.
        tool, approval = self._tools.get(call.name), self._steps.agent.spec.approval
        if call.id in refusals or not tool:
            return {"error": refusals.get(call.id, "That tool is no longer there.")}
        made = Invocation.of_json(tool, encode(decode(call.arguments), "the arguments"))
        try:
            return await self._steps.call(made, guarded=True)
        except Rejected as rejection:
            if approval and approval.on_rejection == "continue":
                return {"error": f"The call was not made: {rejection}"}
            raise


def _tool_message(call: ToolUse, task: "asyncio.Future[str]") -> Message:
    answered = task.done() and not task.cancelled() and not task.exception()
    text = task.result() if answered else UNFINISHED
    return Message("tool", text, call_id=call.id, tool=call.name)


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
