"""Approvals that do not block a conversation, on the engine with a store in memory."""

import json
import re
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import yaml
from support.apis import APIS
from support.chats import PLAIN_TEXT
from support.provider import Provider, calls, says
from support.system import write_files

from keylane.agents.steps import Steps
from keylane.errors import Conflict
from keylane.project.loader import load_project
from keylane.testing import Sandbox

TOOLS = """
    import json, os
    from pydantic import SecretStr
    from keylane import Happened, NotHappened, PermanentError, tool

    def _log(*line):
        with open(os.environ["SHOP_LOG"], "a") as log:
            log.write(json.dumps(line) + "\\n")

    def refund(order: str, context, currency: str = "EUR", pin: SecretStr | None = None):
        if order == "closed":
            raise PermanentError("the order is closed")
        _log("refund", order, currency, context.get("account"))
        return f"refunded {order}"

    @tool(idempotent=True, settle=0)
    def tell(token, arguments):
        _log("tell", arguments["order"])
"""
MIDDLEWARE = """
    from decimal import Decimal
    from tools.shop import _log

    def before(content, context):
        context["account"] = context["payload"].get("account", "acc")
        context["limit"] = Decimal("1.50")
        return {"role": "user", "parts": [{"text": context["payload"]["text"]}]}

    def after(response, context):
        assert context["limit"] == Decimal("1.50")
"""
SEQUENCE = "name: s\ndescription: d\ntype: sequential\nagents: [chat]"
APPROVAL = {"tools": ["shop.refund"], "wait": False, "owner": "finance", "notify": "shop.tell"}


class Shop:
    """Its model refunds what a message names, and otherwise repeats what it was last told."""

    def __init__(self, folder):
        self.folder, self.requests, self.fails, self.repeats = folder, [], False, False
        self.log = folder / "log"
        self.log.touch()
        self._versions = 0

    def project(self, files=None, approval=None, **fields):
        agent = {
            "name": "chat",
            "description": "d",
            "model": "a/b",
            "tools": ["shop.refund"],
            "concurrency": {"key": "chat"},
            "session": {"key": "input.chat"},
            "approval": APPROVAL | (approval or {}),
        } | fields
        self._versions += 1
        folder = self.folder / str(self._versions)
        text = yaml.safe_dump({name: it for name, it in agent.items() if it is not None})
        own = {"agents/chat.yaml": text, "tools/shop.py": TOOLS, "middleware/chat.py": MIDDLEWARE}
        write_files(folder, {path: it for path, it in (own | (files or {})).items() if it})
        return folder

    def open(self, *given, **fields):
        self.sandbox = Sandbox(self.project(*given, **fields), model=self.model)
        return self

    def model(self, messages):
        self.requests.append(messages)
        last = messages[-1]
        if last["role"] == "user" and last["content"].startswith("refund "):
            order = last["content"].split()[1]
            return {"refund": {"order": order}}
        if last["role"] == "user" and last["content"].startswith("call "):
            return json.loads(last["content"].removeprefix("call "))
        if self.fails:
            raise RuntimeError
        if self.repeats and last["content"].startswith(("refunded", "[A notice")):
            return {"refund": {"order": "A"}}
        return last["content"]

    def say(self, text, chat="ana", **more):
        script = {name: more.pop(name) for name in ["approvals"] if name in more}
        return self.sandbox.run("chat", {"chat": chat, "text": text, **more}, **script)

    def did(self, what):
        lines = map(json.loads, self.log.read_text().splitlines())
        return [rest for name, *rest in lines if name == what]

    @property
    def roles(self):
        return [message["role"][0] for message in self.requests[-1]]


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shop = Shop(tmp_path)
    monkeypatch.setenv("SHOP_LOG", str(shop.log))
    return shop


