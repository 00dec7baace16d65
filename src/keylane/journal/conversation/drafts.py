"""The turn of a run that ended without saving one, worked out from its journal.

A run may be cancelled or aborted with none of its code running. So it leaves a draft when it
opens its session, and whoever next needs the session finishes that.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from keylane.journal import entries as e
from keylane.journal import redactions
from keylane.journal.changes import as_text
from keylane.journal.conversation import deferrals, doubts, turns
from keylane.journal.conversation.doubts import Decisions
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.conversation.replies import FailedAttempt, ModelAnswer
from keylane.journal.conversation.tool_results import result_text
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.sessions import Closing
from keylane.messages.conversations import Message, ToolUse, Turn
from keylane.messages.dispatch import Admit

# Of a text in a request that the provider refused. Whole, it would fail every later run too.
MAX_REFUSED = 2000
NOT_MADE = "The run ended before this call was made."
NO_RESULT = "The call was made and succeeded, but its result is not available."
FILTERED = "[The provider's content filter refused this message.]"
RESTARTED = "[A newer message came before I replied. The calls above stand as shown.]"
# A session keeps it before it is known what becomes of the run that has those messages.
REDONE = "[Earlier messages. They come again below, unless they were later blocked or withdrawn.]"
_NO_ANSWER = ModelAnswer("", Message("assistant"))

Load = Callable[[e.Stored], Any]  # raises LookupError for a value that cannot be had


class Draft(Struct, frozen=True, kw_only=True, omit_defaults=True):
    v: Literal[1]
    run_id: str
    agent: str
    slot: str
    replaces: tuple[str, ...] = ()
    seed: str  # of the plan
    number: int  # how often the run had opened a session before
    hooked: bool = False  # an `after` hook stands between a tool's result and the model
    guarded: bool = False  # the agent has output guardrails
    question: Message
    within: tuple[str, ...] = ()


decode_draft = msgspec.json.Decoder(Draft).decode


def is_opening(step: e.StepState) -> bool:
    return (step.asked.kind, step.asked.name) == ("session", "open")


def shortened(message: Message) -> Message:
    if len(message.text) <= MAX_REFUSED:
        return message
    note = f"[These are the first {MAX_REFUSED} of {len(message.text)} characters.]"
    return structs.replace(message, text=f"{message.text[:MAX_REFUSED]}\n\n{note}")


class Unfinished:
    """Fetch its `values` and the decisions of its `doubts`, and then ask for its `closing`."""

    def __init__(self, text: str, rows: Sequence[e.Row]) -> None:
        self._text, self.draft = text, decode_draft(text)
        self._record = record = _plan(rows, self.draft.seed)
        steps = record.steps if record else []
        opened = [step.asked.step for step in steps if is_opening(step)]
        self.began = self.draft.number < len(opened)
        self._steps = steps[opened[self.draft.number] + 1 :] if self.began else []
        self._guardrails = [step for step in steps if step.asked.kind == redactions.KIND]

    @property
    def doubts(self) -> list[str]:
        return [step.effect_token for step in self._steps if step.effect == "unknown"]

    @property
    def values(self) -> Iterator[e.Stored]:
        for step in (*self._guardrails, *self._steps):
            yield step.finished.result if step.finished else step.result
        if self._record and self._record.ended:
            yield self._record.ended.output

    def closing(
        self, life: int, history: turns.History, decisions: Decisions, load: Load
    ) -> Closing:
        draft, body = self.draft, None
        earlier = turns.attempts_in(history, draft.replaces, draft.slot)
        if not self._was_saved() and (messages := self._messages(decisions, load)):
            turn = Turn(1, draft.run_id, turns.merged(earlier, messages), draft.agent, draft.slot)
            body = as_text(structs.replace(turn, within=draft.within))
        replaced = [number for number, _ in earlier] if body else []
        return Closing(
            life=life,
            run_id=draft.run_id,
            slot=draft.slot,
            draft=self._text,
            body=body,
            replaced=replaced,
        )

    def _messages(self, decisions: Decisions, load: Load) -> list[Message]:
        """A restarted run's events are in its successor's turn, if it collects."""
        draft, record = self.draft, self._record
        ended = record.ended if record else None
        headers = HiddenHeaders(record.payload if record else b"{}")
        reader = TurnReader(draft.hooked, draft.guarded, self._guardrails, headers, decisions, load)
        if not (record and ended and ended.restarted_by):
            return reader.read(draft.question, self._steps, reader.last_word(ended))
        if not record.collects:
            return reader.read(draft.question, self._steps, RESTARTED)
        messages = reader.read(Message("user", REDONE), self._steps, RESTARTED)
        return messages if any(message.calls for message in messages) else []

    def _was_saved(self) -> bool:
        """As by a worker of 0.1.0, which knows nothing of drafts."""
        save = next((step for step in self._steps if step.asked.kind == "session"), None)
        return bool(save and _returned(save))


def _returned(step: e.StepState) -> bool:
    return bool(step.finished and not step.finished.failure)


def _plan(rows: Sequence[e.Row], seed: str) -> Record | None:
    """The run as it stood before any plan that followed this one."""
    seeds = [
        (at, entry.seed)
        for at, row in enumerate(rows)
        for entry in (row.entries if isinstance(row, e.Checkpoint) else ())
        if isinstance(entry, e.Started) and entry.seed
    ]
    began = next((at for at, each in seeds if each == seed), None)
    if began is None or not isinstance(rows[0], Admit):
        return None
    return SalvagedRecord(rows[: next((at for at, _ in seeds if at > began), None)])


class TurnReader:
    """`hooked` and `guarded` are as in a `Draft`."""

    def __init__(
        self,
        hooked: bool,
        guarded: bool,
        guardrails: list[e.StepState],
        headers: HiddenHeaders,
        decisions: Decisions,
        load: Load,
    ) -> None:
        self._hooked, self._guarded = hooked, guarded
        self._decisions, self._load = decisions, load
        self._redactions, self._headers = redactions.Redactions(), headers
        self._withholds = False  # it is not known what must be removed from a result
        for step in guardrails:
            try:
                if isinstance(found := self._result(step), dict):
                    self._redactions.add(found.get("removed") or {})
            except LookupError:
                self._withholds = True

    def _result(self, step: e.StepState) -> Any:
        return self._load(step.finished.result) if step.finished else None

    def read(self, question: Message, steps: list[e.StepState], last_word: str) -> list[Message]:
        """A final reply is left out: nobody got it, and no guardrail has passed it."""
        rounds: list[tuple[ModelAnswer, list[e.StepState]]] = []
        fault = None
        for step in steps:
            is_reply = step.asked.kind in ("model", deferrals.APPROVED) and not step.asked.name
            if is_reply and _returned(step):
                outcome = self._reply(step)
                fault = outcome.kind if isinstance(outcome, FailedAttempt) else None
                if not isinstance(outcome, FailedAttempt):
                    rounds.append((outcome or _NO_ANSWER, []))
            elif rounds:
                rounds[-1][1].append(step)
        refused = fault == "filtered" and not rounds
        messages = [Message("user", FILTERED) if refused else question]
        for at, (answer, served) in enumerate(rounds, 1):
            withheld = self._withholds or (fault == "filtered" and at == len(rounds))
            if answer.message.calls and turns.size_of(answer.message) <= turns.MAX_MESSAGE_BYTES:
                messages.append(answer.message)
                messages += (
                    self._answer(it, answer, served, withheld) for it in answer.message.calls
                )
        if fault in ("overflow", "permanent"):
            messages = [it if it.calls else shortened(it) for it in messages]
        messages.append(Message("assistant", last_word))
        return [turns.as_kept(self._redactions.message(each), self._guarded) for each in messages]

    def _reply(self, step: e.StepState) -> ModelAnswer | FailedAttempt | None:
        with suppress(LookupError, msgspec.ValidationError):
            outcome: ModelAnswer | FailedAttempt
            outcome = msgspec.convert(self._result(step), ModelAnswer | FailedAttempt)
            return outcome
        return None

    def last_word(self, ended: e.Ended | None) -> str:
        if ended and ended.status == "completed":
            with suppress(LookupError):
                output = self._load(ended.output)
                return (output if isinstance(output, str) else as_text(output)).strip() or "-"
        how = {"failed": "failed", "cancelled": "was cancelled"}.get(ended.status if ended else "")
        return f"[The run {how or 'ended'} before it replied to this message.]"

    def _answer(
        self, call: ToolUse, answer: ModelAnswer, served: list[e.StepState], withheld: bool
    ) -> Message:
        own = {step.asked.kind: step for step in served if step.asked.call == call.id}
        text: str | None
        if call.id in answer.refusals:
            text = self._shown({"error": answer.refusals[call.id]}, call)
        elif any(step.asked.kind == "tool" and not step.asked.call for step in served):
            text = turns.STILL_UNKNOWN  # a worker of 0.1.0 did not say which call it answered
        else:
            try:
                text = self._outcome(call, own, withheld)
            except LookupError:
                text = NO_RESULT
        unmade, step = text is None, own.get("tool")
        doubt = step.effect_token if step and step.effect == "unknown" else None
        if text is None and doubt:
            text = doubts.NOT_HAPPENED
        elif text is None:
            rejected = (approval := own.get("approval")) and approval.finished
            why = rejected.error if rejected and rejected.failure == "rejected" else None
            text = f"The call was not made: {why}" if why else NOT_MADE
        doubt = doubt if text == turns.STILL_UNKNOWN else None
        return Message("tool", text, call_id=call.id, tool=call.name, unmade=unmade, doubt=doubt)

    def _outcome(self, call: ToolUse, own: dict[str, e.StepState], withheld: bool) -> str | None:
        """None if the call had no effect and no result."""
        before, after, step = own.get("before_tool"), own.get("after_tool"), own.get("tool")
        if before and before.finished and before.finished.failure == "aborted":
            return self._shown(self._result(before), call)
        if deferral := deferrals.outcome_of(own.get(deferrals.DEFERRAL)):
            return deferrals.TOLD[deferral.standing]
        if not step:
            return None
        decision = self._decisions.get(step.effect_token) if step.effect == "unknown" else None
        if decision and decision.outcome == "not_happened":
            return None
        found = decision if decision and decision.outcome in ("happened", "returned") else None
        if not found and step.effect in ("attempted", "unknown"):
            return turns.STILL_UNKNOWN
        withheld = withheld or (self._hooked and not (after and _returned(after)))
        if found:
            has_result = found.value != e.NOTHING and not (withheld or self._hooked)
            return self._shown(self._load(found.value), call) if has_result else NO_RESULT
        if step.phase != "verified":
            if not (step.finished and step.finished.failure == "failed"):
                return None
            result: Any = {"error": "The call failed." if withheld else step.finished.error}
        elif withheld or step.failure:
            return NO_RESULT
        else:
            result = self._load(step.result)
        changed = self._result(after) if after and not withheld else None
        return self._shown(result if changed is None else changed, call)

    def _shown(self, result: Any, call: ToolUse) -> str:
        return result_text(result, self._redactions, self._headers, call.id)
