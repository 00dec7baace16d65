import asyncio
import inspect
import sys

import pytest

from keylane.agents.approvals import needs_approval
from keylane.agents.browser.tools import BrowserTools
from keylane.errors import UsageError
from keylane.project.loader import load_project
from keylane.project.tools import Tool

LLM = "name: a-1\ndescription: d\nmodel: x/y\n"
TOOL = "name: a-1\ndescription: d\ntype: tool\ntool_name: t.f\n"
FLOW = "name: a-1\ndescription: d\ntype: workflow\nworkflow: w.f\n"
IMPORT = "from keylane.project.tools import tool\n"
SIMPLE = {"agents/a.yaml": TOOL, "tools/t.py": "def f(payload): return 1\n"}
MAIL = """
    from os.path import join
    from keylane.project.tools import tool
    class Client: ...
    def _private(): ...
    def find(context): ...
    def arrived(result, context): ...
    @tool(reconcile=find, verify=arrived)
    def send(to: str): ...
    def _make(): return lambda: 1
    one, two = _make(), _make()
    def pay(amount: int = 500, force: bool = False): ...
"""


def test_wildcards_and_conditions(load):
    tools = "tools:\n- eu.mail.pay: context.admin\n- eu.mail.*\n- web_browser_o*: input.web"
    agent = load({"agents/a.yaml": LLM + tools, "tools/eu/mail.py": MAIL}).agents["a-1"]
    assert {tool.name: when and when.text for tool, when in agent.tools} == {
        "eu.mail.pay": "context.admin",
        "eu.mail.send": None,
        "eu.mail.one": None,
        "eu.mail.two": None,
    }
    assert [(name, when.text) for name, when in agent.builtin_tools] == [
        ("web_browser_open", "input.web"),
        ("web_browser_observe", "input.web"),
    ]


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("mail.send", {"to": "x"}, True),
        ("web_browser_act", {}, True),
        ("mail.one", {}, False),
        ("mail.pay", {"amount": 5, "force": False}, False),
        ("mail.pay", {"amount": 101}, True),
        ("mail.pay", {"force": False}, True),
        ("mail.pay", {"amount": None, "force": False}, True),
        ("mail.pay", {"amount": "500", "force": False}, True),
        ("mail.pay", {"amount": 5, "force": "true"}, True),
    ],
)
def test_approval_fails_closed(load, name, params, expected):
    gates = "[mail.send, web_browser_act, mail.pay: param.amount > 100 or param.force == true]"
    project = load({"agents/a.yaml": f"{LLM}approval:\n  tools: {gates}", "tools/mail.py": MAIL})
    agent = project.agents["a-1"]
    browser = name.startswith("web_")
    tool = (
        BrowserTools(agent, "run").get(name)
        if browser
        else Tool.of(project.function("tools", name))
    )
    assert needs_approval(agent, tool, params, {}) is expected


def test_middleware_hooks_checks_and_schema(load):
    agent = load(
        {
            "agents/a.yaml": LLM + "output_schema: out\nhealth: {deliverable: c.ok}",
            "schemas/out.json": b'\xef\xbb\xbf{"type": "object"}\r\n',
            "checks/c.py": "def ok(output, context): return output == context",
            "middleware/a-1.py": "def before(content, *, context): return content, context",
            "middleware/shared.py": "def helper(): ...",
            "hooks/a-1.py": "async def before(name, params): return name\n"
            "def after(name, params, result, context): return context",
        }
    ).agents["a-1"]
    assert (agent.middleware_before(1, 2), agent.middleware_after) == ((1, 2), None)
    assert inspect.iscoroutinefunction(agent.hook_before)
    assert asyncio.run(agent.hook_before("n", {}, {})) == "n"
    assert agent.hook_after("n", {}, 3, "context") == "context"
    assert (agent.deliverable(1, 1), agent.output_schema) == (True, {"type": "object"})


def test_llm_fields_on_a_tool_agent_are_tolerated(load):
    agent = load(SIMPLE | {"agents/_defaults.yaml": "model: x/y\ntools: [no.such]"}).agents["a-1"]
    assert (agent.tool.name, agent.tools) == ("t.f", [])


