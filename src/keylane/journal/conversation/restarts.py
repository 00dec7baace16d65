"""The calls of interrupted runs, as the model of the run that took their place is shown them."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from keylane.journal import entries as e
from keylane.journal import redactions
from keylane.journal.collected import payload_of
from keylane.journal.conversation.deferrals import APPROVED
from keylane.journal.conversation.drafts import REDONE, RESTARTED, Load, TurnReader
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.messages.conversations import Message


def values_of(run: e.Interrupted) -> Iterator[e.Stored]:
    """Those that `turn_of` may load."""
    return (step.finished.result if step.finished else step.result for step in run.steps)


def turn_of(
    run: e.Interrupted, chat: int, hooked: bool, guarded: bool, load: Load
) -> list[Message]:
    """Of the run's nth LLM agent, since a sequence may have several. Empty if that made no call."""
    begins = [(at, it) for at, step in enumerate(run.steps) if (it := question_in(step, load))]
    if chat >= len(begins):
        return []
    first, question = begins[chat]
    steps = run.steps[first : begins[chat + 1][0] if chat + 1 < len(begins) else None]
    guardrails = [step for step in run.steps if step.asked.kind == redactions.KIND]
    headers = HiddenHeaders(payload_of(run.events))
    reader = TurnReader(hooked, guarded, guardrails, headers, {}, load)
    messages = reader.read(Message("user", REDONE) if run.redone else question, steps, RESTARTED)
    return messages if any(message.calls for message in messages) else []


def question_in(step: e.StepState, load: Load) -> Message | None:
    """It is stored with the outcome of an agent's first request."""
    if step.asked.kind not in ("model", APPROVED) or step.asked.name or not step.finished:
        return None
    with suppress(LookupError):
        if isinstance(outcome := load(step.finished.result), dict) and outcome.get("question"):
            return msgspec.convert(outcome["question"], Message)
    return None