@pytest.mark.parametrize("without", [{}, {"session": None}, {"session": None, "concurrency": None}])
def test_the_linked_run_makes_the_call_and_the_model_answers(shop, without):
    first = shop.open(**without).say("refund A")
    assert (first.status, shop.did("refund"), shop.did("tell")) == ("completed", [], [["A"]])
    assert "awaits a person's approval" in first.output
    assert first.show()["context"]["awaits_approval"] is True
    [approval] = first.approvals
    assert (approval["arguments"], approval["blocks"]) == ({"order": "A"}, False)

    linked = first.approve()
    assert (linked.status, linked.output, linked.key) == ("completed", "refunded A", first.key)
    assert shop.did("refund") == [["A", "EUR", "acc"]]
    assert "".join(shop.roles) == "uatauat"
    assert [it["content"] for it in shop.requests[-1]].count("refund A") == 1
    context = linked.show()["context"]
    assert (context["approval_of"], "awaits_approval" in context) == (first.id, False)
    assert first.show()["waits"][0]["detail"]["linked_run"] == linked.id
    assert [line["role"] for line in linked.show()["conversation"]][:3] == [
        "user",
        "assistant",
        "tool",
    ]
    shop.say("thanks")
    assert "".join(shop.roles) == ("u" if without else "uatauatau")


def test_an_identical_call_joins_and_another_customers_does_not(shop):
    first, again = shop.open().say("refund A"), shop.say("refund A")
    assert "asked for before" in again.output
    assert again.approvals == []
    others = [shop.say("refund B"), shop.say("refund A", chat="ben")]
    assert [len(run.approvals) for run in others] == [1, 1]
    assert shop.did("tell") == [["A"], ["B"], ["A"]]
    first.approve()
    assert len(shop.say("refund A").approvals) == 1  # a new request, once that one is made
    assert len(shop.did("refund")) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"session": {"key": "input.account"}},
        {"session": None, "subject": "account"},
        {"session": None, "tenant": {"key": "account"}},
        {"session": None, "concurrency": None},
    ],
)
def test_people_who_share_a_lane_or_have_none_share_no_approval(shop, fields):
    shop.open(**fields)
    runs = [shop.say("refund A", account=name) for name in ("x", "y")]
    runs[1].approve()
    assert shop.did("refund") == [["A", "EUR", "y"]]
    assert len(runs[0].approvals) == 1


def test_a_condition_that_no_longer_holds_does_not_make_the_open_call(shop):
    shop.open(approval={"tools": [{"shop.refund": "context.account == 'new'"}]})
    shop.say("refund A", account="new")
    assert "asked for before" in shop.say("refund A", account="old").output
    assert shop.say("refund B", account="old").output == "refunded B"


@pytest.mark.parametrize("deployed", [{"tools": []}, {"tools": [], "wait": True}, {"wait": True}])
def test_a_deploy_that_drops_the_rule_does_not_make_the_open_call(shop, deployed):
    first = shop.open().say("refund A")
    shop.sandbox.deploy(shop.project(approval=deployed))
    assert "asked for before" in shop.say("refund A", approvals=True).output
    assert shop.say("refund B", approvals=True).output == "refunded B"
    first.approve()
    assert "not made again" in first.retry().output
    assert [order for order, *_ in shop.did("refund")] == ["B", "A"]


def test_a_call_is_identical_if_the_tool_would_get_the_same(shop):
    tools = """
        from decimal import Decimal
        from pydantic import BaseModel

        class Line(BaseModel):
            count: int
            unit: str = "piece"

        def refund(amount: Decimal, lines: list[Line], note: str | None = None, fee=0): ...
    """
    shop.open({"tools/shop.py": tools, "middleware/chat.py": PLAIN_TEXT}, {"notify": None})

    def opens(**changes):
        call = {"refund": {"amount": 10, "lines": [{"count": 1}]} | changes}
        return len(shop.say(f"call {json.dumps(call)}").approvals)

    assert opens() == 1
    lines = [{"count": "1", "unit": "piece"}]
    assert [opens(amount="10.00"), opens(note=None, fee=0.0), opens(lines=lines)] == [0, 0, 0]
    lines = [{"count": 1, "unit": "box"}]
    assert [opens(amount="10.01"), opens(note=""), opens(fee=False), opens(lines=lines)] == [1] * 4


