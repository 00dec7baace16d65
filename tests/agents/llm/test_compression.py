"""The exact requests that each kind of compression leads to."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.provider import calls, fails, overflows, says

from keylane.agents.llm.conversation import INSTRUCTIONS, find_cut
from keylane.messages.conversations import Message, ToolUse

SESSION = {"session": {"key": "input.chat"}, "tools": ["desk.look"]}
KEEP = {"keep_recent_messages": 3}
AGENTS = {
    "main": SESSION | {"context_compression": KEEP, "retry_options": {"attempts": 1}},
    "patient": SESSION | {"context_compression": KEEP},
    "backed": SESSION | {"context_compression": KEEP, "fallback_model": "scripted/spare"},
    "split": SESSION | {"context_compression": KEEP | {"model": "scripted/scribe"}},
    "early": SESSION | {"context_compression": KEEP | {"max_prompt_tokens": 100}},
    "fourth": SESSION | {"context_compression": {"session_history": {"interval": 4}}},
    "tidy": SESSION
    | {"context_compression": {"session_history": {"interval": 1, "keep_recent_runs": 0}}},
    "off": SESSION | {"context_compression": {"enabled": False}},
}
FILES = {"tools/desk.py": "def look(at: str) -> str:\n    return at"}
_chats = itertools.count()

WHOLE = "q1 a1 q2 a2 q3"
SHORT = "[S] q2 a2 q3"
OLDER = "summarise user: q1 / assistant: a1"


def sketch(request):
    """A request on one line, as its model and the words of its conversation."""
    if request.system == INSTRUCTIONS:
        lines = request.texts[0].partition("\n</transcript>")[0].splitlines()[1:]
        return request.model, f"summarise {' / '.join(lines)}"
    words = [text or "calls" for text in request.texts if text != "Understood."]
    return request.model, " ".join(
        f"[{word.splitlines()[-1]}]" if word.startswith("A summary") else word for word in words
    )


class Chat:
    def __init__(self, chats, agent):
        self._chats, self._agent, self._key, self._runs = chats, agent, f"c{next(_chats)}", 0

    def run(self, *replies, **others):
        """Ask the next question. Gives the run's requests, and keeps its `result`."""
        self._runs += 1
        for model, script in {self._agent: replies, **others}.items():
            self._chats.script(model, script)
        self._chats.provider.requests.clear()
        self.result = self._chats.ask(self._agent, chat=self._key, text=f"q{self._runs}").result()
        return [sketch(request) for request in self._chats.provider.requests]

    def after_two_runs(self):
        self.run(says("a1"))
        self.run(says("a2"))
        return self

    @property
    def stored(self):
        return " ".join(self._chats.stored(self._agent, self._key))


def texts(requests):
    return [text for _, text in requests]


def test_an_overflow_is_repaired_without_an_attempt_and_the_session_stays_whole(chats):
    chat = Chat(chats, "main").after_two_runs()
    requests = chat.run(overflows(), says("S"), says("a3"))
    assert requests == [("main", WHOLE), ("main", OLDER), ("main", SHORT)]
    assert chats.provider.requests[2].roles == ["user", "assistant"] * 2 + ["user"]
    assert (chat.result["output"], chat.result["token_usage"]["total_tokens"]) == ("a3", 24)
    assert texts(chat.run(says("a4"))) == [f"{WHOLE} a3 q4"]
    assert chat.stored == f"{WHOLE} a3 q4 a4"


def test_a_model_call_gets_one_repair(chats):
    chat = Chat(chats, "patient").after_two_runs()
    assert texts(chat.run(overflows(), says("S"), overflows())) == [WHOLE, OLDER, SHORT]
    assert "Compression could not make it fit" in chat.result["error"]
    assert chat.stored.startswith("q1 a1 q2 a2 q3 [The run failed")


def test_a_repair_does_not_reset_the_attempts(chats):
    chat = Chat(chats, "patient").after_two_runs()
    requests = chat.run(fails(500), overflows(), says("S"), fails(500), fails(500), says("no"))
    assert texts(requests) == [WHOLE, WHOLE, OLDER, SHORT, SHORT]
    assert "attempt 3 of 3" in chat.result["error"]


@pytest.mark.parametrize("summary", [fails(500), says("")])
def test_a_failed_repair_leaves_the_overflow_as_the_error(chats, summary):
    chat = Chat(chats, "patient").after_two_runs()
    assert texts(chat.run(overflows(), summary)) == [WHOLE, OLDER]
    assert "maximum context length is 8192 tokens (the summary failed" in chat.result["error"]


def test_the_repair_comes_before_the_fallback(chats):
    chat = Chat(chats, "backed").after_two_runs()
    requests = chat.run(overflows(), says("S"), overflows(), spare=[fails(500), says("a3")])
    primary = [("backed", WHOLE), ("backed", OLDER), ("backed", SHORT)]
    assert requests == [*primary, ("spare", SHORT), ("spare", SHORT)]
    assert chat.result["output"] == "a3"


