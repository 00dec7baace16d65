"""A session's turns: what is kept of them, and how one takes the place of an earlier attempt's."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from keylane.journal.conversation.tool_results import UNKNOWN
from keylane.journal.values import decode
from keylane.messages.conversations import Message, ToolUse, Turn

MAX_MESSAGE_BYTES = 5 * 1024 * 1024
STILL_UNKNOWN = "It is not known whether the call took effect. Do not repeat it without checking."

History = list[tuple[int, Turn]]  # each with its number

_decode_turn = msgspec.json.Decoder(Turn).decode


def decode_history(rows: Iterable[Sequence[Any]]) -> History:
    return [(number, _decode_turn(body)) for number, body in rows]


def in_order(turns: Iterable[Turn]) -> list[Turn]:
    """A child saves its turn before the parent that awaits it, but began after it."""
    stored = list(turns)
    places = {turn.run_id: at for at, turn in enumerate(stored)}

    def place(at: int) -> list[int]:
        above = [places.get(run_id, -1) for run_id in reversed(stored[at].within)]
        return [*(each for each in above if each > at), at]

    return [stored[at] for at in sorted(range(len(stored)), key=place)]


def size_of(message: Message) -> int:
    texts = message.text, *(call.arguments for call in message.calls)
    return sum(len(text.encode()) for text in texts)


def with_named_files(message: Message) -> Message:
    """Its files without their data."""
    files = tuple(structs.replace(file, data="") for file in message.files)
    return structs.replace(message, files=files) if files else message


def as_kept(message: Message, guarded: bool) -> Message:
    """A `guarded` agent has output guardrails, which see nothing that is said beside a call."""
    if guarded and message.calls and message.text:
        return structs.replace(message, text="", native=None)
    if message.role == "tool":  # only the run that made a call waits for an operator
        message = structs.replace(message, text=message.text.replace(UNKNOWN, STILL_UNKNOWN))
    size = sum(len(file.data) for file in message.files)
    too_large = size and size + size_of(message) > MAX_MESSAGE_BYTES
    return with_named_files(message) if too_large else message


def attempts_in(history: History, runs: Sequence[str], slot: str | None) -> History:
    """The turns that these runs left in the slot."""
    return [
        (number, turn)
        for number, turn in history
        if turn.run_id in runs and turn.slot in (slot, None) and not _is_summary(turn)
    ]


def _is_summary(turn: Turn) -> bool:
    return bool(turn.messages) and turn.messages[0].role == "summary"


class _Answered(NamedTuple):
    call: ToolUse
    at: int  # where its result is among the messages


def merged(earlier: History, messages: list[Message]) -> list[Message]:
    """A turn, with the calls that earlier attempts at its event made and it did not repeat."""
    for _, turn in reversed(earlier):
        messages = _merged(turn.messages, messages)
    return messages


def _merged(old: list[Message], new: list[Message]) -> list[Message]:
    messages, unmatched, carried = list(new), list(answered(new)), list[Message]()
    for call, at in answered(old):
        if (result := old[at]).unmade:
            continue
        same = [each for each in unmatched if repeats(each.call, call)]
        if not same:
            carried += [Message("assistant", calls=(call,)), result]
            continue
        repeat = min(same, key=lambda each: new[each.at].unmade)
        unmatched.remove(repeat)
        if new[repeat.at].unmade:
            messages[repeat.at] = structs.replace(result, call_id=repeat.call.id)
    return [*messages[:1], *carried, *messages[1:]]


def answered(messages: list[Message]) -> Iterator[_Answered]:
    calls: dict[str | None, ToolUse] = {}
    for at, message in enumerate(messages):
        calls |= {call.id: call for call in message.calls}
        if message.call_id in calls:
            yield _Answered(calls.pop(message.call_id), at)


def repeats(one: ToolUse, other: ToolUse) -> bool:
    return one.name == other.name and decode(one.arguments) == decode(other.arguments)
