"""A project in Connic's format runs once its imports say `keylane`."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
from support.chats import Chats
from support.provider import calls, says
from support.system import write_files
from support.waiting import wait_until

from keylane import ToolFile
from keylane.journal.recorder import result_of
from keylane.project.spec import AgentSpec
from keylane.testing import Sandbox

SHOP = Path(__file__).with_name("connic_shop")
ANA = {"card": "ana", "options": {"large_print": True}}


def port(folder):
    shutil.copytree(SHOP, folder, dirs_exist_ok=True)
    for file in folder.rglob("*.py"):
        file.write_text(re.sub(r"(?m)^(from|import) connic\b", r"\1 keylane", file.read_text()))


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("connic")) as chats:
        port(chats.directory)
        # Connic keeps connectors and providers' keys in its dashboard.
        chats.replies = chats.topic("replies")
        outbound = {"type": "kafka", "mode": "outbound", "agents": ["front-desk"]}
        outbound["config"] = {"topic": chats.replies}
        chats.write({"connectors/replies.yaml": json.dumps(outbound)})
        chats.start()
        yield chats


def test_a_conversation(shop):
    wanted = calls(
        ("find_book", {"book_id": "b-1"}),
        ("cover", {"book_id": "b-1"}),
        ("trigger_agent", {"agent_name": "late-fee", "payload": {"days": 6}}),
        ("trigger_agent", {"agent_name": "read-page", "payload": "Hello"}),
        ("remind", {"days_late": 10}),
    )
    model = shop.script("large", [wanted, says(" We have it. "), says("Goodbye.")])
    answer = shop.answer("front-desk", **ANA, chat_id=1, text="B-1? I am ana@example.com")
    assert answer == "We have it. (1 lookups, 24 tokens)"

    first, second = model.requests
    assert first.system.strip() == "You serve ana on the gold plan. Leave {unknown} as it is."
    assert {"waive", "search_tools"} <= first.tools.keys()
    assert not {"erase", "old_loans"} & first.tools.keys()
    assert re.match(r"(?s)\[Open until six\].*EMAIL_REDACTED.*No food\.", first.texts[0])
    book, _, fee, refused, reminder = map(json.loads, second.texts[2:7])
    assert book == {"title": "Emma", "supplier_code": "***"}
    assert (fee["status"], fee["response"]) == ("completed", {"fee": 1.5})
    assert refused == {"error": "Not from this desk."}
    picture = base64.b64encode(b"\x89PNG\r\n\x1a\n a cover").decode()
    assert picture not in second.texts[3]
    assert f"data:image/png;base64,{picture}" in json.dumps(second.texts[7])

    shop.answer("front-desk", **ANA, chat_id=1, text="Thanks")
    assert "We have it." in model.requests[2].texts[-2]
    wait_until(lambda: reminder["run_id"] in {each["run_id"] for each in shop.results()})


def test_guardrails_stops_and_an_approval(shop):
    def desk(**fields):
        return shop.ask("front-desk", **ANA | {"chat_id": 2} | fields)

    shop.script("large", [calls(("close_desk", {})), calls(("waive", {"amount": 60})), says("Ok")])
    assert desk(text="sudo rm").result()["output"] == "No commands, please."
    assert desk(text="Hey!!!").result()["output"] == "This is a library."
    assert desk(card=None).result()["output"] == "Show your card."
    assert (closed := desk(text="Bye")).result()["output"] == "The desk is closed."
    waiving = desk(text="Waive it")
    [approval] = wait_until(lambda: shop.json("approvals", "list"))
    assert shop.cli("approvals", "approve", approval["resume_token"]).returncode == 0

    def published():
        return {each["run_id"] for each in shop.read(shop.replies)}

    wait_until(lambda: waiving.run_id in published())
    assert closed.run_id not in published()


def test_a_pipeline(shop):
    reader = shop.script("small", [says("Emma")])
    model = shop.script("large", [says('{"genre": "novel", "series": null}'), says("A novel")])
    assert shop.answer("donation-pipeline", page="Emma, by Jane Austen") == {"label": "A novel"}
    assert re.fullmatch(
        r"What is this\?\n\n.*page.txt.*\nEmma, by Jane Austen\n.*", reader.requests[0].texts[0]
    )
    assert json.loads(model.requests[0].texts[0]) == {"title": "Emma", "status": "completed"}


def test_a_hosted_tool_is_refused_by_name(problems):
    agent = "name: a\ndescription: d\nmodel: openai/m\ntools: [t.f]"
    [found] = problems({"agents/a.yaml": agent, "tools/t.py": "from keylane.tools import db_find"})
    assert found.startswith("tools/t.py:1: ImportError: 'db_find' is one of Connic's predefined")


@pytest.mark.parametrize(
    "fields",
    [{}, {"data": b"a", "uri": "s3://a"}, {"data": "a"}, {"data": b"a", "size_bytes": 2}],
)
def test_a_file_that_contradicts_itself_is_refused(fields):
    with pytest.raises((TypeError, ValueError), match="ToolFile"):
        ToolFile(mime_type="image/png", **fields)


CODE = """
    from keylane import StopProcessing, ToolFile, TransientError, tool

    seen = []

    def stop(payload):
        raise StopProcessing("quiet", publish_outbound=False)

    @tool(read_only=True)
    def draw():
        return ToolFile(mime_type="image/png", data=b"\\x89")

    @tool(read_only=True)
    def stumble(payload, context):
        if len(seen) < 3:
            raise TransientError
        return seen

    def keep(payload, context):
        context["kept"] = payload
        return payload.get("input")

    async def flow(run, payload):
        assert await run.call(draw) == draw()
        stop(payload)
"""
MIDDLEWARE = """
    from tools.t import seen

    def before(content, context):
        seen.append(context.get("retry_attempt", 0))
"""
AGENTS = {
    "isolated": "type: tool\ntool_name: t.stop\nisolation: process",
    "flow": "type: workflow\nworkflow: w.flow",
    "stumble": "type: tool\ntool_name: t.stumble\nretry_options: {rerun_middleware: true}",
    "keep": "type: tool\ntool_name: t.keep",
    "both": "type: sequential\nagents: [stumble, keep]",
}


@pytest.fixture
def sandbox(tmp_path):
    files = {f"agents/{n}.yaml": f"name: {n}\ndescription: d\n{it}" for n, it in AGENTS.items()}
    files |= {"tools/t.py": CODE, "workflows/w.py": "from tools.t import flow"}
    write_files(tmp_path, files | {"middleware/stumble.py": MIDDLEWARE})
    return Sandbox(tmp_path)


@pytest.mark.parametrize("agent", ["isolated", "flow"])
def test_a_stop_keeps_its_result_from_connectors(sandbox, agent):
    run = sandbox.run(agent)
    assert (run.output, result_of(run.record, None).context["publish_outbound"]) == ("quiet", False)


def test_middleware_is_told_its_attempt_and_a_stage_finds_a_list_under_input(sandbox):
    assert sandbox.run("both").output == [0, 1, 2]


@pytest.mark.parametrize(("budget", "effort"), [(0, "off"), (500, "minimal"), (12_000, "medium")])
def test_a_budget_picks_an_effort(budget, effort):
    assert AgentSpec(name="a", description="d", reasoning_budget=budget).effort == effort
