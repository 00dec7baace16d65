"""A retry's turn takes the place of the earlier attempts', and forgets nothing that they did."""

import json
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from support.provider import unsound

from keylane.journal.conversation.turns import merged
from keylane.messages.conversations import Message, ToolUse, Turn

# Replies, each with its calls: an amount, and whether the call was made.
attempts = st.lists(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=3), max_size=3
)


def turn(replies):
    messages = [Message("user", "question")]
    for reply in replies:
        uses = [ToolUse(f"c{at}", "pay", json.dumps({"n": n})) for at, (n, _) in enumerate(reply)]
        messages.append(Message("assistant", calls=tuple(uses)))
        for use, (n, made) in zip(uses, reply, strict=True):
            messages.append(Message("tool", str(n), call_id=use.id, tool="pay", unmade=not made))
    return [*messages, Message("assistant", "end")]


def made(messages):
    return Counter(each.text for each in messages if each.role == "tool" and not each.unmade)


def as_sent(message):
    calls = [{"id": it.id, "function": {"arguments": it.arguments}} for it in message.calls]
    said = {"role": message.role, "content": message.text}
    return said | {"tool_calls": calls, "tool_call_id": message.call_id}


@given(attempts, attempts)
def test_each_call_that_was_made_appears_once(first, second):
    old, new = turn(first), turn(second)
    both = merged([(1, Turn(1, "run", old))], new)
    assert made(both) == made(old) | made(new)
    assert [each.role for each in both].count("user") == 1
    assert (both[0], both[-1]) == (new[0], new[-1])
    assert unsound([as_sent(each) for each in both]) is None