def test_a_call_that_stops_the_run_lets_the_owner_be_told(shop):
    stop = """
    import asyncio
    from keylane import StopProcessing, TransientError

    tries = []

    @tool(idempotent=True, settle=0)
    async def tell(arguments):
        tries.append(1)
        if len(tries) == 1:
            await asyncio.sleep(0.2)
            raise TransientError("busy")
        _log("tell", arguments["order"])

    @tool(read_only=True)
    async def stop():
        while not tries:
            await asyncio.sleep(0.001)
        raise StopProcessing("bye")
    """
    shop.open({"tools/shop.py": TOOLS + stop}, tools=["shop.refund", "shop.stop"])
    first = shop.say('call {"refund": {"order": "A"}, "stop": {}}')
    assert (first.output, len(first.approvals), shop.did("tell")) == ("bye", 1, [["A"]])


def test_a_retry_sends_the_notification_that_its_run_did_not_reach(shop, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(Steps, "notify", None)
        first = shop.open().say("refund A")
    assert (first.status, len(first.approvals), shop.did("tell")) == ("failed", 1, [])
    again = first.retry()
    assert (again.approvals, shop.did("tell")) == ([], [["A"]])
    assert (again.retry().status, shop.did("tell")) == ("completed", [["A"]])


@pytest.mark.parametrize("deployed", [None, {"tools": []}, {"wait": True}])
def test_the_model_cannot_repeat_the_call_in_the_linked_run(shop, deployed):
    first = shop.open().say("refund A")
    if deployed:
        shop.sandbox.deploy(shop.project(approval=deployed))
    shop.repeats = True
    linked = first.approve()
    assert "not made again" in linked.output
    assert (linked.approvals, len(shop.did("refund"))) == ([], 1)


@pytest.mark.parametrize("how", ["rejected", "expired"])
def test_a_refusal_is_reported_and_is_not_asked_again(shop, how):
    first = shop.open().say("refund A")
    shop.repeats = True
    linked = first.reject(reason="too late") if how == "rejected" else first.wait().linked[0]
    assert (linked.status, linked.approvals, shop.did("refund")) == ("completed", [], [])
    told = "rejected: too late" if how == "rejected" else "did not come before its deadline"
    assert told in shop.requests[-2][-1]["content"]
    assert linked.show()["context"]["approval_outcome"] == how
    assert len(first.wait(10**6).linked) == 1


def test_a_rejection_fails_the_linked_run_if_the_file_says_so(shop):
    linked = shop.open(approval={"on_rejection": "fail"}).say("refund A").reject(reason="no")
    assert (linked.status, linked.error) == ("failed", "the approval was rejected: no")
    shop.say("any news?")
    assert "was rejected: no" in shop.requests[-1][-3]["content"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"tools": [], "approval": {"tools": []}}, "no longer has the tool"),
        ({"files": {"tools/shop.py": TOOLS.replace('"EUR"', '"USD"')}}, "have changed since"),
        ({"files": {"tools/shop.py": TOOLS.replace("order: str", "order: int")}}, "parameters"),
        (
            {
                "type": "tool",
                "tool_name": "shop.refund",
                "files": {"tools/shop.py": TOOLS.replace("order: str", "payload")},
            },
            "no model",
        ),
    ],
)
def test_a_deploy_never_changes_the_approved_call(shop, change, why):
    first = shop.open().say("refund A")
    shop.sandbox.deploy(shop.project(**change))
    linked = first.approve()
    assert (linked.status, shop.did("refund")) == ("failed", [])
    assert why in linked.error
    shop.sandbox.deploy(shop.project())
    assert linked.retry().output == "refunded A"


