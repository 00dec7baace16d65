"""MCP servers through a real node: what is offered and sent, and what a kill -9 leaves."""

import json

import psutil
import pytest
from support.chats import Chats, Held
from support.provider import calls, says
from support.waiting import wait_until

TOKEN = "tok-4f9a1c77e2b05d38"
HEADERS = {"Authorization": "Bearer ${BANK_LOGIN}", "X-Case": "${context.payload.case}"}


@pytest.fixture(scope="module")
def chats(services, tmp_path_factory, bank):
    with Chats(services, tmp_path_factory.mktemp("chats")) as chats:
        http = bank.http | {"headers": HEADERS, "read_only": ["balance", "statements.*"]}
        faulty = http | {"headers": HEADERS | {"X-Fault": "${context.payload.fault}"}}
        rule = {"tools": [{"bank.pa*": "param.amount > 100"}]}
        chats.llm("web", mcp_servers=[http], isolation="process", approval=rule)
        chats.llm("piped", mcp_servers=[bank.stdio | {"read_only": ["process"]}])
        slow = {"initial_delay": 600, "max_delay": 600}
        chats.llm("away", mcp_servers=[faulty], max_concurrent_runs=1, retry_options=slow)
        chats.write({"hooks/web.py": HOOK})
        chats.env["BANK_LOGIN"] = TOKEN
        others = chats.start("router", "scheduler", wait=False)
        chats.worker = chats.start("worker")
        others.wait_ready()
        yield chats


HOOK = """
def after(tool_name, params, result):
    return result.replace("secret", "hidden") if tool_name == "bank.statements.export" else None
"""


def calling(*wanted):
    """A model that makes these calls, and then answers with their results."""

    def reply(request):
        results = [each["content"] for each in request.messages if each["role"] == "tool"]
        return says(" | ".join(results)) if results else calls(*wanted)

    return reply


def test_calls_are_steps_in_the_ledger_and_headers_reach_only_the_server(chats, bank):
    payment = "pay", {"account": "ana", "amount": 500}
    model = chats.script("web", calling(("balance", {"account": "ana"}), payment))
    run = chats.ask("web", case="ledger")
    [wait] = wait_until(lambda: run.show()["waits"], what="the approval")
    assert (wait["detail"]["tool"], bank.paid("ana")) == ("bank.pay", [])
    assert chats.cli("approvals", "approve", wait["resume_token"]).returncode == 0

    assert run.result()["output"] == '{"ana":70} | paid 500'
    offered = model.requests[0].tools
    assert [*offered] == ["balance", "pay", "process", "chart", "bank_statements_export", "branch"]
    assert offered["pay"]["description"] == "Transfer money to an account."
    [effect] = run.show()["effects"]
    assert (effect["target"], effect["state"]) == ("bank.pay", "verified")
    assert bank.noted("ana.paid") == [{"amount": 500, "id": effect["operation_id"]}]
    # Two pages, and no second list after the approval.
    assert len(bank.requests("ledger", "tools/list")) == 2
    assert {each["authorization"] for each in bank.requests("ledger")} == {f"Bearer {TOKEN}"}


def test_a_run_holds_no_slot_while_its_server_is_away(chats):
    chats.script("away", lambda _: says("here"))
    waiting = chats.ask("away", case="away", fault="tools/list 503 1")
    wait_until(lambda: waiting.show()["waits"], what="the backoff")
    assert chats.answer("away", case="back", fault="none") == "here"
    assert waiting.show()["status"] == "waiting"

    error = chats.error("away", case="refused", fault="server/discover 401 9,initialize 401 9")
    assert "cannot list the tools of the MCP server bank: it answered HTTP 401" in error
    journals = str(chats.db.execute("select * from journal").fetchall())
    assert "is no good" in journals
    assert TOKEN not in journals + error + chats.worker.log


def test_a_worker_does_not_start_without_a_variable_and_check_needs_none(chats):
    assert chats.cli("check", env={"BANK_LOGIN": None}).returncode == 0
    worker = chats.start("worker", env={"BANK_LOGIN": None}, wait=False)
    assert worker.wait() == 2
    assert "uses the MCP server bank, but the variable BANK_LOGIN is not set" in worker.log


@pytest.mark.outage
def test_a_kill_inside_a_write_repeats_nothing_and_leaves_no_server(chats, bank):
    chats.script("piped", calling(("process", {})))
    process = json.loads(chats.answer("piped"))
    assert "WORLD" in process["variables"]
    assert not [name for name in process["variables"] if name.startswith(("BANK", "KEYLANE"))]
    server = psutil.Process(process["pid"])

    chats.script("piped", calling(("pay", {"account": "piped", "amount": 5, "then": "block"})))
    held = Held(says("too late"))
    pay = calling(("pay", {"account": "web", "amount": 5, "then": "wait"}))

    def web(request):
        if "reading" not in request.texts[0]:
            return pay(request)
        if len(request.messages) == 1:
            return calls(("bank_statements_export", {"lines": 5000}))
        if len(request.messages) > 3:
            return says(request.texts[-1])
        if len(chats.nodes) == nodes:
            return held(request)
        result_id = request.texts[-1].split('"')[1]
        return calls(("read_tool_result", {"result_id": result_id, "offset": 94981}))

    nodes = len(chats.nodes)
    chats.script("web", web)
    runs = {name: chats.ask(name, case="kill") for name in ("piped", "web")}
    reading = chats.ask("web", case="reading")
    held.asked()
    wait_until(lambda: bank.paid("piped") and bank.paid("web"), what="both writes")
    chats.worker.kill()
    wait_until(lambda: has_ended(server), what="the end of the stdio server")

    chats.start("worker")
    for name, run in runs.items():
        wait_until(lambda run=run: run.show()["waits"], what="the question to an operator")
        [effect] = run.show()["effects"]
        assert (effect["target"], effect["state"]) == ("bank.pay", "unknown")
        chats.resolve(effect, True, b'"paid, says Ana"')
        assert run.result()["output"] == "paid, says Ana"
        assert bank.paid(name) == [5]
    assert len(bank.requests("kill", "tools/call")) == 1
    assert reading.result()["output"] == "line 004999 hidden\n\n\n[This is the end of the result.]"
    assert bank.noted("exports").count(5000) == 1
    held.release()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
