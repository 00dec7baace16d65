"""A child that asks for approval, and waits for none."""

import json

import pytest
import yaml
from support.system import write_files

from keylane.testing import Sandbox

TOOLS = """
    def refund(order: str, context):
        return f"refunded {order} to {context['payload'].get('chat')}"
"""
WORKFLOW = """
    async def flow(run, payload):
        return await run.agent("billing", {"chat": payload["chat"], "message": "refund A"})
"""
APPROVAL = {"tools": ["shop.refund"], "wait": False}
KEYED = {"concurrency": {"key": "chat"}}


class Chat:
    """`support` refunds, or hands over the payload under `pass`. `billing` refunds."""

    def __init__(self, folder, **billing):
        shared = {"description": "d", "model": "a/b", "approval": APPROVAL}
        shared |= {"session": {"scope": "shop", "key": "input.chat"}}
        agents = [
            shared | KEYED | {"name": "support", "tools": ["shop.refund", "trigger_agent"]},
            shared | {"name": "billing", "tools": ["shop.refund"]} | billing,
            {"name": "flow", "description": "d", "type": "workflow", "workflow": "flows.flow"},
        ]
        files = {f"agents/{it['name']}.yaml": yaml.safe_dump(it) for it in agents}
        write_files(folder, files | {"tools/shop.py": TOOLS, "workflows/flows.py": WORKFLOW})
        self.sandbox, self.shown = Sandbox(folder, model=self._reply), []

    def _reply(self, messages):
        self.shown.append([it.get("content") or "" for it in messages])
        role, text = messages[-1]["role"], messages[-1]["content"]
        if role == "user" and '"pass"' in text:
            return {"trigger_agent": {"agent_name": "billing", "payload": json.loads(text)["pass"]}}
        return {"refund": {"order": "A"}} if role == "user" and "refund A" in text else text

    def say(self, chat, text):
        return self.sandbox.run("support", {"chat": chat, "text": text})

    def hand_over(self, chat, payload="refund A"):
        [child] = self.sandbox.run("support", {"chat": chat, "pass": payload}).children
        return child

    def saw(self, text):
        return any(text in each for each in self.shown[-1])


@pytest.mark.parametrize("billing", [{}, KEYED, {"session": {"scope": "shop", "key": "context.x"}}])
@pytest.mark.parametrize("payload", ["refund A", {"chat": "ann", "message": "refund A"}])
def test_the_linked_run_stays_in_the_conversation(tmp_path, billing, payload):
    chat = Chat(tmp_path, **billing)
    chat.say("ann", "Ann's address"), chat.say("eve", "Eve's address")
    child = chat.hand_over("eve", payload)
    assert (child.status, child.approve().status) == ("completed", "completed")
    assert (chat.saw("Ann's"), chat.saw("Eve's")) == (False, True)
    for name in ("ann", "eve"):
        chat.say(name, "any news?")
        assert chat.saw("refunded A") == (name == "eve")


@pytest.mark.parametrize("name", ["eve", 42])
@pytest.mark.parametrize("payload", ["refund A", {"chat": "ann", "message": "refund A"}])
def test_a_model_does_not_choose_the_customer(tmp_path, name, payload):
    chat = Chat(tmp_path, **KEYED)
    child = chat.hand_over(name, payload)
    assert any(shown[-1] == "refund A" for shown in chat.shown)  # as plain text
    assert (child.key, child.approvals[0]["key"]) == (str(name), str(name))
    assert child.approve().output == f"refunded A to {name}"


@pytest.mark.parametrize("billing", [{}, KEYED, {"approval": {"tools": []}}])
def test_the_agents_of_a_conversation_share_its_approvals(tmp_path, billing):
    chat = Chat(tmp_path, **billing)
    first, child = chat.say("eve", "refund A"), chat.hand_over("eve")
    assert (len(first.approvals), child.approvals, child.effects) == (1, [], [])
    assert "asked for before" in child.output
    assert "asked for before" not in chat.hand_over("ann").output


def test_a_second_handover_joins_the_approval_of_the_first(tmp_path):
    chat = Chat(tmp_path)
    assert [len(chat.hand_over("eve").approvals) for _ in range(2)] == [1, 0]


def test_a_workflow_gets_its_childs_first_answer(tmp_path):
    chat = Chat(tmp_path, **KEYED)
    parent = chat.sandbox.run("flow", {"chat": "eve"})
    assert (parent.status, "awaits a person's approval" in parent.output) == ("completed", True)
    [child] = parent.children
    again = parent.retry()
    assert (again.output, len(child.approvals)) == (parent.output, 1)
    assert child.approve().output == "refunded A to eve"


def test_no_crash_of_a_handover_does_harm(tmp_path):
    event = {"chat": "eve", "pass": "refund A"}
    Chat(tmp_path, **KEYED).sandbox.crash_test("support", event, approvals=True)
