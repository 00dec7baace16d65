"""Under `approval.wait: false`: a call that needs approval is put off, and the model is told so."""

import asyncio
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, structs

from keylane import metrics
from keylane.agents import approvals
from keylane.agents.arguments import with_secrets
from keylane.agents.callables import Invocation
from keylane.agents.llm.identity import as_received, conversation_of
from keylane.agents.session_opening import attempts
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.engine.waits import microseconds
from keylane.journal import entries as e
from keylane.journal.conversation import deferrals
from keylane.journal.conversation.deferrals import DEFERRAL, Deferral, Deferred
from keylane.journal.exact import secrets_in
from keylane.journal.record import SalvagedRecord
from keylane.journal.values import arguments_digest
from keylane.messages.conversations import Message, ToolUse
from keylane.project.spec import Approval
from keylane.project.tools import Tool


def schema_digest(tool: Tool) -> str:
    return arguments_digest(tool.schema) if tool.in_worker else tool.schema_digest


class Deferring:
    """For one conversation."""

    put_off: tuple[str, ...] = ()  # `tools_put_off`, as of the model's latest reply

    def __init__(
        self, steps: Steps, session_id: str | None, turn: list[Message], decided_tool: str | None
    ) -> None:
        """`decided_tool` is that of the call whose decision has started the run."""
        self._steps, self._session_id, self._turn = steps, session_id, turn
        self._decided_tool = decided_tool
        self._terms = steps.agent.spec.approval or Approval()
        # The rest of a sequence could not go on from a reply that only says "later".
        self._defers = not (self._terms.wait or steps.outer)
        self._asked: dict[str, str] = {}  # tokens by call, whose rows may not be stored yet
        self._under_way: set[asyncio.Future[str | None]] = set()

    async def tools_put_off(self) -> tuple[str, ...]:
        """Those with approvals here, which a rule may no longer cover. Call it within a step."""
        whose = conversation_of(self._steps, self._session_id)
        return tuple(sorted(await self._steps.execution.host.tools_put_off(whose)))

    async def defer(self, said: ToolUse, call: Invocation, reason: str | None) -> str | None:
        """What the model is told in place of a result. None if the call goes its usual way."""
        steps = self._steps
        if not steps.takes(DEFERRAL, self._concerns(call)):
            return None
        perform = partial(self._perform, said, call, reason)
        asked = steps.replay.ask(DEFERRAL, call.tool.name, perform, call.request.digest)
        self._under_way.add(task := asyncio.ensure_future(self._announce(asked, call)))
        task.add_done_callback(self._under_way.discard)
        return await asyncio.shield(task)

    async def finish(self) -> None:
        """Before another call ends the run: an approval outlives that, so its owner is told."""
        await asyncio.gather(*self._under_way, return_exceptions=True)

    def abandon(self) -> None:
        for task in self._under_way:
            task.cancel()

    async def _announce(self, asked: "asyncio.Future[Any]", call: Invocation) -> str | None:
        if (outcome := await asked) is None:
            return None
        steps, token, terms = self._steps, outcome["token"], outcome.get("unannounced")
        if outcome["standing"] == "asked":
            wait = steps.execution.record.waits[token].opened
            terms = wait.deadline, wait.owner
        if terms:
            await steps.notify(
                steps.agent.notify, token, terms[0], terms[1] or "", self._detail(call)
            )
        return deferrals.TOLD[outcome["standing"]]

    def _concerns(self, call: Invocation) -> bool:
        """Even if no approval is needed now: a condition or a deploy may have changed that."""
        if call.tool.name in (self._decided_tool, *self.put_off):
            return True
        agent = self._steps.agent
        return self._defers and approvals.has_rule(agent, call.tool, call.request.arguments())

    def _detail(self, call: Invocation, reason: str | None = None) -> dict[str, Any]:
        return approvals.detail_of(
            reason or self._terms.message or f"Allow {call.tool.name}?", call
        )

    def _digest(self, call: Invocation) -> str:
        """It begins with the conversation's, by which `tools_put_off` finds it."""
        whose = conversation_of(self._steps, self._session_id)
        return whose + arguments_digest([whose, call.tool.name, as_received(call)])

    async def _unannounced(self, step: Step, token: str) -> tuple[int | None, str | None] | None:
        """Its deadline and owner, if a run that this one retries stopped short of `notify`."""
        earlier = (await attempts(step))[1:] if self._steps.agent.notify else ()
        journals = [await step.host.journal(run_id) for run_id in earlier]
        wait = deferrals.unannounced([SalvagedRecord(rows) for rows in journals if rows], token)
        return (wait.deadline, wait.owner) if wait else None

    async def _perform(
        self, said: ToolUse, call: Invocation, reason: str | None, step: Step
    ) -> e.Stored | None:
        await step.boundary()
        event, digest = step.recorder.record.event, self._digest(call)
        first = (
            event.decided.run_id if event.decided else min(await attempts(step) or [event.run_id])
        )
        known = await step.host.approvals_of(digest)
        found = deferrals.covering(known, first, event.decided.token if event.decided else None)
        if not (found or (reason and self._defers)):
            return None
        if found and found.standing == "joined":
            found = structs.replace(found, unannounced=await self._unannounced(step, found.token))
        deferred = None if found else await self._store(step, said, call)
        if not found or found.standing in ("joined", "approved"):
            awaits = {deferrals.AWAITS_APPROVAL: True}
            step.context = await step.values.store(awaits, "the context", exact=True)
        await step.boundary()
        # Nothing yields from here on: the wait shares a commit with the outcome.
        if not found and digest in self._asked:
            found = Deferral("joined", self._asked[digest])
        if not found:
            found = Deferral("asked", self._open(step, call, reason, digest), deferred)
        metrics.DEFERRED_CALLS.labels(self._steps.agent.name, found.standing).inc()
        secrets = deferred.secrets if deferred else ()
        return e.Stored(Raw(msgspec.json.encode(found)), secrets=secrets)

    async def _store(self, step: Step, said: ToolUse, call: Invocation) -> e.Stored:
        steps, context = self._steps, dict(self._steps.replay.results.added)
        context.pop(deferrals.AWAITS_APPROVAL, None)
        scope = steps.agent.spec.session.scope if steps.agent.spec.session else None
        deferred = Deferred(
            v=1,
            said=said,
            tool=call.tool.name,
            arguments=bytes(call.request.packed.json).decode(),
            schema=schema_digest(call.tool),
            wording=steps.wording(self._detail(call).get("defaults", {})),
            context={},
            removed=dict(steps.redactions.removed),
            signed=any(message.native for message in self._turn),
            session=(scope, self._session_id) if scope and self._session_id else None,
        )
        whole = msgspec.to_builtins(deferred) | {"context": context}
        stored = await step.values.store(whole, "the call and its context", exact=True)
        secrets = {*stored.secrets, *secrets_in(with_secrets(call).tree)}
        step.values.secrets.update(secrets)
        return structs.replace(stored, secrets=tuple(sorted(secrets)))

    def _open(self, step: Step, call: Invocation, reason: str | None, digest: str) -> str:
        recorder, terms = step.recorder, self._terms
        token = self._asked[digest] = recorder.unique("approval")
        deadline = recorder.now() + microseconds(terms.timeout, "timeout")
        shown = call.tool.name, self._detail(call, reason) | {"blocks": False}
        recorder.open_wait(
            step.state, token, "approval", terms.owner, deadline, *shown, call=digest
        )
        return token