@pytest.mark.parametrize(
    ("files", "start", "cause"),
    [
        ({"tools/t.py": "\ndef f(:\n"}, "tools/t.py:2", "SyntaxError"),
        ({"tools/t.py": "\nimport no_such_module"}, "tools/t.py:2", "install it beside Keylane"),
        (
            {"tools/t.py": "import lib.x", "lib/x.py": "\n\n1 / 0"},
            "lib/x.py:3",
            "ZeroDivisionError",
        ),
        ({"tools/t.py": "raise SystemExit(3)"}, "tools/t.py:1", "SystemExit"),
        ({"tools/t.py": b"x = '\xe9'"}, "tools/t.py:1", "utf-8"),
        ({"tools/t.py": IMPORT + "@tool(readonly=1)\ndef f(): ..."}, "tools/t.py:2", "read_only"),
        ({"tools/t.py": "def ff(payload): ..."}, "agents/a.yaml:4", "did you mean 'ff'"),
        ({"tools/t.py": "\ndef f(order): ..."}, "tools/t.py:2", "with payload=; found f(order)"),
        ({"tools/t.py": "def f(payload): yield"}, "tools/t.py:1", "not yield"),
        (
            {"tools/t.py": IMPORT + "def r(x): ...\n@tool(reconcile=r)\ndef f(payload): ..."},
            "tools/t.py:2",
            "the reconcile function of t.f",
        ),
        (
            {"tools/t.py": IMPORT + "def v(): ...\n@tool(verify=v)\ndef f(payload): ..."},
            "tools/t.py:2",
            "(result, context)",
        ),
        ({"agents/a.yaml": TOOL.replace("t.f", "f")}, "agents/a.yaml:4", "tools/__init__.py"),
        ({"agents/a.yaml": "name: b\ndescription: d"}, "agents/a.yaml:1", "needs 'model'"),
        (
            {"agents/a.yaml": FLOW, "workflows/w.py": "def f(r, p): ..."},
            "workflows/w.py:1",
            "async",
        ),
        (
            {"agents/a.yaml": FLOW, "workflows/w.py": "async def f(r): ..."},
            "workflows/w.py:1",
            "payload",
        ),
        (
            {"hooks/a-1.py": "def after(result): ..."},
            "hooks/a-1.py:1",
            "(tool_name, params, result",
        ),
        ({"hooks/a-1.py": "def befor(a, b): ..."}, "hooks/a-1.py:1", "neither"),
        ({"hooks/a-1.py": "before = 5"}, "hooks/a-1.py:1", "must be a function"),
        (
            {"middleware/a_1.py": "def before(a, b): ..."},
            "middleware/a_1.py:1",
            "did you mean 'a-1'",
        ),
        ({"middleware/a-1.py": "\ndef cleanup(c): ..."}, "middleware/a-1.py:2", "Connic"),
        (
            {"agents/a.yaml": LLM + "tools:\n- t.f\n- u.*", "tools/u.py": "def f(): ..."},
            "agents/a.yaml:6",
            "both t.f and u.f",
        ),
        ({"agents/a.yaml": LLM + "approval: {tools: [t.g]}"}, "agents/a.yaml:4", "no function 'g'"),
        ({"agents/a.yaml": LLM + "approval: {notify: t.f}"}, "tools/t.py:1", "may take token"),
        ({"agents/a.yaml": LLM + "output_schema: o"}, "agents/a.yaml:4", "no schemas/o.json"),
        (
            {"agents/a.yaml": LLM + "output_schema: o", "schemas/o.json": "{\n'"},
            "schemas/o.json:2",
            "JSON",
        ),
        (
            {"agents/a.yaml": LLM + "output_schema: o", "schemas/o.json": '{"type": "text"}'},
            "schemas/o.json:1",
            "$.type",
        ),
    ],
)
def test_a_problem_in_code_has_its_line(problems, files, start, cause):
    [found] = problems(SIMPLE | files)
    assert found.startswith(f"{start}: ")
    assert cause in found


def sequence(name, members):
    return {
        f"agents/{name}.yaml": f"name: {name}\ndescription: d\ntype: sequential\nagents: {members}"
    }


def test_sequences(load, problems):
    agents = load(SIMPLE | sequence("s", "[t, a-1]") | sequence("t", "[a-1]")).agents
    assert agents["s"].members == [agents["t"], agents["a-1"]]
    [cycle] = problems(sequence("s", "[t]") | sequence("t", "[s]"))
    assert "s -> t -> s" in cycle
    [unknown] = problems(SIMPLE | sequence("s", "[a-2]"))
    assert unknown == "agents/s.yaml:4: there is no agent 'a-2'; did you mean 'a-1'?"


