"""What each way of failing means for the ledger, in the sandbox and against a real server."""

import json
import os
import secrets
import signal
import socket
from pathlib import Path

import psutil
import pytest
import yaml
from support.system import write_files
from support.waiting import wait_until

from keylane import NotHappened
from keylane.agents.mcp import connections
from keylane.errors import UsageError
from keylane.testing import Sandbox

HEADERS = {"X-Case": "${context.payload.case}", "X-Fault": "${context.payload.fault}"}
HANDSHAKE = "server/discover 404 99"  # as with a server of an older protocol, which has sessions
EXAMPLE = Path(__file__).parents[3] / "examples" / "support_chat" / "shop_server.py"


def model(messages):
    """Makes the payload's `calls` in turn, and answers with their results."""
    question = next(each["content"] for each in messages if each["role"] == "user")
    results = [each["content"] for each in messages if each["role"] == "tool"]
    wanted = json.loads(question)["calls"]
    return wanted[len(results)] if wanted[len(results) :] else " | ".join(results) or "no calls"


def agent(name="a", **fields):
    fields = {"name": name, "description": name, "model": "test/model"} | fields
    return {f"agents/{name}.yaml": yaml.safe_dump(fields)}


@pytest.fixture
def case():
    return secrets.token_hex(6)


@pytest.fixture
def make(tmp_path, bank):
    def make(server=None, files=None, **fields):
        server = server or {}
        if "command" not in server:
            server = bank.http | {"headers": HEADERS} | server
        write_files(tmp_path, agent(mcp_servers=[server], **fields) | (files or {}))
        return Sandbox(tmp_path, model=model)

    return make


@pytest.fixture
def event(case):
    return lambda *calls, fault="none": {"case": case, "fault": fault, "calls": calls}


@pytest.fixture
def pay(case):
    return lambda amount=5, **more: {"pay": {"account": case, "amount": amount, **more}}


def states(run):
    return [effect["state"] for effect in run.effects]


@pytest.mark.parametrize(
    ("fault", "sent", "paid", "state", "told"),
    [
        ("tools/call 401 9", 1, [], "none", "did not take the call: it answered HTTP 401"),
        ("tools/call 429 2", 3, [5], "verified", "paid 5"),
        (f"{HANDSHAKE},tools/call 404 1", 2, [5], "verified", "paid 5"),
        ("tools/call 502 9", 1, [5], "unknown", "It is not known whether the call took effect"),
        ("tools/call cut 9", 1, [5], "unknown", "the connection was lost"),
        (f"{HANDSHAKE},tools/call cut 9", 1, [5], "unknown", "the connection was lost"),
    ],
)
def test_only_a_call_that_was_turned_away_is_sent_again(
    make, bank, case, event, pay, fault, sent, paid, state, told
):
    run = make().run("a", event(pay(), fault=fault))
    assert told in run.output
    assert (len(bank.requests(case, "tools/call")), bank.paid(case)) == (sent, paid)
    assert states(run) == [state]


@pytest.mark.parametrize("fault", ["none", HANDSHAKE])
def test_a_protocol_error_from_within_a_tool_is_no_refusal(make, bank, case, event, pay, fault):
    run = make().run("a", event(pay(then="ask"), fault=fault))
    assert (states(run), bank.paid(case)) == (["unknown"], [5])


def test_a_server_that_has_gone_by_the_time_of_the_call_leaves_no_doubt(
    make, bank, case, event, pay, monkeypatch
):
    monkeypatch.setenv("BANK_URL", bank.http["url"])
    run = make({"url": "${BANK_URL}"}, approval={"tools": ["bank.pay"]}).run("a", event(pay()))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("BANK_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/mcp")
        run.approve()
        assert "it cannot be reached" in run.output
        assert (states(run), bank.paid(case)) == (["none"], [])

        run = make({"url": "${BANK_URL}"}).run("a", event())
        assert run.error.startswith("cannot list the tools of the MCP server bank: it cannot be")
        assert run.error.endswith("(attempt 3 of 3)")
        assert 30 <= run.elapsed < 60


@pytest.mark.parametrize("fault", ["tools/list 503 2", "server/discover 500 1,initialize 500 1"])
def test_a_list_is_retried(make, event, pay, fault):
    assert make().run("a", event(pay(), fault=fault)).output == "paid 5"


