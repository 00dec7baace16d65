"""Discoverable tools and results that are cut, in the sandbox; and the names of servers' tools."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.provider import Provider, calls, says
from support.system import write_files

from keylane.agents.llm.tool_names import model_names
from keylane.agents.llm.tool_search import search
from keylane.agents.mcp.results import value_of
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.conversation.tool_results import MAX_SHOWN, result_text
from keylane.journal.redactions import Redactions
from keylane.messages.conversations import ToolSchema
from keylane.testing import Sandbox

TOOLS = '''
from keylane import tool

@tool(read_only=True)
def find_invoices(customer: str):
    """List a customer's invoices."""
    return [customer]

def refund(amount: int):
    """Pay money back."""
    return f"refunded {amount}"

def erase():
    """Erase a customer."""
    return "erased"

@tool(read_only=True)
def report():
    return "".join(f"{number:05}é " for number in range(10_000))

def read_tool_result():
    return "the project's own"
'''
REPORT = "".join(f"{number:05}é " for number in range(10_000))


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def make(tmp_path, provider, monkeypatch):
    def make(files=None, **fields):
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        agent = yaml.safe_dump({"name": "a", "description": "a", "model": "scripted/a"} | fields)
        write_files(tmp_path, {"agents/a.yaml": agent, "tools/t.py": TOOLS, **(files or {})})
        return Sandbox(tmp_path)

    return make


def use(name, arguments):
    return "use_tool", {"tool_name": name, "arguments": arguments}


def test_a_discoverable_tool_is_found_and_called_as_itself(make, provider):
    hidden = ["t.find_invoices", "t.refund", {"t.erase": "input.admin"}]
    approval = {"tools": [{"t.refund": "param.amount > 50"}]}
    hook = {"hooks/a.py": "def after(tool_name, params, result): return [tool_name, result]"}
    sandbox = make(hook, tools=["t.report"], discoverable_tools=hidden, approval=approval)
    refused = [
        use("erase", {}),
        use("refund", {"amount": "much"}),
        ("use_tool", {"tool_name": "refund", "amount": 5}),
        ("refund", {"amount": 5}),
    ]
    made = use("t.find_invoices", '{"customer": "ana"}'), use("refund", {"amount": 60})
    asked = calls(("search_tools", {"query": "customer invoice"}))
    model = provider.script("a", [asked, calls(*refused), calls(*made), says("done")])

    run = sandbox.run("a")
    assert [wait["tool"] for wait in run.approvals] == ["t.refund"]
    assert run.approve().output == "done"
    assert [effect["target"] for effect in run.effects] == ["t.refund"]
    assert [*model.requests[0].tools] == ["report", "search_tools", "use_tool"]
    [found] = json.loads(model.requests[1].texts[-1])["tools"]
    assert (found["name"], found["parameters"]["required"]) == ("find_invoices", ["customer"])
    causes = "no tool named erase", "Wrong arguments for refund", "must be", "by way of use_tool"
    for cause, text in zip(causes, model.requests[2].texts[-4:], strict=True):
        assert cause in text
    assert model.requests[3].texts[-2:] == ['["find_invoices",["ana"]]', '["refund","refunded 60"]']


def test_a_search_replays_as_it_was_whatever_the_docstrings_become(make, provider, tmp_path):
    sandbox = make(discoverable_tools=["t.refund"], approval={"tools": ["t.refund"]})
    script = [calls(("search_tools", {"query": "money"})), calls(use("refund", {"amount": 1}))]
    model = provider.script("a", [*script, says("done")])
    run = sandbox.run("a")
    write_files(tmp_path, {"tools/t.py": TOOLS.replace("Pay money back", "Other words")})
    sandbox.deploy(tmp_path)
    assert run.approve().output == "done"
    assert model.requests[2].texts[:3] == model.requests[1].texts


def reading_on(request):
    if request.roles[-1] == "user":
        return calls(("report", {}))
    note = re.search(r'call (\w+) with result_id "(\w+)" and offset (\d+)', request.texts[-1])
    if note:
        return calls((note[1], {"result_id": note[2], "offset": int(note[3])}))
    parts = [each["content"] for each in request.messages if each["role"] == "tool"]
    return says("".join(part.rpartition("\n\n[")[0] for part in parts))


@pytest.mark.parametrize("own", [[], ["t.read_tool_result"]])
def test_a_model_reads_all_of_a_cut_result(make, provider, own):
    model = provider.script("a", reading_on)
    run = make(tools=["t.report", *own]).run("a")
    assert run.output == REPORT
    assert [step["name"] for step in run.steps].count("t.report") == 1
    added = [*model.requests[1].tools][len(model.requests[0].tools) :]
    assert added == ["keylane_read_tool_result" if own else "read_tool_result"]


def test_a_result_of_an_earlier_run_cannot_be_read_on(make, provider):
    def read(offset):
        def reply(_):
            name = re.search(r'result_id "(\w+)"', model.requests[1].texts[-1])[1]
            return calls(("read_tool_result", {"result_id": name, "offset": offset}))

        return reply

    report, echo = calls(("report", {})), lambda request: says(request.texts[-1])
    again = calls(("report", {}))
    model = provider.script("a", [report, read(70_000), echo, read(5), echo, again, read(5), echo])
    sandbox = make(tools=["t.report"], session=True)
    assert "from 0 to 69999" in sandbox.run("a").output
    assert "no longer available" in sandbox.run("a").output
    assert "no longer available" in sandbox.run("a").output


def test_a_cut_halves_nothing_that_was_redacted():
    redactions = Redactions()
    redactions.add({"ana@example.com": "[EMAIL]"})
    text = result_text(
        " " * (MAX_SHOWN - 7) + "ana@example.com" + " " * 70_000, redactions, HiddenHeaders(), "c"
    )
    assert " [EMAIL]\n\n[This result was shortened" in text


def test_a_search_puts_the_best_first_and_offers_names_if_nothing_fits():
    about = {
        "listOrders": "List the orders.",
        "cancel_order": "Cancel an order before it is shipped.",
        "track": "Say where the delivery of an order is.",
    }
    tools = [ToolSchema(name, text, {}) for name, text in about.items()]
    best = {"cancelled? cancel my order": 1, "deliveries": 2, "list": 0, "track": 2}
    for query, index in best.items():
        assert search(query, tools)["tools"][0]["name"] == tools[index].name
    assert search("天気", tools)["names"] == [*about]


spellings = st.text("ab_.-1 é", min_size=1, max_size=3) | st.just("x" * 70)


@given(
    st.lists(st.tuples(st.sampled_from(["a", "a_b", "1"]), spellings), unique=True),
    st.sets(spellings),
)
def test_every_tool_gets_a_name_of_its_own_that_providers_accept(tools, taken):
    names = model_names(tools, taken)
    assert len(set(names) - taken) == len(tools)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names)


def text(words):
    return {"type": "text", "text": words}


AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
BLOB = "[Left out: 1 bytes of binary content]"


@pytest.mark.parametrize(
    ("content", "data", "value"),
    [
        ([], None, ""),
        ([], {"a": 1}, {"a": 1}),
        ([], {"result": []}, []),
        ([text("1"), text("2")], {"result": [1, 2]}, [1, 2]),
        ([text("12")], {"result": "12"}, "12"),
        ([text("Found one")], {"id": 7}, {"text": "Found one", "data": {"id": 7}}),
        ([AUDIO], {"result": AUDIO}, "[Left out: 3 bytes of audio/wav content]"),
        ([{"type": "resource", "resource": {"uri": "a:b", "text": "hi"}}], None, "hi"),
        ([{"type": "resource", "resource": {"blob": "AA=="}}], None, BLOB),
        ([{"type": "resource_link", "name": "n", "uri": "a:b"}], None, "[A link to n: a:b]"),
    ],
)
def test_a_servers_result_is_given_once_and_without_binary_content(content, data, value):
    assert value_of({"content": content, "structuredContent": data}) == value
