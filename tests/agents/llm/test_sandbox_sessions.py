"""A sandbox keeps sessions in memory, by the same rules."""

import pytest
from support.provider import Provider, says
from support.system import write_files

from keylane.testing import Sandbox

AGENT = """
    name: chat
    description: chat
    model: scripted/chat
    session: {key: input.chat}
    context_compression: {session_history: {interval: 2}}
"""


def test_a_sandbox_carries_and_summarises_a_conversation(tmp_path, monkeypatch):
    write_files(tmp_path, {"agents/chat.yaml": AGENT})
    with Provider() as provider:
        monkeypatch.setenv("KEYLANE_PROVIDER_SCRIPTED_BASE_URL", provider.url)
        model = provider.script("chat", map(says, ["a1", "a2", "S", "a3", "b1"]))
        sandbox = Sandbox(tmp_path)
        outputs = [sandbox.run("chat", {"chat": chat}).output for chat in "aaab"]
    assert outputs == ["a1", "a2", "a3", "b1"]
    assert [len(request.texts) for request in model.requests] == [1, 3, 1, 5, 1]
    assert model.requests[3].texts[0].endswith("\nS")
    assert model.requests[3].texts[3] == "a2"


@pytest.mark.parametrize("ttl", ["", ", ttl: 600"])
def test_every_run_of_a_crash_test_finds_the_session_as_it_was_and_leaves_it_so(tmp_path, ttl):
    agent = f"name: chat\ndescription: d\nmodel: a/b\nsession: {{key: input.chat{ttl}}}"
    write_files(tmp_path, {"agents/chat.yaml": agent})
    sandbox = Sandbox(tmp_path, model=lambda messages: f"{len(messages)} messages")
    assert sandbox.run("chat", {"chat": 1}).output == "1 messages"
    assert sandbox.crash_test("chat", {"chat": 1}).not_compared == []
    assert sandbox.run("chat", {"chat": 1}).output == "3 messages"


SEQUENCE = "name: s\ndescription: d\ntype: sequential"
REDACTING = "guardrails: {input: [{type: pii, mode: redact}]}"
CHAT = "name: chat\ndescription: d\nmodel: a/b\nsession: {key: input.from}"
ANA, BEN = {"from": "ana@example.com"}, {"from": "ben@example.com"}


def in_a_sequence(folder, members):
    files = {
        "agents/chat.yaml": CHAT,
        "agents/echo.yaml": "name: echo\ndescription: d\ntype: tool\ntool_name: t.echo",
        "agents/s.yaml": f"{SEQUENCE}\nagents: {members}\n{REDACTING}",
        "tools/t.py": "def echo(payload): return payload",
    }
    write_files(folder, files)
    return Sandbox(folder, model=lambda messages: f"{len(messages)}: {messages[-1]['content']}")


def test_customers_whose_keys_a_sequence_redacts_do_not_share_a_session(tmp_path):
    sandbox = in_a_sequence(tmp_path, "[chat]")
    outputs = [sandbox.run("s", each).output for each in (ANA, BEN, ANA)]
    assert outputs == [f'{n}: {{"from":"[EMAIL_REDACTED]"}}' for n in (1, 1, 3)]


def test_a_session_key_that_is_a_placeholder_is_refused(tmp_path):
    run = in_a_sequence(tmp_path, "[echo, chat]").run("s", ANA)
    assert "a guardrail has redacted the session's key, input.from" in run.error


def test_a_new_plan_replaces_the_turn_of_the_old_and_keeps_its_calls(tmp_path):
    def write(model):
        agent = CHAT.replace("a/b", model) + "\ntools: [t.*]\napproval: {tools: [t.close]}"
        tools = "def pay(): return 'paid'\ndef close(): pass"
        write_files(tmp_path, {"agents/chat.yaml": agent, "tools/t.py": tools})

    replies, seen = iter([{"pay": {}}, {"close": {}}, "done", "hello"]), []
    write("a/b")
    sandbox = Sandbox(tmp_path, model=lambda messages: seen.append(messages) or next(replies))
    run = sandbox.run("chat", ANA)
    write("a/c")
    sandbox.deploy(tmp_path)
    assert run.approve().status == "quarantined"
    assert run.replan().output == "done"
    sandbox.run("chat", ANA)
    question = '{"from":"ana@example.com"}'
    assert [each["content"] for each in seen[-1]] == [question, None, "paid", "done", question]


@pytest.mark.parametrize("reply", ["It is about billing.", '{"from": "ana@example.com"}'])
def test_the_members_of_a_sequence_share_the_session_of_its_event(tmp_path, reply):
    shared = CHAT.replace("{key", "{scope: desk, key")
    files = {
        "agents/chat.yaml": shared,
        "agents/billing.yaml": shared.replace("name: chat", "name: billing"),
        "agents/s.yaml": f"{SEQUENCE}\nagents: [chat, billing]",
        "middleware/chat.py": "import json\ndef after(r): return json.loads(r) if '{' in r else r",
    }
    write_files(tmp_path, files)
    seen = []
    sandbox = Sandbox(tmp_path, model=lambda messages: seen.append(messages) or reply)
    sandbox.run("billing", ANA)
    sandbox.run("s", BEN)
    assert [each["content"] for each in seen[-1][:-1]] == ['{"from":"ben@example.com"}', reply]
