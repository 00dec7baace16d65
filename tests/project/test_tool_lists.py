"""Bare names, `discoverable_tools` and `mcp_servers`, as a project is loaded."""

import pytest

from keylane.project.plan import changes, plan

AGENT = "name: a\ndescription: d\nmodel: x/y\n"
SERVER = "mcp_servers:\n- name: shop\n  url: https://shop.example/mcp\n"
TOOLS = {
    "tools/__init__.py": """
        from json import dumps
        from tools.t import db_find

        def web_search(query): ...
        def db_insert(row): ...
        def job(payload): ...
        def tell(token): ...
    """,
    "tools/t.py": "def db_find(): ...\ndef g(): ...\ndef use_tool(): ...\n",
}


@pytest.fixture
def agent(load):
    return lambda text: load({"agents/a.yaml": AGENT + text, **TOOLS}).agents["a"]


def names(rules):
    return [getattr(tool, "name", tool) for tool, _ in rules]


def test_a_bare_name_is_a_function_of_the_tools_package(agent):
    found = agent("tools: [web_search, d*]\napproval: {tools: [db_*], notify: tell}")
    assert names(found.tools) == ["web_search", "t.db_find", "db_insert"]
    assert names(found.approval_rules) == ["t.db_find", "db_insert"]
    assert found.notify.name == "tell"
    assert agent("type: tool\ntool_name: job").tool.name == "job"


def test_an_entry_of_its_own_outranks_a_wildcard_in_the_other_list(agent):
    found = agent("tools: [db_*, t.g]\ndiscoverable_tools: [db_insert, t.g*, web_browser_read]")
    assert found.discoverable == {"db_insert", "web_browser_read"}
    assert {tool.name for tool in found.callable_tools} == {"t.db_find", "db_insert", "t.g"}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("tools: [web_serch]", 4, "did you mean 'web_search'?"),
        ("tools: [web_browser_opn]", 4, "did you mean 'web_browser_open'?"),
        ("tools: [db_count]", 4, "define it in tools/__init__.py"),
        ("tools: [trigger_agnt]", 4, "did you mean 'trigger_agent'?"),
        ("tools: [retrieval_*]", 4, "one of Connic's predefined tools"),
        ("tools: [t]", 4, "is a module; write t.function"),
        ("tools: [search_tools]", 4, "is offered by itself"),
        ("approval: {tools: ['*']}", 4, "not a reference"),
        ("tools: [t.g]\ndiscoverable_tools: [t.g]", 5, "under `tools` too"),
        ("discoverable_tools: [t.*]", 4, "both Keylane's use_tool and t.use_tool"),
        (SERVER + "tools: [shop.book]", 7, "the server's own `tools`"),
        (SERVER + "approval: {tools: [shpo.book]}", 7, "did you mean 'shop'?"),
        (SERVER + "approval: {tools: [book]}", 7, "server.tool"),
        (SERVER.replace("shop\n", "t\n"), 5, "rename the server"),
        (SERVER.replace("shop\n", "a.b\n"), 5, "letters, digits"),
        (SERVER.replace("https://", ""), 6, "starts with http://"),
        (SERVER.replace("/mcp", "/${context.tenant}"), 6, "only `headers`"),
        (SERVER.replace("- name", "  name"), 4, "begin each server with `- name:`"),
        (SERVER + "- {name: shop, command: x}", 4, "two servers are named shop"),
        (SERVER + "  command: x", 5, "not both"),
        (SERVER + "  env: {A: b}", 5, "go with `command`"),
        (SERVER + "  bridge: x", 7, "a Connic feature"),
        (SERVER + "  readonly: [a]", 7, "did you mean 'read_only'?"),
        (SERVER + "  tools: []", 7, "the list is empty"),
        (SERVER + "  read_only: a\n  idempotent: a", 5, "not both"),
        (SERVER + "  headers: 'X-Key: hush'", 7, "lines of `Name: value`"),
        (SERVER + "  headers: {X-Key: hush $KEY}", 7, "as ${NAME} or ${context.path}"),
        (SERVER + "  headers: {X-Key: 'hush ${KEY:-x}'}", 7, "as ${NAME}"),
        (SERVER + '  headers: {X-Key: "hush\\nA: b"}', 7, "X-Key has a line break"),
        (SERVER + "  headers: {X-Key: hush, x-key: hush}", 7, "given twice"),
        ("mcp_servers:\n- name: shop\n  command: python 'a.py", 6, "No closing quotation"),
    ],
)
def test_a_problem_has_its_line_and_cause(problems, text, line, cause):
    [found] = problems({"agents/a.yaml": AGENT + text, **TOOLS})
    assert found.startswith(f"agents/a.yaml:{line}: ")
    assert cause in found
    assert "hush" not in found


def test_importing_connics_tools_says_where_to_define_them(problems):
    files = {"agents/a.yaml": AGENT + "tools: [t.f]", "tools/t.py": "from connic.tools import x"}
    [found] = problems(files)
    assert "define what came from connic.tools yourself, in tools/__init__.py" in found


def test_a_sequences_rule_needs_a_member_with_that_server(load, problems):
    sequence = "name: s\ndescription: d\ntype: sequential\nagents: [a]\napproval: {tools: [shop.*]}"
    files = {"agents/a.yaml": AGENT + SERVER, "agents/s.yaml": sequence}
    assert names(load(files).agents["s"].approval_rules) == ["shop.*"]
    [found] = problems(files | {"agents/s.yaml": sequence.replace("shop", "shpo")})
    assert found.endswith("no member has an MCP server 'shpo'; did you mean 'shop'?")


HEADERS = "  headers: {X-Key: one, X-User: '${context.user}'}\n"


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        (SERVER + HEADERS.replace("one", "'${KEY}'"), []),
        (SERVER + HEADERS + "  read_only: true\n  timeout: 5", []),
        (SERVER + HEADERS.replace(".user", ".admin"), ["MCP server shop changed"]),
        (SERVER.replace(".example", ".test") + HEADERS, ["MCP server shop changed"]),
        (SERVER + HEADERS + "  tools: [book]", ["MCP server shop changed"]),
        (SERVER + HEADERS + "approval: {tools: [shop.book]}", ["approval rules changed"]),
        ("", ["MCP server shop was removed"]),
    ],
)
def test_a_plan_has_what_a_started_run_relies_on(agent, text, changed):
    assert changes(plan(agent(SERVER + HEADERS)), plan(agent(text))) == changed


def test_a_plan_knows_which_tools_are_discoverable(agent):
    found = changes(plan(agent("tools: [t.g]")), plan(agent("discoverable_tools: [t.g]")))
    assert found == ["list of discoverable tools was added"]