def test_a_server_that_does_not_answer_is_not_waited_for(make, bank, case, event, pay):
    sandbox = make(retry_options={"attempts": 1, "attempt_timeout": 0.3})
    run = sandbox.run("a", event(fault="server/discover silence 9"))
    assert "it gave no answer within 0.3 s" in run.error
    # The call's time runs out while it connects anew, so it is known not to have been sent.
    headers = HEADERS | {"X-Fault": "${context.fault}"}
    files = {
        "middleware/a.py": "def before(content, context): context['fault'] = 'none'",
        "hooks/a.py": "def before(t, p, context): context['fault'] = 'server/discover silence 9'",
    }
    once = {"attempts": 1}
    run = make({"headers": headers, "timeout": 0.3}, files, retry_options=once).run(
        "a", event(pay())
    )
    assert "it was not ready in time" in run.output
    assert (states(run), bank.paid(case)) == (["none"], [])


def test_a_call_that_takes_too_long_waits_for_an_operator(make, bank, case, event, pay):
    run = make({"timeout": 0.5}).run("a", event(pay(then="wait")))
    assert (run.status, states(run), bank.paid(case)) == ("waiting", ["unknown"], [5])


@pytest.mark.parametrize(("field", "sent"), [("idempotent", 2), ("read_only", 2), ("atomic", 1)])
def test_a_declaration_decides_whether_a_lost_call_is_repeated(
    make, bank, case, event, pay, field, sent
):
    make({field: ["pay"]}).run("a", event(pay(), fault="tools/call cut 1"))
    paid = bank.noted(f"{case}.paid")
    assert (len(paid), len({each["id"] for each in paid})) == (sent, 1)


@pytest.mark.parametrize("trusted", [True, False])
def test_annotations_count_only_if_they_are_trusted(make, event, trusted):
    run = make({"trust_annotations": trusted}).run("a", event({"balance": {"account": "x"}}))
    assert states(run) == ([] if trusted else ["verified"])


def test_an_error_result_leaves_a_write_in_doubt(make, bank, case, event, pay):
    run = make().run("a", event(pay(then="raise"), pay()))
    assert (run.status, states(run), bank.paid(case)) == ("waiting", ["unknown"], [5])
    run.resolve(NotHappened())
    assert "the ledger is locked" in run.output
    assert run.output.endswith("paid 5")


@pytest.mark.parametrize("field", ["atomic", "idempotent"])
def test_but_not_one_that_is_safe_to_make_again(make, event, pay, field):
    run = make({field: ["pay"]}).run("a", event(pay(then="raise"), pay()))
    assert "the ledger is locked" in run.output
    assert states(run) == ["none", "verified"]


def test_a_retry_takes_the_stored_result(make, bank, case, event, pay):
    after = "def after(response, context):\n    assert context['retry_of']"
    run = make(files={"middleware/a.py": after}).run("a", event(pay()))
    assert run.status == "failed"
    assert (run.retry().output, bank.paid(case)) == ("paid 5", [5])


def test_arguments_and_results(make, bank, case, event, pay):
    wanted = [
        pay("500"),
        {"balance": {"account": "a", "context": "b"}},
        {"chart": {}},
        {"branch": {"region": "north"}},
    ]
    # After an approval the connection is a new one, which has not seen the list.
    run = make(approval={"tools": ["bank.branch"]}).run("a", event(*wanted), approvals=True)
    wrong, *results = run.output.split(" | ")
    assert "at $.amount, '500' is not of type 'integer'" in wrong
    chart = "March\n[Left out: 20000 bytes of image/png content]"
    assert results == ['{"ab":70}', chart, "north branch"]
    assert len(bank.requests(case, "tools/call")) == 3


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({}, "missing, null or empty"),
        ({"id": None}, "missing, null or empty"),
        ({"id": ""}, "missing, null or empty"),
        ({"id": ["ana"]}, "neither text nor a number"),
        ({"id": "ana\r\nX-Role: admin"}, "a line break"),
        ({"id": "ana "}, "ends with a space"),
    ],
)
def test_no_call_is_made_without_a_good_header(make, bank, case, event, value, cause):
    headers = HEADERS | {"X-User": "${context.payload.user.id}"}
    run = make({"headers": headers}).run("a", event() | {"user": value})
    assert "context.payload.user.id" in run.error
    assert cause in run.error
    assert "ana" not in run.error
    assert not bank.requests(case)


def test_each_run_has_its_own_headers_and_session(make, bank, case, event, pay, monkeypatch):
    monkeypatch.setenv("BANK_LOGIN", "hidden")
    before = """
        from pydantic import SecretStr

        def before(content, context):
            context["user"] = SecretStr(context["payload"]["user"])
    """
    sandbox = make(
        {"headers": HEADERS | {"X-User": "${context.user}"}}, {"middleware/a.py": before}
    )
    for user in ("ana", "${BANK_LOGIN}"):
        assert sandbox.run("a", event(pay(), fault=HANDSHAKE) | {"user": user}).output == "paid 5"
    first, second = bank.requests(case, "tools/call")
    assert (first["x-user"], second["x-user"]) == ("ana", "${BANK_LOGIN}")
    assert first["mcp-session-id"] != second["mcp-session-id"]
    wait_until(lambda: not connections._tasks, what="the connections to close")