def test_a_linked_run_whose_first_run_is_lost_says_that_the_call_may_have_been_made(
    shop, monkeypatch
):
    first = shop.open().say("refund A")
    monkeypatch.setattr("keylane.testing.host.MemoryHost.journal", AsyncMock(return_value=[]))
    linked = first.approve()
    assert (linked.status, shop.did("refund")) == ("failed", [])
    assert "may have been made before" in linked.error


def test_a_retry_of_either_run_repeats_nothing(shop):
    shop.open().fails = True
    first = shop.say("refund A")
    linked = first.approve()
    assert (first.status, linked.status) == ("failed", "failed")
    shop.fails = False
    shop.say("any news?")
    results = [it["content"] for it in shop.requests[-1] if it["role"] == "tool"]
    assert "awaits a person's approval" in results[0]
    assert results[1:] == ["refunded A"]
    again = linked.retry()
    assert (again.output, again.retry().output) == ("refunded A", "refunded A")
    assert "not made again" in first.retry().output
    assert (len(shop.did("refund")), len(shop.did("tell"))) == (1, 1)


def test_a_call_that_fails_is_the_models_to_report(shop):
    linked = shop.open().say("refund closed").approve()
    assert (linked.status, "the order is closed" in linked.output) == ("completed", True)


def test_each_hook_runs_once_and_secrets_and_redactions_hold(shop):
    hooks = """
        from tools.shop import _log

        def before(tool_name, params, context):
            _log("hook", "before")
            return {"order": params["order"] + "1", "pin": 's3cret"pin'}

        def after(tool_name, params, result, context):
            _log("hook", "after")
            return f"{result} for ana@example.com, on +44 20 7946 0958"
    """
    rails = {
        "input": [{"type": "pii", "mode": "redact", "config": {"entities": ["email"]}}],
        "output": [{"type": "pii_leakage", "mode": "redact", "config": {"entities": ["phone"]}}],
    }
    first = shop.open({"hooks/chat.py": hooks}, guardrails=rails).say("refund A ana@example.com")
    assert shop.did("hook") == [["before"]]
    assert first.approvals[0]["arguments"]["order"] == "A1"
    linked = first.approve()
    assert linked.output == "refunded A1 for [EMAIL_REDACTED], on [PHONE_REDACTED]"
    assert shop.did("hook") == [["before"], ["after"]]
    assert "s3cret" not in json.dumps([first.show(), linked.show(), shop.requests], default=str)
    assert "ana@example.com" not in json.dumps(shop.requests)


def test_an_approval_follows_its_agents_rename(shop):
    first = shop.open().say("refund A")
    shop.sandbox.deploy(
        shop.project(
            {"middleware/desk.py": MIDDLEWARE, "middleware/chat.py": None},
            name="desk",
            renamed_from="chat",
        )
    )
    assert "asked for before" in shop.say("refund A").output
    assert (first.approve().output, len(shop.requests[-1])) == ("refunded A", 11)


def test_the_linked_run_has_the_state_as_it_is_now(shop):
    counting = MIDDLEWARE.replace(
        'context["limit"] = ',
        'context["state"]["n"] = context["state"].get("n", 0) + 1\n        context["limit"] = ',
    )
    tools = TOOLS.replace('context.get("account")', 'context["state"]["n"]')
    shop.open({"middleware/chat.py": counting, "tools/shop.py": tools}, state=True)
    first, _ = shop.say("refund A"), shop.say("any news?")
    first.approve()
    assert shop.did("refund") == [["A", "EUR", 2]]


def test_a_withdrawal_starts_no_run_and_frees_the_call(shop):
    first = shop.open().say("refund A").withdraw()
    assert (first.approvals, first.wait(10**6).linked) == ([], [])
    assert len(shop.say("refund A").approvals) == 1
    waiting = shop.open(approval={"wait": True}).say("refund A")
    with pytest.raises(Conflict, match="Reject it, or cancel the run"):
        waiting.withdraw()