def test_a_member_may_have_a_rule_and_its_sequence_is_told_to_have_one_too(load):
    chat = "name: chat\ndescription: d\nmodel: a/b\nsession: {key: input.id}\n"
    rule, [(file, text)] = "concurrency: {key: id}", sequence("s", "[chat]").items()

    def warned(member, outer):
        project = load({"agents/chat.yaml": chat + member, file: f"{text}\n{outer}"})
        return [warning.place.file for warning in project.warnings]

    assert warned("", "") == ["agents/chat.yaml", "agents/s.yaml"]
    assert warned(rule, "") == ["agents/s.yaml"]
    assert warned(rule, rule) == []


def test_the_agents_of_a_scope_agree_on_its_time_to_live(problems):
    agent = "name: {0}\ndescription: d\nmodel: a/b\nsession: {{scope: desk, ttl: {1}}}"
    files = {f"agents/{name}.yaml": agent.format(name, ttl) for name, ttl in (("a", 60), ("b", 90))}
    [problem] = problems(files)
    assert problem.startswith("agents/b.yaml:4: a shares the scope desk")


def numbered(n):
    return SIMPLE | {
        "tools/t.py": "from lib.deep.n import N\ndef f(payload): return N",
        "lib/deep/n.py": f"N = {n}",
        "migrations/archive.py": "from lib.deep.n import N\ndef v2(): return N",
    }


def test_projects_do_not_see_each_others_modules(load, problems):
    first, second = load(numbered(1)), load(numbered(2))
    assert [p.agents["a-1"].tool.function({}) for p in (first, second)] == [1, 2]
    assert [p.function("migrations", "archive.v2")() for p in (first, second)] == [1, 2]
    [found] = problems(SIMPLE | {"tools/t.py": "import lib.deep.n"})
    assert "No module named 'lib'" in found
    with pytest.raises(UsageError, match="did you mean 'v2'"):
        first.function("migrations", "archive.v22")


def test_an_edit_shows_in_the_next_load_and_not_before(write):
    folder = write(numbered(1))
    before = load_project(folder)
    write({"lib/deep/n.py": "N = 2", "migrations/archive.py": "def v2(): return 3"}, folder)
    assert before.function("migrations", "archive.v2")() == 1
    assert load_project(folder).agents["a-1"].tool.function({}) == 2


def test_unchanged_code_keeps_its_modules(write):
    folder = write(numbered(1))
    load_project(folder)
    sys.modules["tools.t"].N = "patched"
    assert load_project(folder).agents["a-1"].tool.function({}) == "patched"


def test_neither_installed_nor_project_modules_hide_what_is_needed(load, write, monkeypatch):
    monkeypatch.syspath_prepend(write({"tools/__init__.py": "raise RuntimeError"}))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    files = {"tools/t.py": "import colorsys\ndef f(payload): ...", "colorsys.py": "1 / 0"}
    assert load(SIMPLE | files).agents["a-1"].tool.name == "t.f"


def test_deployment_follows_the_sources_alone(load, write):
    clean = load(SIMPLE).deployment
    noise = [".keylane/env", ".git/x.py", "env/pyvenv.cfg", "env/x.py", "tools/__pycache__/t.py"]
    data = ["out/a.json", "tools/calls.log", "state.yaml", "agents/._a.yaml"]
    folder = write(SIMPLE | dict.fromkeys(noise + data, "x"))
    (folder / "tools/loop").symlink_to(folder / "tools")
    assert load_project(folder).deployment == clean
    edits = [
        {"tools/t.py": "def f(payload): ..."},
        {"lib.py": ""},
        {"agents/a.yaml": TOOL + "timeout: 9"},
    ]
    assert len({clean, *(load(SIMPLE | edit).deployment for edit in edits)}) == 4


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ("session: {key: input.chat.id}", "add `concurrency: {key: chat.id}`"),
        ("session: {key: input.chat.id}\nconcurrency: {key: user}", "{key: chat.id}"),
        ("session: true", "give the session a key"),
        ("session: {key: context.user}", "add a concurrency rule"),
        ("session: {key: input.chat.id}\nconcurrency: {key: chat.id}", None),
        ("concurrency: {key: input.id}", "write 'id'"),
        ("subject: input.customer.id", "write 'customer.id'"),
        ("subject: customer.id", None),
        ("concurrency:\n  key: _kafka.headers['ce-id']", "write '_kafka.headers.ce-id'"),
        ("subject: customer['id']", "write 'customer.id'"),
        ("session:\n  key: context.a['b']\nconcurrency: {key: a}", "write 'context.a.b'"),
        ("tools: [t.f]", "tools/t.py:1: t.f declares nothing"),
    ],
)
def test_warnings(load, fields, advice):
    warnings = load(SIMPLE | {"agents/a.yaml": LLM + fields}).warnings
    assert [advice in str(warning) for warning in warnings] == ([True] if advice else [])
