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
