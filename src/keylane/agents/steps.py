"""The steps that every agent type is made of. These methods run on the replay loop."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from keylane.agents import approvals, hooks
from keylane.agents.arguments import Arguments
from keylane.agents.browser.approvals import StandingApprovals
from keylane.agents.callables import Invocation
from keylane.agents.content import content_of
from keylane.agents.context import Context, ContextWithGaps, ContextWithState
from keylane.agents.defaults import defaults_of
from keylane.agents.triggers import by_model
from keylane.agents.triggers.by_code import CallTriggers
from keylane.clock import to_datetime
from keylane.engine import standing
from keylane.engine.child_rows import is_triggered
from keylane.engine.execution import Execution
from keylane.engine.state.run_state import RunState
from keylane.engine.step import Step
from keylane.engine.tool_call import ToolCall, await_resolution
from keylane.engine.waits import DecisionStep
from keylane.errors import AbortTool, Rejected, StepFailed, WaitTimeout
from keylane.journal import ledger
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.entries import StepState
from keylane.journal.redactions import Redactions
from keylane.journal.requests import Request
from keylane.journal.values import (
    as_json,
    encode,
    masked_detail,
    request_digest,
)
from keylane.project.annotations import ORIGIN
from keylane.project.builtin.triggers import TRIGGERS
from keylane.project.model import BUILTIN_TOOLS, Agent
from keylane.project.spec import Approval
from keylane.project.tools import Function, Tool

# Given a call and why it needs approval, if it does. Returns what the model is told in its place.
Defer = Callable[[Invocation, str | None], Awaitable[str | None]]


class _PutOff(Exception):
    """Its argument is what the model is told."""


class Steps:
    """For one agent: the run's own, or a member of its sequence."""

    triggers_before: Callable[[Step], CallTriggers] | None = None
    amend_trigger: by_model.Amend | None = None  # once its session is open

    def __init__(
        self, execution: Execution, agent: Agent, payload: bytes, outer: tuple[Agent, ...] = ()
    ) -> None:
        """`outer` are the sequences that it is within, whose approval rules hold too."""
        self.execution = execution
        self.replay = execution.replay
        self.agent = agent
        self.outer = outer
        self._ruling = [each for each in (agent, *outer) if each.approval_rules]
        self._isolated = any(each.spec.isolation == "process" for each in (agent, *outer))
        self.payload = payload  # as JSON, before middleware
        self.input = payload  # the same, as its guardrails leave it
        # What its steps and ids are named after. No rename changes it while a run is going on.
        own, admitted_as = agent is execution.agent, execution.record.event.agent
        self.name = admitted_as if own else execution.host.names.original(agent.name)
        self._context_name = admitted_as if own else agent.name

    @cached_property
    def _standing(self) -> StandingApprovals:
        return StandingApprovals()

    @cached_property
    def headers(self) -> HiddenHeaders:
        return HiddenHeaders(self.execution.record.payload)

    @property
    def redactions(self) -> Redactions:
        return self.replay.redactions

    def context(self) -> Context:
        results, event = self.replay.results, self.execution.record.event
        if not (results.lost or self.replay.state):
            return Context(event, results.added, self._context_name, self.payload)
        kind = ContextWithState if self.replay.state else ContextWithGaps
        context = kind(event, results.added, self._context_name, self.payload)
        if self.replay.state and isinstance(context, ContextWithState):
            context.begin_with(self.replay.state.tree)
        context.lost, context.on_miss = results.lost, self.execution.recorder.note_miss
        return context

    def json_context(self) -> dict[str, Any]:
        """For conditions and keys."""
        return dict(as_json(self.context().whole()))

    @property
    def shows_origin(self) -> bool:
        """A model gets `_kafka` only if its prompt speaks of it."""
        spec = self.agent.spec
        return spec.type == "llm" and ORIGIN in (spec.system_prompt or "")

    def content(self) -> dict[str, Any]:
        if self.agent.spec.type == "llm":
            record = self.execution.record
            triggered = not self.outer and is_triggered(record.event)
            session = self.agent.spec.session
            key = session.payload_path if session and session.scope else None
            return content_of(self.input, record.collects, triggered, self.shows_origin, key)
        return {"role": "user", "parts": [{"text": self.input.decode()}]}

    def takes(self, kind: str, wanted: object) -> bool:
        """Whether to ask for an optional step. The record decides as long as it reaches.

        So adding a hook, or changing a condition, does not make a stored run diverge.
        """
        if not (stored := self.replay.upcoming()):
            return bool(wanted)
        # A sequence and its members each have middleware, so the kind alone is not enough.
        mine = kind not in hooks.HOOK_NAMES or stored.asked.name == self.name
        return stored.asked.kind == kind and mine

    def hook(self, kind: str, function: Function | None, *arguments: Any) -> asyncio.Future[Any]:
        return hooks.ask(self, kind, function, *arguments)

    async def rerun_middleware(self, step: Step, context: Context | None) -> None:
        await hooks.rerun_middleware(self, step, context)

    def call(
        self, call: Invocation, *, guarded: bool = False, defer: Defer | None = None
    ) -> Awaitable[Any]:
        """A tool call, with the agent's hooks and approval rules.

        A model's call is `guarded`: its failure is its result, and so it first waits for an
        operator while an earlier call to the tool is unknown.
        """
        if not self.replay.state:
            return self._call(call, guarded, defer)
        return self._call_with_state(self.replay.state, call, guarded, defer)

    async def _call_with_state(
        self, state: RunState, call: Invocation, guarded: bool, defer: Defer | None
    ) -> Any:
        """A model's calls take turns, for it cannot know which of them change the same thing."""
        may_change = call.tool.takes_context or self.agent.hook_before or self.agent.hook_after
        async with self._state_turn if guarded and may_change else nullcontext():
            self.require_sound_state()
            result = await self._call(call, guarded, defer)
            await self.review_state()
            if guarded:
                state.raise_fault()
            return result

    def require_sound_state(self) -> None:
        """Before a new effect of a run that is bound to fail. A handler's is let through."""
        if (state := self.replay.state) and not self.replay.loop.handled():
            state.sync()
            state.raise_fault()

    @cached_property
    def _state_turn(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def review_state(self, at_end: bool = False) -> None:
        """Ask a person whether to go on without the inherited changes that no longer fit."""
        if not (state := self.replay.state) or self.replay.cancelled:
            return
        if at_end:
            state.take_unasked()
            state.doubt_amendment()
        if state.doubts and not state.fault:
            doubts, state.doubts = " ".join(state.doubts), []
            terms = self.execution.agent.spec.approval or Approval()
            try:
                await self.approval(
                    f"{doubts} Go on without that change?", terms.owner, terms.timeout
                )
            except (Rejected, WaitTimeout, StepFailed) as refusal:
                state.fail(
                    f"{doubts} Nobody allowed the run to go on without that change: {refusal}"
                )

    def _call(self, call: Invocation, guarded: bool, defer: Defer | None) -> Awaitable[Any]:
        agent, record = self.agent, self.execution.record
        surrounded = agent.hook_before or agent.hook_after or self._ruling or guarded
        has_past = record.has_predecessor or record.has_doubts
        if surrounded or has_past or self.replay.upcoming():
            return self._surrounded_call(call, guarded, defer)
        return self._ask_tool("tool", call)

    def call_own(self, call: Invocation) -> Awaitable[Any]:
        """A call to a tool that only looks at what the run has, so no hook or rule applies."""
        return self._ask_tool("tool", call)

    async def _surrounded_call(self, call: Invocation, guarded: bool, defer: Defer | None) -> Any:
        agent, name = self.agent, call.tool.short_name
        if not call.approved and self.takes("before_tool", agent.hook_before):
            params = call.request.arguments()
            try:
                changes = await self.hook("before_tool", agent.hook_before, name, params)
            except AbortTool as abort:
                return abort.result
            if not isinstance(changes, dict | None):
                raise StepFailed("the `before` hook must return changes to params, or None")
            call = call.with_arguments(params | changes) if changes else call
        try:
            result = await self._permitted_call(call, guarded, defer)
        except _PutOff as put_off:  # the `after` hook is for the run that makes it
            return put_off.args[0]
        except StepFailed as failure:
            if not guarded:
                raise
            result = {"error": str(failure)}
        if self.takes("after_tool", agent.hook_after):
            given = name, call.request.arguments(), result
            changed = await self.hook("after_tool", agent.hook_after, *given)
            return result if changed is None else changed
        return result

    async def _permitted_call(self, call: Invocation, guarded: bool, defer: Defer | None) -> Any:
        tool, request, record = call.tool, call.request, self.execution.record
        if guarded and self._next_is("resolution", call, lambda: record.unknown_calls(tool.name)):
            resolved = await self.replay.ask(
                "resolution", tool.name, lambda s: await_resolution(s, tool.name, request.digest)
            )
            if resolved:
                return resolved[0]
        if record.inherited_at:
            await self.review_standing(call)
        reason, ruling = self._approval_for(call)
        arguments = request.packed.json
        subject = self.agent.builtin_tools and self._standing.subject(tool.name, arguments)
        approved = bool(subject) and self._standing.spend(subject)
        # A browser's page would be gone by the time of a linked run.
        if defer and not subject and (told := await defer(call, reason)):
            raise _PutOff(told)
        if self._next_is("approval", call, lambda: reason and not approved):
            approved = True
            try:
                await self._approve_call(call, reason or "", ruling)
            except Rejected as rejection:
                if not approvals.repeats_after_a_restart(record, call):
                    raise
                raise StepFailed(
                    f"This call was made before, and was not made again: {rejection}"
                ) from None
            if record.inherited_at:
                await self.review_standing(call, approved=True)
        made = self._ask_tool("tool", call)
        return await (self._standing.follow(made, subject, approved) if subject else made)

    async def _approve_call(self, call: Invocation, message: str, ruling: Agent) -> None:
        """An approval covers the defaults that it showed. Others need another."""
        terms = ruling.spec.approval or Approval()
        while True:
            stored = self.replay.upcoming()
            given = await self.approval(message, terms.owner, terms.timeout, call, ruling.notify)
            outdated = partial(self._showed_other_defaults, stored, call)
            if not (given and self._next_is("approval", call, outdated)):
                return
            message = f"A deploy changed the defaults of {call.tool.name}. Allow it with these?"

    def _showed_other_defaults(self, approval: StepState | None, call: Invocation) -> bool:
        if not (approval and approval.wait):
            return False
        shown = self.execution.record.waits[approval.wait].opened.wording
        return bool(shown and self.has_other_defaults(call, shown))

    def has_other_defaults(self, call: Invocation, shown: str) -> bool:
        """Under one deployment they count as the same, though one may differ between workers."""
        now = self.wording(defaults_of(call))
        return all(a != b for a, b in zip(shown.split("/"), now.split("/"), strict=True))

    def wording(self, defaults: dict[str, Any]) -> str:
        digest = request_digest(encode(defaults, "the defaults"))
        return f"{self.execution.host.project.deployment}/{digest}"

    def _next_is(self, kind: str, call: Invocation, wanted: Callable[[], object]) -> bool:
        if not (stored := self.replay.upcoming()):
            return bool(wanted())
        return stored.asked.kind == kind and call.request.is_named(stored.asked.name)

    async def review_standing(self, call: Invocation | None, approved: bool = False) -> None:
        """Before a write, and with no call before the run completes."""
        execution, request = self.execution, call and call.request
        writes = not (call and call.tool.declaration.read_only)
        is_new = writes and not self.replay.upcoming()
        due = is_new and standing.is_in_question(execution, request, approved)
        if self.takes(standing.KIND, due):
            await self.replay.ask(
                standing.KIND, "", lambda step: standing.review(step, request, approved)
            )

    def _approval_for(self, call: Invocation) -> tuple[str | None, Agent]:
        """Why the call needs approval, if it does, and on whose terms."""
        record, stored = self.execution.record, self.replay.upcoming()
        if stored and stored.finished:
            return None, self.agent  # the record says whether it was asked for
        if record.inherited and ledger.is_settled(ledger.earlier_call(record, call.request)):
            return None, self.agent  # it takes the stored result, and calls nothing
        reason = approvals.for_the_ledger(record, call, self.execution.agent)
        for agent in () if call.approved else self._ruling:
            if ruled := approvals.for_the_rules(agent, call, self.context().whole()):
                return reason or ruled, agent
        return reason, self.agent

    def _ask_tool(self, kind: str, call: Invocation) -> asyncio.Future[Any]:
        inputs, spec, tool = Arguments(self, call), self.agent.spec, call.tool
        # The browser's tools keep their window in the worker, and Chromium has its own processes.
        isolated = self._isolated and not tool.in_worker and tool.name not in BUILTIN_TOOLS

        is_trigger = TRIGGERS.get(tool.name) is tool
        by_request = is_trigger or tool.declaration.read_only
        scope = self.replay.nth(tool.name, call.request.digest) if by_request else ()

        def perform(step: Step) -> Awaitable[Any]:
            if is_trigger:
                return by_model.perform(
                    self.execution, call, inputs, scope, self.amend_trigger, step
                )
            step.exact, step.new_triggers = call.typed, partial(CallTriggers, self.execution, scope)
            if tool is self.agent.tool and self.execution.record.has_parent:
                step.exact = step.or_json = True
            return ToolCall(step, tool, inputs, spec, isolated).perform()

        if kind == "notify":
            return self.replay.ask(kind, tool.name, perform)
        typed_by = tool if call.typed else None
        return self.replay.ask(
            kind, tool.name, perform, call.request, reports=True, typed_by=typed_by
        )

    async def approval(
        self,
        message: str,
        owner: str,
        timeout: float,
        call: Invocation | None = None,
        notify: Tool | None = None,
    ) -> Any:
        name, detail = call.tool.name if call else "", approvals.detail_of(message, call)
        defaults = detail.get("defaults", {})
        request, wording = (call.request, self.wording(defaults)) if call else (None, None)
        go_on, execution = None, self.execution
        if call and call.typed:
            go_on = partial(approvals.go_on_without, execution.recorder, call, execution.agent)
        wait = DecisionStep(
            self.replay, "approval", name, owner, timeout, detail, request, go_on, wording
        )
        try:
            await self.notify(notify or self.agent.notify, wait.token, wait.deadline, owner, detail)
            return await wait.decided
        finally:
            wait.decided.cancel()

    async def notify(
        self, notify: Tool | None, token: str, due: int | None, owner: str, detail: dict[str, Any]
    ) -> None:
        if not self.takes("notify", notify and not self.execution.record.cancelling) or not notify:
            return
        deadline = to_datetime(due or 0).isoformat()
        offered = masked_detail(detail, self.execution.values.secrets)
        offered |= {"token": token, "owner": owner, "deadline": deadline}
        offered["resume_token"] = token
        offered = notify.accepted(offered)
        # If the owner cannot be told, the approval is still in the inbox.
        with suppress(StepFailed):
            request = Request.of(notify.name, offered)
            await self._ask_tool("notify", Invocation(notify, request, typed=True))
