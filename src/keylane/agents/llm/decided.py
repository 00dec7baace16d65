"""The run that a decision starts: it goes on where the run that asked would have waited.

That run's input guardrails, `before` middleware and `before` hook have had their say, so this one
takes over what they left, and does not run them again.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import structs

from keylane.agents.callables import Invocation
from keylane.agents.llm.deferring import schema_digest
from keylane.agents.session_opening import guards_output
from keylane.agents.steps import Steps
from keylane.artifacts.folder import ArtifactError
from keylane.engine.step import Step
from keylane.errors import Rejected, StepFailed
from keylane.journal import entries as e
from keylane.journal import redactions
from keylane.journal.conversation import deferrals, restarts
from keylane.journal.conversation.deferrals import Deferred
from keylane.journal.conversation.drafts import TurnReader
from keylane.journal.conversation.replies import ModelAnswer
from keylane.journal.guardrails import Finding
from keylane.journal.record import SalvagedRecord
from keylane.journal.values import decode, encode
from keylane.messages.commands import Decided
from keylane.messages.conversations import Message
from keylane.project.tools import Tool

CARRIED = "(before the approval)"  # no rule can have this name
_NOTICE = "[A notice from the system. The user did not write it, and does not see it. {}]"
_REFUSED = {"rejected": "was rejected", "expired": "did not come before its deadline"}


async def take_over(steps: Steps, decided: Decided) -> "DecidedCall":
    if steps.agent.spec.type != "llm":
        raise _not_made(f"a deploy has made {steps.agent.name} an agent with no model")

    async def perform(step: Step) -> e.Stored:
        await step.boundary()
        stored = deferrals.stored_call(await step.host.journal(decided.run_id), decided.token)
        if not stored:
            raise _not_made(
                f"the run that asked for it, {decided.run_id}, no longer has it on record. If "
                "PostgreSQL was restored, the call may have been made before that"
            )
        misfits: list[str] = []
        try:
            whole = step.values.load(await step.values.fetch(stored), misfits)
        except ArtifactError as error:
            raise _not_made(str(error)) from None
        if misfits:
            raise _not_made(f"its context no longer fits the code: {misfits[0]}")
        if context := whole["context"]:
            step.context = await step.values.store(context, "the context", exact=True)
        step.values.secrets.update(stored.secrets)
        own = await step.values.store(whole | {"context": {}}, "the call")
        return structs.replace(own, secrets=stored.secrets)

    deferred = msgspec.convert(await steps.replay.ask(deferrals.DECISION, "", perform), Deferred)
    if deferred.removed:

        async def carry(_: Step) -> Finding:  # for whoever reads the turn from the journal
            return Finding(CARRIED, "input", "redacted", removed=deferred.removed)

        await steps.replay.ask(redactions.KIND, f"{steps.name} input {CARRIED}", carry)
        steps.redactions.add(deferred.removed)
        steps.input = encode(steps.redactions.value(decode(steps.input)), "the payload")
    return DecidedCall(steps, decided, deferred)


def _not_made(why: str) -> StepFailed:
    return StepFailed(f"the call whose approval was decided is not made: {why}")


class DecidedCall:
    def __init__(self, steps: Steps, decided: Decided, deferred: Deferred) -> None:
        self.tool, self.session = deferred.tool, deferred.session
        self.approved = decided.outcome == "approved"
        self._steps, self._decided, self._deferred = steps, decided, deferred
        self._earlier: list[Message] | None = None

    @property
    def _refusal(self) -> str:
        reason = self._decided.reason
        return _REFUSED[self._decided.outcome] + (f": {reason}" if reason else "")

    @property
    def notice(self) -> Message:
        """It stands where a user's message would."""
        said = self._deferred.said
        if self.approved:
            text = f"Your call to {said.name} has been approved. Tell the user what comes of it."
        else:
            text = (
                f"Your call to {said.name} with {said.arguments} was not made. Tell the user, and "
                f"do not repeat it. Its approval {self._refusal}"
            )
        return Message("user", _NOTICE.format(text))

    @property
    def closing(self) -> list[Message]:
        """A provider that signs its model's calls refuses an unsigned one in the present turn."""
        asked = Message("user", _NOTICE.format("Now tell the user what came of that call."))
        return [Message("assistant", "Understood."), asked] if self._deferred.signed else []

    def check_rejection(self) -> None:
        terms = self._steps.agent.spec.approval
        if terms and terms.fails_linked_run and not self._steps.replay.upcoming():
            raise Rejected(f"the approval {self._refusal}")

    async def reply(self, question: Message) -> Message:
        """With the call, as if the model had made it now."""
        call = structs.replace(self._deferred.said, id=f"approved_{self._decided.token[:16]}")
        message = Message("assistant", calls=(call,))

        async def perform(_: Step) -> ModelAnswer:
            return ModelAnswer("", message, question=question)

        await self._steps.replay.ask(deferrals.APPROVED, "", perform)
        return message

    def invocation(self, tool: Tool | None) -> Invocation:
        """Of the agent's present tool of that name. A retry after a rollback makes the call."""
        steps, deferred = self._steps, self._deferred
        if not tool:
            raise _not_made(f"{steps.agent.name} no longer has the tool {deferred.tool}")
        call = Invocation.of_json(tool, deferred.arguments.encode())._replace(approved=True)
        stored = steps.replay.upcoming()
        if not (stored and (stored.attempts or stored.finished)):
            if schema_digest(tool) != deferred.schema:
                raise _not_made(f"the parameters of {tool.name} have changed since")
            if steps.has_other_defaults(call, deferred.wording):
                raise _not_made(f"the defaults of {tool.name} have changed since")
        return call

    async def earlier_turns(self) -> list[Message]:
        """Those that led to the call, where no session has them. Call it within a step."""
        if self._earlier is None:
            messages: list[Message] = []
            decided: Decided | None = self._decided
            while decided and (rows := await self._steps.execution.host.journal(decided.run_id)):
                record = SalvagedRecord(rows)
                messages, decided = [*await self._turn_of(record), *messages], record.event.decided
            self._earlier = messages
        return list(self._earlier)

    async def _turn_of(self, record: SalvagedRecord) -> list[Message]:
        steps, values = self._steps, self._steps.execution.values

        def load(value: e.Stored) -> Any:
            return decode(values.json(value))

        for value in (*record.stored_values(), record.ended.output if record.ended else e.NOTHING):
            with suppress(ArtifactError):
                await values.fetch(value)
        questions = (restarts.question_in(step, load) for step in record.steps)
        if not (question := next(filter(None, questions), None)):
            return []
        guardrails = [step for step in record.steps if step.asked.kind == redactions.KIND]
        terms = bool(steps.agent.hook_after), guards_output(steps), guardrails, steps.headers
        reader = TurnReader(*terms, {}, load)
        return reader.read(question, record.steps, reader.last_word(record.ended))
