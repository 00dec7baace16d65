import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from keylane.project.documents import read_document
from keylane.project.problems import LoadError
from keylane.project.spec import Concurrency

AGENT = "name: a\ndescription: Café\nmodel: openai/gpt\n"
TOOLS = {"tools/t.py": "def f(): ...\ndef g(): ...\n"}


def test_defaults_of_the_fields(load):
    spec = load({"agents/a.yml": AGENT + "tools:\nsession: off\nhealth:\n"}).agents["a"].spec
    assert (spec.version, spec.type, spec.max_concurrent_runs, spec.tools) == ("1.0", "llm", 1, ())
    assert spec.session is spec.concurrency is spec.approval is spec.timeout is None
    assert list(spec.retry_options.model_dump().values()) == [3, 10, 30, 120, False]
    assert (spec.health.stuck_after, spec.browser.allow_hosts) == (300, ())


@pytest.mark.parametrize(
    ("text", "field", "expected"),
    [
        (
            "session: true",
            "session",
            {"key": None, "ttl": None, "scope": None, "history": True, "browser": True},
        ),
        ("session: false", "session", None),
        ("session: null", "session", None),
        (
            "session: {history: no}",
            "session",
            {"key": None, "ttl": None, "scope": None, "history": False, "browser": True},
        ),
        ("context_compression: {enabled: false}", "context_compression", None),
        ("version: 1.10", "version", "1.10"),
        ("system_prompt: no", "system_prompt", "no"),
        ("system_prompt: 2026-01-02", "system_prompt", "2026-01-02"),
        ("system_prompt: 'null'", "system_prompt", "null"),
        ("timeout: 010", "timeout", 10),
        ("timeout:\t1e2\t# seconds", "timeout", 100),
        ("concurrency: {key: on}", "concurrency", Concurrency(key="on").model_dump()),
        ("<<: {timeout: 7, model: x/y}", "timeout", 7),
        ("timeout: &t 9\nmax_iterations: *t\n---\n", "max_iterations", 9),
    ],
)
def test_values_mean_what_they_say(load, text, field, expected):
    assert load({"agents/a.yaml": AGENT + text}).agents["a"].spec.model_dump()[field] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    text = f"{AGENT}\nsystem_prompt: |\n  Olá\n  \tfim\n".replace("\n", "\r\n")
    spec = load({"agents/a.yaml": text.encode(encoding)}).agents["a"].spec
    assert (spec.description, spec.system_prompt) == ("Café", "Olá\n\tfim\n")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("timout: 5", 4, "unknown field 'timout'; did you mean 'timeout'?"),
        ("concurrency:\n  key: a\n  on_conflcit: drop", 6, "did you mean 'on_conflict'?"),
        ("concurrency:\n  key: a\non_conflict: drop", 6, "it belongs under 'concurrency'"),
        ("concurrency:\n  key: a\n  secrets: []", 6, "belongs at the top level"),
        (
            "concurrency:\n  key: a\n  on_conflict: skip",
            6,
            "'queue', 'drop', 'coalesce' or 'collect'",
        ),
        ("concurrency:\n  on_conflict: drop", 4, "'concurrency.key' is required"),
        ("concurrency: {key: 'items[0]'}", 4, "items.0"),
        ("database: {}", 4, "'database' is a Connic feature"),
        ("approval:\n  inputs: []", 5, "'approval.inputs' is a Connic feature"),
        ("tools: [web_search]", 4, "'web_search' is one of Connic's predefined tools"),
        ("tools: ['api:crm.*']", 4, "is a Connic feature"),
        ("timeout: 4", 4, "greater than or equal to 5"),
        ("timeout: 30s", 4, "no unit"),
        ("timeout: 1:30", 4, "no unit"),
        ("timeout: inf", 4, "finite"),
        ("max_concurrent_runs: true", 4, "whole number"),
        ("retry_options: {attempts: 11}", 4, "less than or equal to 10"),
        ("session: {key: user.id}", 4, "must start with `input.` or `context.`"),
        ("session: {ttl: 59}", 4, "60"),
        ("fallback_model: gpt", 4, "provider/model-id"),
        ("secrets: KEY", 4, "expected a list"),
        ("browser: {allow_hosts: ['http://wiki']}", 4, "bare host name"),
        ("tools:\n- t.f\n- t.g: param.x", 6, "unknown name `param`"),
        ("approval:\n  tools:\n  - t.g:", 6, "module.function: condition"),
        ("tool_name: t.f", 4, "needs `type: tool`"),
        ("model: a/b", 4, "'model' is given twice, first on line 3"),
        ("health:\n\tstuck_after: 5", 5, "indented with a tab"),
        ("```", 4, "Markdown fence"),
        ("timeout:\xa05\nversion: 1", 4, "no-break space"),
        ("system_prompt: Note: be kind", 4, "put quotes"),
        ("system_prompt: 'open\n\n", 4, "not valid YAML"),
        ("timeout 5\nversion: 1", 4, "not valid YAML"),
        ("---\nname: b", 5, "second YAML document"),
        ("version: !!python/name:os.getcwd x", 4, "tag"),
        ("version: &a [*a]", 4, "no earlier anchor"),
        ('"\\e[31m": 1', 4, "unknown field '\\x1b[31m'"),
    ],
)
def test_a_problem_has_its_line_and_cause(problems, text, line, cause):
    [found] = problems({"agents/a.yaml": AGENT + text, **TOOLS})
    assert found.startswith(f"agents/a.yaml:{line}: ")
    assert cause in found


