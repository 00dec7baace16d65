"""What users see of providers' faults and quirks, through a real node."""

import json

import pytest
from support.apis import APIS
from support.chats import Chats
from support.provider import calls, fails, says

CLAUDE = APIS["anthropic"]
POSTS = {"tools": ["chat.post"], "session": {"key": "input.chat"}}
AGENTS = {
    "halting": {},
    "crowded": {},
    "brief": {"max_tokens": 50, "reasoning_effort": "low"},
    "poster": POSTS,
    "ids": POSTS | {"fallback_model": CLAUDE.name},
}
TOOLS = '''
def post(text: str):
    """Post a message."""
    return f"posted {text}"
'''


@pytest.fixture(scope="module")
def chats(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("chats")) as chats:
        for name, fields in AGENTS.items():
            chats.llm(name, **fields)
        chats.write({"tools/chat.py": TOOLS})
        chats.start(env=CLAUDE.env(chats.provider))
        yield chats


def test_half_a_reply_is_asked_for_again(chats):
    half = says("The total you owe is", finish="abort")
    chats.script("halting", [half, says("The total you owe is 7.")])
    assert chats.answer("halting") == "The total you owe is 7."


def test_an_overflow_without_compression_names_the_field(chats):
    message = "The input (40000 tokens) is longer than the model's context length (32768 tokens)."
    model = chats.script("crowded", lambda _: fails(400, message))
    assert "`context_compression`" in chats.error("crowded")
    assert len(model.requests) == 1


def test_a_reply_cut_by_max_tokens_names_the_field(chats):
    model = chats.script("brief", lambda _: says("The total", finish="length"))
    assert "cut off by `max_tokens` (50)" in chats.error("brief")
    body = model.requests[0].body
    assert (body["max_tokens"], body["reasoning_effort"]) == (50, "low")


def test_nothing_to_add_after_a_tool_completes_the_run_and_the_session_goes_on(chats):
    model = chats.script("poster", [calls(("post", {"text": "hi"})), says(""), says("Done.")])
    assert chats.answer("poster", chat="c") == ""
    assert chats.answer("poster", chat="c") == "Done."
    assert model.requests[2].roles == ["user", "assistant", "tool", "assistant", "user"]


def test_the_fallback_accepts_the_ids_that_the_first_model_made(chats):
    ids = ["call_0", "call_0", None, "functions.post:0"]
    function = {"name": "post", "arguments": '{"text": "hi"}'}
    script = [says(None, tool_calls=[{"id": id, "function": function}]) for id in ids]
    chats.script("ids", [*script, fails(503)])
    fallback = chats.script(CLAUDE.model, [CLAUDE.replies("done")])
    assert chats.answer("ids", chat="c") == "done"
    assert json.dumps(fallback.requests[0].body).count("posted ") == len(ids)
