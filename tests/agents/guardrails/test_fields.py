"""The `guardrails` section, as `keylane check` reads it."""

import pytest

from keylane.errors import UsageError
from keylane.project.loader import load_project

AGENT = "name: a\ndescription: A test.\nmodel: openai/gpt\n"
FILES = {"guardrails/ticket.py": "def check(content): ...", "guardrails/odd.py": "def check(): ..."}


@pytest.mark.parametrize(
    ("rule", "line", "cause"),
    [
        ("type: pi", 6, "should be 'regex', 'pii'"),
        ("mode: warn", 6, "'guardrails.input.type' is required"),
        ("type: pii_leakage", 6, "pii_leakage checks only output; use pii here"),
        ("type: moderation; mode: redact", 7, "only pii and pii_leakage redact"),
        ("type: pii; entities: [email]", 7, "it belongs under 'config'"),
        ("type: pii; config: {mode: warn}", 7, "'mode' belongs beside 'config'"),
        ("type: pii; config: {entites: [email]}", 7, "did you mean 'entities'"),
        ("type: pii; config: {entities: [mail]}", 7, "should be 'email', 'phone'"),
        ("type: pii; config: {entities: []}", 7, "the list is empty"),
        ("type: pii; config: {patterns: [a]}", 7, "pii has no 'patterns'"),
        ("type: regex", 6, "regex needs `config.patterns`"),
        ("type: regex; config: {patterns: ['(a']}", 7, "not a regular expression"),
        (r'type: regex; config: {patterns: ["\ba"]}', 7, "use single quotes"),
        ("type: topic_restriction", 6, "needs `config.allowed_topics` or"),
        ("type: moderation; config: {provider: openai}", 7, "'provider: openai' is a Connic"),
        ("type: moderation; config: {threshold: 0.7}", 7, "threshold' is a Connic feature"),
        ("type: custom", 6, "custom needs `name`"),
        ("type: custom; name: tiket", 7, "no guardrails/tiket.py; did you mean 'ticket'?"),
        ("type: custom; name: ticket.py", 7, "write 'ticket'"),
    ],
)
def test_a_problem_has_its_line_and_cause(project, rule, line, cause):
    text = f"{AGENT}guardrails:\n  input:\n    - " + rule.replace("; ", "\n      ")
    with pytest.raises(UsageError) as refusal:
        load_project(project({"agents/a.yaml": text, **FILES}))
    [problem] = str(refusal.value).splitlines()[1:]
    assert problem.startswith(f"agents/a.yaml:{line}: ")
    assert cause in problem


def test_a_judge_needs_a_model_and_a_check_its_parameters(project):
    rules = [{"type": "moderation"}, *[{"type": "custom", "name": "odd"}] * 2]
    agent = {"type": "tool", "tool_name": "t.f", "guardrails": {"output": rules}}
    with pytest.raises(UsageError) as refusal:
        load_project(project({"a": agent, "tools/t.py": "def f(payload): ...", **FILES}))
    assert "moderation asks a model, and this agent has none" in str(refusal.value)
    assert "another rule is named 'odd'" in str(refusal.value)
    assert "guardrails/odd.py:1: a guardrail's `check` must take (content" in str(refusal.value)


def test_defaults_are_added_to_and_a_rule_of_the_same_name_is_replaced(project):
    defaults = """
        guardrails:
          run_after_on_block: false
          input: [{type: custom, name: ticket}, {type: moderation}, {type: pii}]
        mcp_servers: [{name: a, url: "http://a/mcp"}, {name: b, url: "http://b/mcp"}]
        discoverable_tools: [t.f]
    """
    agent = {
        "guardrails": {"input": [{"type": "custom", "name": "ticket", "mode": "warn"}]},
        "mcp_servers": [{"name": "a", "url": "http://own/mcp"}],
        "discoverable_tools": ["t.g"],
    }
    files = {"agents/_defaults.yaml": defaults, "a": agent, "b": {"guardrails": None}, **FILES}
    agents = load_project(project(files | {"tools/t.py": "def f(): ...\ndef g(): ..."})).agents
    spec = agents["a"].spec
    assert [(name, rule.mode) for name, rule in spec.guardrails.rules("input").items()] == [
        ("pii", "block"),
        ("ticket", "warn"),
        ("moderation", "block"),
    ]
    assert not spec.guardrails.run_after_on_block
    assert [server.url for server in spec.mcp_servers] == ["http://b/mcp", "http://own/mcp"]
    assert [rule.reference for rule in spec.discoverable_tools] == ["t.f", "t.g"]
    assert agents["b"].spec.guardrails is None
