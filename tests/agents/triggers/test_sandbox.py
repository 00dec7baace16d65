"""Triggers in the sandbox and its crash test, and a child in its parent's session."""

import json
import time
from datetime import datetime

import pytest
from agents.triggers.trigger_project import FILES, ask
from support.system import write_files

from keylane.agents.triggers import by_code
from keylane.testing import Sandbox

CHAT = """
    name: {}
    description: d
    model: scripted/m
    system_prompt: {}
    tools: [trigger_agent, desk.*]
    session: {{scope: desk, key: input.chat}}
"""
DESK = """
    from keylane import tool
    from keylane.tools import trigger_agent

    @tool(read_only=True)
    def look_up():
        return {"pin": "1234"}

    async def pass_to(chat: str):
        return await trigger_agent("second", {"chat": chat})
"""


def asking(messages):
    """A model that makes the triggers in its payload, and replies with their answers."""
    if messages[-1]["role"] == "user":
        [arguments] = json.loads(messages[-1]["content"])["asks"]
        return {"trigger_agent_at" if "delay" in arguments else "trigger_agent": arguments}
    return messages[-1]["content"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD", str(tmp_path))
    write_files(tmp_path / "project", FILES)
    return tmp_path / "project"


@pytest.fixture
def sandbox(folder):
    return Sandbox(folder, model=asking)


def run(sandbox, agent, *asks, **fields):
    return sandbox.run(agent, {"id": agent, "asks": asks, **fields})


@pytest.mark.parametrize("agent", ["task", "thread"])
def test_a_call_gets_each_status_with_no_waiting(sandbox, agent):
    naps = [ask("nap", {"seconds": 3600}, timeout_seconds=limit) for limit in (60, 7200)]
    parent = run(sandbox, agent, ask("echo", "hi"), ask("frail"), *naps)
    assert [each["status"] for each in parent.output] == [
        "completed",
        "failed",
        "timeout",
        "completed",
    ]
    assert [each.status for each in parent.children].count("completed") == 3

    [gated] = (parent := run(sandbox, agent, ask("gated"))).children
    assert parent.output == [{"run_id": gated.id, "status": "awaiting_approval", "response": None}]
    assert gated.approve().status == "completed"


@pytest.mark.parametrize("agent", ["thread", "model"])
def test_a_cancel_of_either_reaches_the_other(sandbox, agent):
    payload = {"asks": [ask("nap", {"seconds": 600}, timeout_seconds=900)]}
    parent, other = (sandbox.run(agent, payload, skip_sleeps=False) for _ in range(2))
    assert parent.cancel().status == parent.children[0].status == "cancelled"
    other.children[0].cancel()
    assert other.status == "completed"
    assert "cancelled by test" in json.dumps(other.output)


def test_a_schedule(sandbox):
    before = time.time()
    parent = run(sandbox, "task", ask("echo", delay={"d": 29, "h": 23, "m": 59.5, "s": 30}))
    [answer], [child] = parent.output, parent.children
    due = datetime.fromisoformat(answer["scheduled_at"])
    assert (answer["run_id"], due.utcoffset().seconds) == (child.id, 0)
    assert 0 < due.timestamp() - before - 30 * 86400 < 600
    assert child.status == "queued"
    parent.wait()
    assert child.status == "completed"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (ask("ehco"), "did you mean 'echo'"),
        (ask("echo", 5), "payload"),
        (ask("echo", timeout_seconds=0), "above 0"),
        (ask("echo", delay=None), "exactly one"),
        (ask("echo", delay={"s": 1}, unix_timestamp=1), "exactly one"),
        (ask("echo", delay={"days": 1}), "only d, h, m and s"),
        (ask("echo", delay={"h": 1, "m": -1}), "is positive"),
        (ask("echo", delay={}), "is positive"),
        (ask("echo", delay={"d": 30, "s": 1}), "at most 30 days"),
        (ask("echo", delay={"d": 1e308}), "at most 30 days"),
        (ask("echo", unix_timestamp=1_700_000_000), "in the future"),
    ],
)
def test_a_refusal_names_its_cause(sandbox, arguments, cause):
    parent = run(sandbox, "reading", arguments)
    assert cause in parent.error
    assert not parent.children


def test_a_secret_is_not_sent_as_its_mask(sandbox):
    assert "would arrive masked" in run(sandbox, "reading", ask("echo"), secret=True).error


def test_a_thread_that_lacks_the_call_is_told_how_to_get_it(sandbox):
    assert "asyncio.to_thread" in run(sandbox, "pool", ask("echo")).error


def test_another_payload_in_a_second_attempt_starts_nothing(sandbox, monkeypatch):
    monkeypatch.setattr(by_code, "RETURN_SECONDS", 0.01)
    parent = run(sandbox, "stumbling", ask("echo"), then="stumble", unsteady=True)
    assert "with another payload" in parent.error
    assert len(parent.children) == 1