def test_a_run_that_has_asked_is_not_restarted_and_a_collected_one_keeps_its_events(shop):
    shop.open(concurrency={"key": "chat", "on_conflict": "collect", "restart": True})
    events = [{"chat": "ana", "text": text} for text in ("refund A", "any news?")]
    first, second = shop.sandbox.restart("chat", events, during="refund")
    assert (first.status, second.status) == ("completed", "completed")
    assert first.approve().show()["payload"] == first.show()["payload"]


def test_a_sequence_waits(shop):
    shop.open({"agents/s.yaml": SEQUENCE})
    run = shop.sandbox.run("s", {"chat": "ana", "text": "refund A"})
    assert (run.status, run.approve().output) == ("waiting", "refunded A")


def test_the_crash_test_goes_on_into_the_linked_run(shop):
    shop.open(session=None, approval={"notify": None})
    world = {"observe": lambda: shop.did("refund"), "reset": lambda: shop.log.write_text("")}
    event = {"chat": "ana", "text": "refund A"}
    report = shop.sandbox.crash_test("chat", event, approvals=True, **world)
    assert {"deferral shop.refund", "decision", "shop.refund"} <= {
        crash.point.step for crash in report.crashes
    }
    assert "(not reached)" not in str(report)
    lying = TOOLS.replace("def refund", "@tool(idempotent=True, settle=0)\n    def refund")
    shop.open({"tools/shop.py": lying}, session=None, approval={"notify": None})
    with pytest.raises(AssertionError, match="changed destination"):
        shop.sandbox.crash_test("chat", event, approvals=True, **world)


@pytest.mark.parametrize("name", ["mistral", "deepseek", "azure", "anthropic", "google", "bedrock"])
def test_each_provider_accepts_the_linked_runs_history(shop, monkeypatch, name):
    api = APIS[name]
    with Provider() as provider:
        for variable, value in api.env(provider).items():
            monkeypatch.setenv(variable, value)
        asks = api.replies("", ("call00001", "refund", {"order": "A"}))
        model = provider.script(api.model, [asks, *map(api.replies, ["Soon.", "Done.", "Bye."])])
        shop.sandbox = Sandbox(shop.project(model=api.name))
        assert shop.say("refund A").approve().output == "Done."
        assert shop.say("thanks").output == "Bye."
    assert "refunded A" in json.dumps(model.requests[2].body)


def test_a_model_that_signs_its_reasoning_gets_the_call_in_a_past_turn(shop, monkeypatch):
    asks = calls(("refund", {"order": "A"}))
    asks.body["choices"][0]["message"]["reasoning_content"] = "They want a refund."
    with Provider() as provider:
        monkeypatch.setenv("KEYLANE_PROVIDER_SCRIPTED_BASE_URL", provider.url)
        model = provider.script("chat", [asks, says("Soon."), says("Done.")])
        shop.sandbox = Sandbox(shop.project(model="scripted/chat"))
        assert shop.say("refund A").approve().output == "Done."
    assert model.requests[2].roles[-4:] == ["assistant", "tool", "assistant", "user"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, None),
        ({"concurrency": None}, "a repeated call opens a second approval"),
        ({"files": {"agents/s.yaml": SEQUENCE}}, "in a sequence it waits"),
        (
            {
                "files": {
                    "agents/s.yaml": SEQUENCE.replace(
                        "[chat]", "[chat]\napproval: {tools: [shop.refund], wait: false}"
                    )
                }
            },
            "a sequential agent still waits",
        ),
        (
            {"tools": ["web_browser_act"], "approval": {"tools": ["web_browser_act"]}},
            "browser's calls",
        ),
    ],
)
def test_check_says_where_it_does_not_apply(shop, fields, cause):
    warnings = [str(it) for it in load_project(shop.project(**fields)).warnings]
    found = [it for it in warnings if it.startswith("agents/")]
    assert any(cause in it for it in found) if cause else not found


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "approvals.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    tool = "def refund(order: str): return 'refunded'"
    write_files(tmp_path, {"agents/support.yaml": blocks["yaml"], "tools/orders.py": tool})
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], names := {})
    names["test_a_refund_follows_its_approval"]()
