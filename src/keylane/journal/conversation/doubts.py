"""The calls in a session whose effect was unknown, and what operators have found out since."""

from collections.abc import Iterator, Mapping

from msgspec import structs

from keylane.journal.conversation.turns import History, answered, repeats
from keylane.journal.entries import Decision
from keylane.journal.record import Record
from keylane.messages.conversations import Doubt, Message, ToolUse

HAPPENED = "The call's outcome was unknown at first. It has since been found to have taken effect."
NOT_HAPPENED = "The call's outcome was unknown at first. It has since been found to have no effect."
REFUSAL = (
    "The call was not made. This very call was made earlier in the conversation, and may have "
    "taken effect. It cannot be made again until an operator has checked."
)
_FOUND = {"happened": HAPPENED, "returned": HAPPENED, "not_happened": NOT_HAPPENED}

# By token, for the waits that are still stored. None for one that is open.
Decisions = Mapping[str, Decision | None]


def marked(messages: list[Message], record: Record) -> list[Message]:
    """A turn, with its results tied to the waits that the run's steps have left."""
    latest = {step.asked.call: step for step in record.steps if step.asked.kind == "tool"}
    tokens = {
        call: step.effect_token
        for call, step in latest.items()
        if call and step.finished and step.finished.failure and step.effect_token in record.waits
    }
    return [
        structs.replace(each, doubt=tokens[each.call_id]) if each.call_id in tokens else each
        for each in messages
    ]


def doubts_in(history: History) -> Iterator[Doubt]:
    for _, turn in history:
        yield from turn.doubts
        for call, at in answered(turn.messages):
            if token := turn.messages[at].doubt:
                yield Doubt(token, call)


def still_open(history: History, decisions: Decisions) -> list[Doubt]:
    return [it for it in doubts_in(history) if it.token in decisions and not decisions[it.token]]


def refusals(calls: tuple[ToolUse, ...], doubts: list[Doubt]) -> dict[str, str]:
    return {call.id: REFUSAL for call in calls if any(repeats(call, it.call) for it in doubts)}


def up_to_date(message: Message, decisions: Decisions) -> Message:
    decision = decisions.get(message.doubt or "")
    text = decision and _FOUND.get(decision.outcome)
    return structs.replace(message, text=text) if text else message