def test_text_that_is_not_unicode_is_refused(problems):
    [found] = problems({"agents/a.yaml": AGENT.encode("cp1252")})
    assert found.startswith("agents/a.yaml:2: ")
    assert "save the file as UTF-8" in found


def chain(width, length):
    rows = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(length))
    return "a0: &a0 ha\n" + "\n".join(rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (chain(10, 30), "once its aliases are expanded"),
        (chain(1, 1000), "nested more than"),
        ("a: " + "[" * 500_000, "nest"),
        ("system_prompt: " + "x" * 2**20, "larger than 1 MB"),
    ],
    ids=["wide aliases", "deep aliases", "deep", "large"],
)
def test_limits(problems, text, cause):
    [found] = problems({"agents/a.yaml": AGENT + text})
    assert cause in found


def test_a_file_just_under_the_limit_loads(load):
    project = load({"agents/a.yaml": AGENT + "system_prompt: " + "x" * 1_000_000})
    assert len(project.agents["a"].spec.system_prompt) == 1_000_000


def test_defaults_merge_down_the_folders(load):
    agents = load(
        {
            "agents/_defaults.yaml": """
                model: x/top
                retry_options: {attempts: 5, max_delay: 1}
                tools: [t.f]
                secrets: [A]
                session: {key: input.user}
                approval: {tools: [t.f], owner: ana}""",
            "agents/eu/_defaults.yml": "retry_options: {attempts: 6}\ntools: [t.g]",
            "agents/eu/a.yaml": AGENT + "approval: {tools: [t.g]}\nsecrets: [B]\nsession: true",
            "agents/b.yaml": "name: b\ndescription: d\nsession: null\ntools:",
            **TOOLS,
        }
    ).agents
    a, b = agents["a"].spec, agents["b"].spec
    assert (a.model, a.retry_options.attempts, a.retry_options.max_delay) == ("openai/gpt", 6, 1)
    assert [rule.reference for rule in a.tools + a.approval.tools] == ["t.f", "t.g"] * 2
    assert (a.secrets, a.approval.owner, a.session.key) == (("B",), "ana", "input.user")
    assert (b.model, b.retry_options.attempts, len(b.tools), b.session) == ("x/top", 5, 1, None)


def test_every_problem_is_listed_once_where_it_was_written(problems):
    found = problems(
        {
            "agents/_defaults.yaml": "name: x\ntimeout: 1\ntools:\n- t.nope",
            "agents/a.yaml": AGENT + "tools:\n- t.f\n- u.f",
            "agents/b.yaml": AGENT,
            "agents/c.yaml": "",
            "agents/unused/_defaults.yaml": "\nmodle: x/y",
            **TOOLS,
        }
    )
    assert [line.split(": ")[0].removeprefix("agents/") for line in found] == [
        "_defaults.yaml:1",
        "_defaults.yaml:2",
        "_defaults.yaml:4",
        "a.yaml:6",
        "b.yaml:1",
        "c.yaml:1",
        "c.yaml:1",
        "unused/_defaults.yaml:2",
    ]
    assert "the name 'a' is taken by agents/a.yaml:1" in found[4]


texts = st.text(max_size=8).filter(lambda text: text != "<<")
values = st.recursive(
    st.none() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(texts, values, max_size=3))
def test_reads_back_what_yaml_writes(data):
    assert read_document("f", yaml.safe_dump(data).encode()).plain() == data


@given(st.text("a:-[]{}&*<!|>'\"#?,% \t\n\r\0", max_size=25))
def test_any_text_is_read_or_refused_on_one_of_its_lines(text):
    try:
        assert isinstance(read_document("f", text.encode()).value, dict)
    except LoadError as refusal:
        assert 1 <= refusal.place.line <= len(text.splitlines()) + 1
