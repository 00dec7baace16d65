import pytest

from keylane.project.plan import changes, plan

FILES = {
    "agents/flow.yaml": """\
name: flow
description: Archives.
type: workflow
workflow: archive.main
model: x/one
system_prompt: Be brief.
approval:
  tools: [files.copy: param.size > 5]
""",
    "agents/chat.yaml": """\
name: chat
description: Chats.
model: x/small
tools: [files.copy, files.erase]
output_schema: out
secrets: [KEY]
""",
    "agents/job.yaml": "name: job\ndescription: d\ntype: tool\ntool_name: files.job\n",
    "agents/both.yaml": "name: both\ndescription: d\ntype: sequential\nagents: [job, flow]\n",
    "schemas/out.json": '{"type": "object"}',
    "tools/files.py": """\
from keylane.project.tools import tool
ROOT = "/srv"
@tool(idempotent=True)
def copy(source: str, size: int = 0):
    "Copies."
    return ROOT
def erase(name: str): return "erased"
def job(payload: dict): return "done"
def rank(text): return len(text)
def slug(text): return text.lower()
""",
    "lib/__init__.py": "from .names import *\nfrom .shout import shout\n",
    "lib/names.py": "PREFIX = 'rec'\nUNUSED = 1\n"
    "def label(n): return f'{PREFIX}-{n:>{4}}{n!r:>3}'\n",
    "lib/shout.py": "def shout(text): return text.upper()\n",
    "lib/late.py": "DELAY = 5\n",
    "workflows/archive.py": """\
import dataclasses
import lib
from tools import files
from tools.files import copy

LIMITS = {"size": 10}
LIMITS["count"] = 3
STEPS = {"erase": files.erase}
if LIMITS:
    MODE: str = "fast"

@dataclasses.dataclass
class Job:
    path: str

def local_step(x: int): return x + 100

async def title(run, payload):
    return "another workflow"

def depth(n):
    return depth(n - 1) if n else 0

async def main(run, payload):
    from lib.late import DELAY
    title = lib.label(payload["n"]) + lib.shout(files.slug(MODE))
    await run.call(copy, source=Job(title).path, size=LIMITS["size"])
    await run.call(STEPS["erase"], name=[title for title in "ab"][depth(1)])
    await run.sleep(len(max(payload, key=files.rank)))
    await run.call(local_step, x=1)
    await run.sleep(DELAY)

if __name__ == "__main__":
    LIMITS["debug"] = True
""",
}
CODE = ["workflow code changed"]


@pytest.fixture
def changed(load):
    def changed(agent, *replacements):
        files = FILES
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert any(old in text for text in files.values())
            files = {name: text.replace(old, new) for name, text in files.items()}
        return changes(plan(load(FILES).agents[agent]), plan(load(files).agents[agent]))

    return changed


@pytest.mark.parametrize(
    ("agent", "old", "new", "expected"),
    [
        ("flow", "x=1", "x=2", CODE),
        ("flow", '"size": 10', '"size": 11', CODE),
        ("flow", '["count"] = 3', '["count"] = 4', CODE),
        ("flow", '"fast"', '"slow"', CODE),
        ("flow", "if LIMITS:", "if not not LIMITS:", CODE),
        ("flow", "path: str", "path: bytes", CODE),
        ("flow", "else 0", "else 1", CODE),
        ("flow", "'rec'", "'take'", CODE),
        ("flow", ":>3", ":>2", CODE),
        ("flow", "upper()", "title()", CODE),
        ("flow", "lower()", "title()", CODE),
        ("flow", "len(text)", "-len(text)", CODE),
        ("flow", "DELAY = 5", "DELAY = 6", CODE),
        ("flow", "size: int = 0", "size: int", ["schema of tool files.copy changed"]),
        ("flow", "name: str", "name: int", ["schema of tool files.erase changed"]),
        ("flow", "x: int", "x: str", ["schema of tool workflows.archive.local_step changed"]),
        ("flow", "x/one", "x/two", ["model changed from x/one to x/two"]),
        ("flow", "size > 5", "size > 6", ["approval rules changed"]),
        ("flow", "approval:", "approval:\n  owner: ana", ["approval rules changed"]),
        (
            "chat",
            ", files.erase]",
            "]",
            ["tool list changed", "schema of tool files.erase was removed"],
        ),
        ("chat", "files.erase]", "files.erase: context.admin]", ["tool list changed"]),
        ("chat", "files.erase]", "files.erase, web_browser_act]", ["tool list changed"]),
        ("chat", '"object"', '"array"', ["output schema file changed"]),
        (
            "chat",
            "secrets:",
            "fallback_model: x/b\nsecrets:",
            ["fallback model changed from none to x/b"],
        ),
        ("job", "payload: dict", "payload: list", ["schema of tool files.job changed"]),
        ("both", "x=1", "x=2", ["member flow: workflow code changed"]),
        ("both", "[job, flow]", "[flow, job]", ["members changed from job, flow to flow, job"]),
    ],
)
def test_causes(changed, agent, old, new, expected):
    assert changed(agent, old, new) == expected


def test_a_changed_type_is_named(changed):
    found = changed("job", "type: tool\ntool_name: files.job", "model: x/y")
    assert "type changed from tool to llm" in found


@pytest.mark.parametrize(
    ("agent", "replacements"),
    [
        ("flow", ["    from lib.late", '    """Words."""\n\n    # More.\n    from lib.late']),
        ("flow", ["run.sleep(DELAY)", "run.sleep(\n        (DELAY),\n    )", '"ab"', "u'a' f'b'"]),
        (
            "flow",
            ["main(run, payload)", "main(run: object, payload: dict) -> None", "MODE: str", "MODE"],
        ),
        ("flow", ["call(copy", "call(files.copy"]),
        ("flow", ["import copy", "import copy as cp", "call(copy", "call(cp"]),
        ("flow", ["Be brief.", "Be long.", "Archives.", "Keeps.", "x/one", "x/one\ntimeout: 9"]),
        ("flow", ["return ROOT", "return 1", '"erased"', "2", "x + 100", "x", "Copies.", "Moves."]),
        ("flow", ['"/srv"', '"/mnt"', "UNUSED = 1", "UNUSED = 2", '"debug"', '"trace"']),
        ("flow", ["idempotent=True", "read_only=True", "def erase", "@tool(timeout=1)\ndef erase"]),
        ("flow", ["def slug", "@tool(read_only=True)\ndef slug"]),
        ("flow", ['"another workflow"', "await run.sleep(1)", "x/small", "x/large"]),
        ("flow", ["param.size > 5", "(param.size>5)", "payload: dict", "payload: list"]),
        ("chat", ["files.copy, files.erase", "files.erase, files.copy", "[KEY]", "[KEY, B]"]),
        ("chat", ['{"type": "object"}', '{\n  "type":"object"\n}']),
        ("job", ['"done"', '"changed"', "type: tool", "type: tool\nmodel: x/unused"]),
    ],
)
def test_harmless_changes(changed, agent, replacements):
    assert changed(agent, *replacements) == []


def test_plans_are_stable(load):
    """These digests are stored with runs: if one changes, an upgrade quarantines them all."""
    assert plan(load(FILES).agents["flow"]) == {
        "type": "workflow",
        "workflow code": "bf52c416ddf9cdb8",
        "model": "x/one",
        "tool list": "4f53cda18c2baa0c",
        "approval rules": "86e60c35952499eb",
        "schema of tool files.copy": "5ee018244a4f21ff",
        "schema of tool files.erase": "a4faea5f8e41528d",
        "schema of tool workflows.archive.local_step": "09b090a1b3b6806a",
    }