@pytest.mark.parametrize("field", ["tools", "read_only", "idempotent", "atomic", "approval"])
def test_a_name_that_the_server_lacks_fails_the_run(make, bank, case, event, pay, field):
    rule = {"approval": {"tools": ["bank.paay"]}} if field == "approval" else {}
    run = make({} if rule else {field: ["paay"]}, **rule).run("a", event(pay()))
    assert run.error.startswith("the MCP server bank has no tool 'paay'")
    assert run.error.endswith("did you mean 'pay'?")
    assert not bank.paid(case)


def test_a_sequences_rules_and_the_hooks_see_through_use_tool(make, bank, case, event, pay):
    rule = {"tools": [{"bank.*": "param.amount > 100"}]}
    files = agent("all", type="sequential", agents=["a"], approval=rule)
    files["hooks/a.py"] = """
        def before(tool_name, params):
            return {"amount": params["amount"] * 10} if tool_name == "bank.pay" else None
    """
    sandbox = make({"discoverable": True, "tools": ["pay", "balance"]}, files)
    uses = [{"use_tool": {"tool_name": "pay", "arguments": pay(n)["pay"]}} for n in (1, 50)]
    left_out = {"use_tool": {"tool_name": "chart"}}
    run = sandbox.run("all", event({"search_tools": {"query": "transfers"}}, left_out, *uses))
    assert [wait["tool"] for wait in run.approvals] == ["bank.pay"]
    assert bank.paid(case) == [10]
    found, refused, *_ = run.approve().output.split(" | ")
    assert [tool["name"] for tool in json.loads(found)["tools"]] == ["pay"]
    assert "There is no tool named chart" in refused
    assert [effect["target"] for effect in run.effects] == ["bank.pay"] * 2
    assert bank.paid(case) == [10, 500]


def test_tools_of_one_name_stay_apart(tmp_path, bank, event):
    servers = [bank.http | {"name": name, "tools": ["balance", "pay"]} for name in ("eu", "us")]
    files = agent(mcp_servers=servers, tools=["balance"])
    write_files(tmp_path, files | {"tools/__init__.py": "def balance(account): return 1"})
    wanted = [{name: {"account": "x"}} for name in ("us_balance", "balance", "eu_balance")]
    run = Sandbox(tmp_path, model=model).run("a", event(*wanted))
    assert [effect["target"] for effect in run.effects] == ["us.balance", "balance", "eu.balance"]


def test_a_crash_at_any_point_pays_once(make, bank, case, event, pay):
    report = make().crash_test(
        "a",
        event(pay()),
        observe=lambda: bank.paid(case),
        reset=lambda: (bank.world / f"{case}.paid").unlink(missing_ok=True),
    )
    assert {crash.point.step for crash in report.crashes} >= {"mcp_tools bank", "bank.pay"}


def test_a_stdio_server_is_shared_and_started_again(make, bank, case, event, pay):
    def pid():
        return json.loads(sandbox.run("a", event({"process": {}})).output)["pid"]

    with make(bank.stdio, approval={"tools": ["bank.pay"]}) as sandbox:
        first = pid()
        run = sandbox.run("a", event(pay(), pay(6, then="exit")))
        assert pid() == first
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not connections._tasks, what="its end to be noticed")
        run.approve().approve()
        assert (states(run), bank.paid(case)) == (["verified", "unknown"], [5, 6])


def test_a_stdio_server_that_cannot_start(make, event):
    with pytest.raises(UsageError, match="there is no program 'no-such-server'"):
        make({"name": "bank", "command": "no-such-server --stdio"}).run("a", event())
    run = make({"name": "bank", "command": "python -c 'import nothing'"}).run("a", event())
    assert "No module named 'nothing' (attempt 3 of 3)" in run.error


def test_the_examples_server_needs_no_activated_environment(make, event, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    files = {"shop_server.py": EXAMPLE.read_text()}
    shop = {"name": "shop", "command": "python shop_server.py", "read_only": ["check_stock"]}
    booking = {"book_repair": {"customer": "Ana", "problem": "brakes", "day": "Monday"}}
    before = set(psutil.Process().children(recursive=True))
    with make(shop, files) as sandbox:
        run = sandbox.run("a", event({"check_stock": {"item": "Helmets"}}, booking))
    assert run.output.startswith('{"helmet":12} | {"booking":"R-1"')
    assert set(psutil.Process().children(recursive=True)) <= before
