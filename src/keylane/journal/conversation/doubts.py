"""The calls in a session whose effect was unknown, and what operators have found out since."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import structs

from keylane.journal.conversation.turns import History, answered, repeats
from keylane.journal.entries import Decision
from keylane.journal.record import Record
from keylane.journal.values import arguments_digest, decode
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
    each_once = {it.token: it for it in doubts_in(history)}.values()
    return [it for it in each_once if it.token in decisions and not decisions[it.token]]


def without_content(doubt: Doubt) -> Doubt:
    digest = doubt.digest or _digest(doubt.token, doubt.call)
    return Doubt(doubt.token, ToolUse("", doubt.call.name, "null"), digest)


def _digest(token: str, call: ToolUse) -> str:
    return arguments_digest([token, call.name, as_compared(decode(call.arguments))])


def as_compared(value: Any) -> Any:
    """5.0 is 5, as it is to `repeats`."""
    if isinstance(value, dict):
        return {name: as_compared(each) for name, each in value.items()}
    if isinstance(value, list):
        return [as_compared(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_in_doubt(call: ToolUse, doubt: Doubt) -> bool:
    if doubt.digest and call.name == doubt.call.name:
        return doubt.digest == _digest(doubt.token, call)
    return repeats(call, doubt.call)


def refusals(calls: tuple[ToolUse, ...], doubts: list[Doubt]) -> dict[str, str]:
    return {call.id: REFUSAL for call in calls if any(_is_in_doubt(call, it) for it in doubts)}


def up_to_date(message: Message, decisions: Decisions) -> Message:
    decision = decisions.get(message.doubt or "")
    text = decision and _FOUND.get(decision.outcome)
    return structs.replace(message, text=text) if text else message