def test_a_retry_of_a_read_only_tool_finds_its_child(sandbox):
    failed = run(sandbox, "reading", ask("echo"), then="break")
    retry = failed.retry()
    assert (retry.output[0]["run_id"], retry.children) == (failed.children[0].id, [])


def test_a_model_is_held_by_conditions_and_approvals(sandbox):
    later = ask("echo", delay={"m": 1})
    assert "no tool named trigger_agent_at" in run(sandbox, "model", later).output
    assert '"scheduled"' in run(sandbox, "model", later, may_schedule=True).output
    assert "no agent named" in run(sandbox, "model", ask("nobody")).output
    parent = run(sandbox, "model", ask("isolated-echo", {"n": 1}))
    assert (parent.status, parent.children) == ("waiting", [])
    assert json.loads(parent.approve().output)["response"] == {"n": 1}


def test_a_models_retry_joins_the_child_or_retries_it(folder):
    def model(messages):
        if len(messages) > 1 and next(breaks, False):
            raise ValueError
        return asking(messages)

    for child, response, started in (("echo", {}, 0), ("frail", "mended", 1)):
        breaks = iter([True])
        retry = run(Sandbox(folder, model=model), "model", ask(child)).retry()
        assert (json.loads(retry.output)["response"], len(retry.children)) == (response, started)


@pytest.mark.parametrize("agent", ["surrounded", "model"])
def test_no_crash_starts_a_second_child(folder, agent):
    def model(messages):
        reply = asking(messages)
        return json.loads(reply)["status"] if isinstance(reply, str) else reply

    report = Sandbox(folder, model=model).crash_test(agent, {"asks": [ask("echo")]})
    assert len(report.crashes) > 5
    assert not any("children" in each for each in report.not_compared)


def test_a_projects_own_function_keeps_the_name(folder):
    own = "def trigger_agent(agent_name: str, payload: dict):\n    return 'mine'"
    write_files(folder, {"tools/__init__.py": own})
    assert run(Sandbox(folder, model=asking), "model", ask("echo")).output == "mine"


class Desk:
    """Three agents in one scope. Each says what it is scripted to, and then `done`."""

    def __init__(self, folder):
        self.scripts, self.shown = {}, {}
        files = {f"agents/{it}.yaml": CHAT.format(it, it) for it in ("first", "second", "third")}
        hook = (
            "def after(name, params, result):\n    return 'hidden' if name == 'look_up' else None"
        )
        write_files(folder, files | {"tools/desk.py": DESK, "hooks/first.py": hook})
        self.sandbox = Sandbox(folder, model=self._reply)

    def _reply(self, messages):
        agent = messages[0]["content"]
        self.shown[agent] = [each.get("content") or "" for each in messages[1:]]
        return self.scripts[agent].pop(0) if self.scripts.get(agent) else f"{agent} is done"

    def say(self, chat, text, **scripts):
        self.scripts = scripts
        assert self.sandbox.run("first", {"chat": chat, "text": text}).status == "completed"

    def order(self, agent, *words):
        """Those of the words that it was last shown, as they came."""
        return [word for text in self.shown[agent] for word in words if word in text]


def test_a_child_sees_the_turns_above_it_and_is_stored_after_them(folder):
    desk = Desk(folder)
    desk.say("a", "earlier")
    first = [{"look_up": {}}, {"trigger_agent": ask("second", "to-second")}]
    desk.say("a", "question", first=first, second=[{"trigger_agent": ask("third", "to-third")}])
    words = "earlier", "question", "hidden", "to-second", "to-third"
    assert desk.order("third", "1234", *words) == [*words]
    assert desk.order("first", *words) == ["earlier", "question", "hidden"]
    desk.say("a", "later")
    assert desk.order("first", *words, "later") == [*words, "later"]


def test_only_code_can_send_a_child_to_another_conversation(folder):
    desk = Desk(folder)
    desk.say("b", "private")
    desk.say("a", "question", first=[{"trigger_agent": ask("second", {"chat": "b"})}])
    assert desk.order("second", "private", "question") == ["question"]
    desk.say("a", "question", first=[{"pass_to": {"chat": "b"}}])
    assert desk.order("second", "private", "question") == ["private"]


def test_check_finds_a_wrong_name_and_a_missing_await(folder):
    code = """
        from keylane.tools import trigger_agent as go, trigger_agent_at

        async def f(name):
            await go(name, {}), await go("echo", {})
            await trigger_agent_at(agent_name="ehco", payload={})
            go("echo", {})
    """
    write_files(folder, {"tools/more.py": code})
    found = [str(each) for each in Sandbox(folder).project.warnings if "more.py" in str(each)]
    assert found == [
        "tools/more.py:5: this trigger_agent_at will fail: no agent is named 'ehco'; did you mean "
        "'echo'?",
        "tools/more.py:6: this trigger_agent starts nothing: await it, or give it to asyncio.run",
    ]
