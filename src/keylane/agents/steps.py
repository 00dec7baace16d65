"""The steps that every agent type is made of. These methods run on the replay loop."""

import asyncio
from contextlib import suppress
from functools import cached_property
from typing import Any

from keylane.agents.arguments import Arguments
from keylane.agents.browser.approvals import StandingApprovals
from keylane.agents.context import Context
from keylane.clock import to_datetime
from keylane.engine.execution import Execution
from keylane.engine.step import Abandoned, CutOff, Step
from keylane.engine.tool_call import ToolCall, await_resolution
from keylane.engine.waits import DecisionStep
from keylane.errors import AbortTool, StepFailed, StopProcessing
from keylane.journal.failures import describe
from keylane.journal.values import decode, encode, request_digest
from keylane.project.model import Agent
from keylane.project.spec import Approval
from keylane.project.tools import Function, Tool

_HOOK_NAMES = {
    "before": "the `before` middleware",
    "after": "the `after` middleware",
    "before_tool": "the `before` hook",
    "after_tool": "the `after` hook",
}


class Steps:
    """For one agent: the run's own, or a member of its sequence."""

    def __init__(self, execution: Execution, agent: Agent, payload: bytes) -> None:
        self.execution = execution
        self.replay = execution.replay
        self.agent = agent
        self.payload = payload  # as JSON, before middleware
        # What its steps and ids are named after. No rename changes it while a run is going on.
        own, admitted_as = agent is execution.agent, execution.record.event.agent
        self.name = admitted_as if own else execution.host.names.original(agent.name)
        self._context_name = admitted_as if own else agent.name

    @cached_property
    def _standing(self) -> StandingApprovals:
        return StandingApprovals()

    def context(self) -> Context:
        return Context(
            self.execution.record.event, self.replay.added, self._context_name, self.payload
        )

    def content(self) -> dict[str, Any]:
        return {"role": "user", "parts": [{"text": self.payload.decode()}]}

    def takes(self, kind: str, wanted: object) -> bool:
        """Whether to ask for an optional step. The record decides as long as it reaches.

        So adding a hook, or changing a condition, does not make a stored run diverge.
        """
        if not (stored := self.replay.upcoming()):
            return bool(wanted)
        # A sequence and its members each have middleware, so the kind alone is not enough.
        mine = kind not in _HOOK_NAMES or stored.asked.name == self.name
        return stored.asked.kind == kind and mine

    def hook(self, kind: str, function: Function | None, *arguments: Any) -> asyncio.Future[Any]:
        """Middleware or a hook, as a step. It is not retried, but runs again if cut off."""
        given = encode(arguments, f"the input of {_HOOK_NAMES[kind]}")

        async def perform(step: Step) -> Any:
            values, context = decode(given), self.context()
            try:
                result = await self._invoke(step, kind, function, (*values, context))
            finally:
                await context.keep(step)
            # `before` middleware may change the content in place, and return nothing.
            return values[0] if result is None and kind == "before" else result

        return self.replay.ask(kind, self.name, perform)

    async def _invoke(
        self, step: Step, kind: str, function: Function | None, arguments: tuple[Any, ...]
    ) -> Any:
        if not function:  # a deploy has removed it
            return None
        try:
            return await step.invoke(function, arguments)
        except (StopProcessing, Abandoned):
            raise
        except CutOff:  # unless the run is ending, it is about to be resumed from its record
            await step.boundary()
            return await self._invoke(step, kind, function, arguments)
        except Exception as error:
            if isinstance(error, AbortTool) and kind == "before_tool":
                raise
            raise StepFailed(f"{_HOOK_NAMES[kind]} failed: {describe(error)}") from None

    async def rerun_middleware(self, step: Step, context: Context | None) -> None:
        """Before a retry. It can renew the context, but the call keeps its arguments."""
        if self.agent.spec.retry_options.rerun_middleware:
            arguments = self.content(), self.context() if context is None else context
            await self._invoke(step, "before", self.agent.middleware_before, arguments)

    async def call(
        self, tool: Tool, arguments: bytes, *, strict: bool = True, guarded: bool = False
    ) -> Any:
        """A tool call, with the agent's hooks and approval rules. `arguments` is a JSON object.

        A model's call is `guarded`: its failure is its result, and so it first waits for an
        operator while an earlier call to the tool is unknown.
        """
        agent, name = self.agent, tool.short_name
        if self.takes("before_tool", agent.hook_before):
            params = decode(arguments)
            try:
                changes = await self.hook("before_tool", agent.hook_before, name, params)
            except AbortTool as abort:
                return abort.result
            if not isinstance(changes, dict | None):
                raise StepFailed("the `before` hook must return changes to params, or None")
            arguments = encode(params | (changes or {}), "the arguments")
        try:
            result = await self._permitted_call(tool, arguments, strict, guarded)
        except StepFailed as failure:
            if not guarded:
                raise
            result = {"error": str(failure)}
        if self.takes("after_tool", agent.hook_after):
            given = name, decode(arguments), result
            changed = await self.hook("after_tool", agent.hook_after, *given)
            return result if changed is None else changed
        return result

    async def _permitted_call(
        self, tool: Tool, arguments: bytes, strict: bool, guarded: bool
    ) -> Any:
        request, record = request_digest(arguments), self.execution.record
        if guarded and self._next_is("resolution", tool, record.unknown_calls(tool.name)):
            resolved = await self.replay.ask(
                "resolution", tool.name, lambda s: await_resolution(s, tool.name, request)
            )
            if resolved:
                return resolved[0]
        reason = self._approval_reason(tool, arguments, request)
        subject = self.agent.builtin_tools and self._standing.subject(tool.name, arguments)
        approved = bool(subject) and self._standing.spend(subject)
        if self._next_is("approval", tool, reason and not approved):
            approved = True
            terms = self.agent.spec.approval or Approval()
            await self.approval(reason or "", terms.owner, terms.timeout, tool, decode(arguments))
        call = self._ask_tool("tool", tool, arguments, request, strict)
        return await (self._standing.follow(call, subject, approved) if subject else call)

    def _next_is(self, kind: str, tool: Tool, wanted: object) -> bool:
        stored = self.replay.upcoming()
        return (
            (stored.asked.kind, stored.asked.name) == (kind, tool.name) if stored else bool(wanted)
        )

    def _approval_reason(self, tool: Tool, arguments: bytes, request: str) -> str | None:
        agent, record = self.agent, self.execution.record
        if tool.name in record.inherited_tools:
            earlier = record.inherited_call(tool.name, request)
            if not earlier:
                return f"An earlier run or plan already called {tool.name}. This is a new call."
            if earlier.effect == "verified":
                return None  # it takes the stored result, and calls nothing
        terms = agent.spec.approval
        if terms and agent.needs_approval(tool.name, decode(arguments), self.context()):
            return terms.message or f"Allow {tool.name}?"
        return None

    def _ask_tool(
        self, kind: str, tool: Tool, arguments: bytes, request: str | None, strict: bool
    ) -> asyncio.Future[Any]:
        inputs, spec = Arguments(self, tool, arguments, strict=strict), self.agent.spec
        return self.replay.ask(
            kind,
            tool.name,
            lambda step: ToolCall(step, tool, inputs, spec).perform(),
            request,
            reports=kind == "tool",
        )

    async def approval(
        self,
        message: str,
        owner: str,
        timeout: float,
        tool: Tool | None = None,
        arguments: Any = None,
    ) -> Any:
        name = tool.name if tool else ""
        detail = {"message": message, "tool": name or None, "arguments": arguments}
        wait = DecisionStep(self.replay, "approval", name, owner, timeout, detail)
        try:
            await self._notify(wait, owner, detail)
            return await wait.decided
        finally:
            wait.decided.cancel()

    async def _notify(self, wait: DecisionStep, owner: str, detail: dict[str, Any]) -> None:
        notify = self.agent.notify
        if not self.takes("notify", notify) or not notify:
            return
        deadline = to_datetime(wait.deadline or 0).isoformat()
        offered = detail | {"token": wait.token, "owner": owner, "deadline": deadline}
        offered["resume_token"] = wait.token
        offered = notify.accepted(offered)
        # If the owner cannot be told, the approval is still in the inbox.
        with suppress(StepFailed):
            await self._ask_tool("notify", notify, encode(offered, "the request"), None, False)
