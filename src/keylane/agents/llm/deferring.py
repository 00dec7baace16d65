"""Under `approval.wait: false`: a call that needs approval is put off, and the model is told so."""

from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, structs

from keylane import metrics
from keylane.agents import approvals
from keylane.agents.arguments import with_secrets
from keylane.agents.callables import Invocation
from keylane.agents.session_opening import attempts
from keylane.agents.steps import Steps
from keylane.engine.step import Step
from keylane.engine.waits import microseconds
from keylane.journal import entries as e
from keylane.journal.conversation import deferrals
from keylane.journal.conversation.deferrals import DEFERRAL, Deferral, Deferred
from keylane.journal.conversation.doubts import as_compared
from keylane.journal.exact import secrets_in
from keylane.journal.values import arguments_digest, decode
from keylane.lanes.keys import DotPath
from keylane.messages.conversations import Message, ToolUse
from keylane.project.spec import Approval
from keylane.project.tools import Tool


def schema_digest(tool: Tool) -> str:
    return arguments_digest(tool.schema) if tool.in_worker else tool.schema_digest


class Deferring:
    """For one conversation."""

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

    async def defer(self, said: ToolUse, call: Invocation, reason: str | None) -> str | None:
        """What the model is told in place of a result. None if the call goes its usual way."""
        steps, tool = self._steps, call.tool
        if not (self._defers or self._decided_tool or steps.replay.upcoming()) or not steps.takes(
            DEFERRAL, self._concerns(call)
        ):
            return None
        perform = partial(self._perform, said, call, reason)
        outcome = await steps.replay.ask(DEFERRAL, tool.name, perform, call.request.digest)
        if outcome is None:
            return None
        if outcome["standing"] == "asked":
            wait = steps.execution.record.waits[outcome["token"]].opened
            told = wait.token, wait.deadline, wait.owner or "", self._detail(call)
            await steps.notify(steps.agent.notify, *told)
        return deferrals.TOLD[outcome["standing"]]

    def _concerns(self, call: Invocation) -> bool:
        """Even if no approval is needed now: a condition or a deploy may have changed that."""
        if call.tool.name == self._decided_tool:
            return True
        agent = self._steps.agent
        return self._defers and approvals.has_rule(agent, call.tool, call.request.arguments())

    def _detail(self, call: Invocation, reason: str | None = None) -> dict[str, Any]:
        return approvals.detail_of(
            reason or self._terms.message or f"Allow {call.tool.name}?", call
        )

    def _digest(self, call: Invocation) -> str:
        """Several people may share a lane, and a tool may take its customer from the context."""
        event, path = self._steps.execution.record.event, self._steps.agent.spec.subject
        subject = DotPath(path).find(decode(self._steps.payload)) if path else None
        whose = [event.lane, event.tenant, self._session_id, subject]
        return arguments_digest([*whose, call.tool.name, as_compared(call.request.arguments())])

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
