"""Code that was written for Connic gets its values in the form that it expects."""

import json

import pytest
from support.system import write_files

from keylane.testing import Sandbox

TOOLS = """
    from keylane import tool

    @tool(read_only=True)
    def price(payload):
        return {"total": 1}

    @tool(read_only=True)
    def read(payload):
        has = ["total" in payload, "tax" in payload]
        return [payload["total"], payload.get("tax", 0), *has, payload]

    @tool(read_only=True)
    def refund(): ...
"""
MODEL = {"model": "openai/m"}
TOOL = {"type": "tool", "tool_name": "t.price"}


def agent(name, **fields):
    return {f"agents/{name}.yaml": json.dumps({"name": name, "description": "d", **fields})}


@pytest.fixture
def run(tmp_path):
    def run(files, payload=None, model=lambda messages: messages[-1]["content"], **event):
        write_files(tmp_path, files | {"tools/t.py": TOOLS})
        with Sandbox(tmp_path, model=model) as sandbox:
            return sandbox.run("a", payload or {}, **event)

    return run


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("(r: str): return json.dumps(json.loads(r) | {'tax': 2})", {"total": 1, "tax": 2}),
        ("(r: 'str', context): return r.strip()", {"total": 1}),
        ("(r: str): return f'Bill: {r}'", 'Bill: {"total":1}'),
        ("(r): return r['total']", 1),
    ],
)
def test_after_middleware_that_asks_for_text_gets_json(run, code, output):
    middleware = {"middleware/a.py": f"import json\ndef after{code}"}
    assert run(agent("a", **TOOL) | middleware).output == output


def test_after_middleware_that_mistakes_a_value_for_text_is_told_the_remedy(run):
    middleware = {"middleware/a.py": "def after(response): return response.strip()"}
    assert "`response: str`" in run(agent("a", **TOOL) | middleware).error


def test_before_middleware_gets_a_files_bytes(run):
    code = "def before(content): content['parts'][1]['data'] += b' there'"
    file = {"name": "a.txt", "mime_type": "text/plain", "data": "aGk="}
    assert (
        "hi there" in run(agent("a", **MODEL) | {"middleware/a.py": code}, {"files": [file]}).output
    )


def test_a_stage_finds_the_fields_of_a_models_json(run):
    files = agent("a", type="sequential", agents=["b", "c"]) | agent("b", **MODEL)
    files |= agent("c", type="tool", tool_name="t.read")
    text = '{"total": 7}'
    assert run(files, model=text).output == [7, 0, True, False, {"message": text}]


def test_a_prompt_that_names_the_origin_gets_it_redacted_and_without_headers(run):
    guardrails = {"input": [{"type": "pii", "mode": "redact"}]}
    files = agent("a", **MODEL, system_prompt="See _kafka.key", guardrails=guardrails)
    origin = json.loads(run(files, key="of ana@example.com", headers={"a": "b"}).output)["_kafka"]
    assert origin["key"] == "of [EMAIL_REDACTED]"
    assert origin.keys() == {"topic", "partition", "offset", "timestamp", "key"}


@pytest.mark.parametrize(
    ("condition", "warns"),
    [
        ("context.role != 'guest'", True),
        ("not context.blocked", True),
        ("context.role == 'admin'", False),
        ("context.role and context.role != 'guest'", False),
        ("context.role == null or context.role != 'guest'", False),
    ],
)
def test_check_warns_of_a_tool_that_a_missing_field_offers(load, condition, warns):
    files = agent("a", **MODEL, tools=[{"t.refund": condition}]) | {"tools/t.py": TOOLS}
    assert ["is missing" in it.cause for it in load(files).warnings] == [True] * warns


@pytest.mark.parametrize(("own", "warns"), [(["c"], True), (["b", "c"], False)])
def test_check_warns_of_inherited_members_that_a_sequence_leaves_out(load, own, warns):
    files = agent("a", type="sequential", agents=own) | agent("b", **TOOL) | agent("c", **TOOL)
    files |= {"agents/_defaults.yaml": "agents: [b]", "tools/t.py": TOOLS}
    assert ["b will not run" in it.cause for it in load(files).warnings] == [True] * warns