def test_after_a_failed_repair_the_fallback_gets_the_whole_conversation(chats):
    chat = Chat(chats, "backed").after_two_runs()
    requests = chat.run(overflows(), fails(500), spare=[says("a3")])
    assert requests == [("backed", WHOLE), ("backed", OLDER), ("spare", WHOLE)]


def test_a_separate_model_writes_the_summary(chats):
    chat = Chat(chats, "split").after_two_runs()
    requests = chat.run(overflows(), says("a3"), scribe=[says("S")])
    assert requests == [("split", WHOLE), ("scribe", OLDER), ("split", SHORT)]


def test_a_history_too_long_for_the_summary_model_is_summarised_in_pieces(chats):
    chat, taken = Chat(chats, "split"), []
    long = "".join(f"{number:04}" for number in range(1000))

    def scribe(request):
        if len(request.texts[0]) > 1500:
            return overflows()
        taken.append(sketch(request)[1].removeprefix("summarise "))
        return says(f"S{len(taken)}")

    chat.run(says(long))
    chat.run(says("a2"))
    assert chat.run(overflows(), says("a3"), scribe=scribe)[-1] == ("split", "[S4] q2 a2 q3")
    pieces = [piece.removeprefix(f"summary: S{n} / ") for n, piece in enumerate(taken)]
    assert "".join(pieces) == f"user: q1 / assistant: {long}"


def test_reported_usage_compresses_early_within_a_run_and_in_later_ones(chats):
    chat = Chat(chats, "early")
    chat.run(says("a1", prompt_tokens=99))
    look = calls(("look", {"at": "x"}), prompt_tokens=100)
    requests = chat.run(look, says("S"), says("a2", prompt_tokens=40))
    assert texts(requests) == ["q1 a1 q2", OLDER, "[S] q2 calls x"]
    # The stored history is still long, though the latest request was not.
    assert texts(chat.run(says("T"), says("a3")))[1:] == ["[T] calls x a2 q3"]


def test_a_cut_never_parts_parallel_calls_from_their_results(chats):
    chat = Chat(chats, "main").after_two_runs()
    looks = calls(*(("look", {"at": at}) for at in "wxyz"))
    requests = chat.run(looks, overflows(), says("S"), says("a3"))
    assert texts(requests)[-1] == "[S] calls w x y z"
    assert chat.result["output"] == "a3"


def test_every_fourth_run_summarises_the_stored_history(chats):
    chat = Chat(chats, "fourth")
    runs = [texts(chat.run(says(f"a{n}"), says(f"S{n}"))) for n in range(1, 10)]

    def turns(*numbers):
        return " / ".join(f"user: q{n} / assistant: a{n}" for n in numbers)

    assert runs == [
        ["q1"],
        ["q1 a1 q2"],
        [WHOLE],
        [f"{WHOLE} a3 q4", f"summarise {turns(1, 2, 3)}"],
        ["[S4] q4 a4 q5"],
        ["[S4] q4 a4 q5 a5 q6"],
        ["[S4] q4 a4 q5 a5 q6 a6 q7"],
        ["[S4] q4 a4 q5 a5 q6 a6 q7 a7 q8", f"summarise summary: S4 / {turns(4, 5, 6, 7)}"],
        ["[S8] q8 a8 q9"],
    ]
    assert chat.stored == "S8 q8 a8 q9 a9"


def test_a_failed_summary_of_the_session_loses_nothing(chats):
    chat = Chat(chats, "tidy")
    chat.run(says("a1"), fails(500))
    assert (chat.result["output"], chat.stored) == ("a1", "q1 a1")
    assert texts(chat.run(says("a2"), says("S")))[1] == f"{OLDER} / user: q2 / assistant: a2"
    assert chat.stored == "S"


def test_without_compression_an_overflow_fails_with_advice(chats):
    chat = Chat(chats, "off").after_two_runs()
    assert texts(chat.run(overflows())) == [WHOLE]
    assert "Set `context_compression`" in chat.result["error"]


@given(st.lists(st.integers(0, 4), min_size=1), st.integers(0, 12))
def test_a_cut_keeps_the_recent_messages_and_as_few_others_as_it_can(results, keep):
    messages = []
    for count in results:
        asks = Message("assistant", calls=(ToolUse("id", "look", "{}"),) * count)
        messages += [asks, *[Message("tool")] * count] if count else [Message("user")]
    cut, latest = find_cut(messages, keep), max(len(messages) - max(keep, 1), 0)
    assert cut <= latest
    assert messages[cut].role != "tool"
    assert all(message.role == "tool" for message in messages[cut + 1 : latest + 1])
