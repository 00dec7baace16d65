"""What `check` says of the fields for bursts, limits, priority and tenants."""

import pytest

AGENT = "name: a\ndescription: d\nmodel: openai/gpt\n"
RULE = "concurrency:\n  key: k\n"
BURSTS = "concurrency: {key: k, on_conflict: collect, debounce: 2, max_wait: 9, max_events: 5}"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (RULE + "  debounce: 2", 6, "or `collect`, but this agent's is queue by default"),
        (RULE + "  on_conflict: drop\n  restart: yes", 7, "restart needs `on_conflict: coalesce`"),
        (RULE + "  on_conflict: queue\n  max_wait: 5", 7, "max_wait needs `on_conflict"),
        (RULE + "  on_conflict: coalesce\n  max_events: 100", 7, "needs `on_conflict: collect`"),
        (RULE + "  on_conflict: collect\n  max_wait: 5", 7, "has neither"),
        (RULE + "  on_conflict: collect\n  debounce: 2\n  max_wait: 1.5", 8, "is 1.5, but must be"),
        (RULE + "  on_conflict: collect\n  max_events: 0", 7, "greater than or equal to 1"),
        (RULE + "  on_conflict: collect\n  debounce: 2s", 7, "no unit"),
        (RULE + "  debounse: 2", 6, "did you mean 'debounce'?"),
        (RULE + "  rate_limit: 1/second", 6, "belongs at the top level"),
        ("debounce: 2", 4, "it belongs under 'concurrency'"),
        ("tenant:\n  key: t\n  debounce: 2", 6, "'debounce' belongs under 'concurrency'"),
        ("tenant:\n  key: t\n  priority: p", 6, "belongs at the top level"),
        ("tenant: org.id", 4, "such as `key: org.id`"),
        ("tenant: {rate_limit: 1/day}", 4, "'tenant.key' is required"),
        ("ratelimit: 1/second", 4, "did you mean 'rate_limit'?"),
        ("rate_limit: 100", 4, "such as 100/minute"),
        ("rate_limit: 0.5/second", 4, "a whole number"),
        ("rate_limit: 5/m", 4, "is not a rate"),
        ("rate_limit: 5/ms", 4, "is not a rate"),
        ("rate_limit: {count: 5}", 4, "is not a rate"),
        ("tenant: {key: t, rate_limit: 0/minute}", 4, "tenant.rate_limit: the count"),
        ("priority: 5", 4, "the path to a number"),
        ("priority: -1.5", 4, "the path to a number"),
        ("max_concurrent_runs: 4\ntenant:\n  key: t\n  max_concurrent_runs: 5", 7, "is 4; raise"),
    ],
)
def test_a_refusal_has_its_line_and_cause(problems, text, line, cause):
    [found] = problems({"agents/a.yaml": AGENT + text})
    assert found.startswith(f"agents/a.yaml:{line}: ")
    assert cause in found


@pytest.mark.parametrize(
    ("defaults", "text"),
    [
        ("", BURSTS),
        ("", RULE + "  on_conflict: coalesce\n  restart: true\n  max_wait: 1"),
        ("", RULE + "  on_conflict: coalesce\n  debounce: 2\n  max_wait: 2"),
        ("", RULE + "  debounce: 0\n  restart: false"),
        ("", "max_concurrent_runs: 5\ntenant: {key: t, max_concurrent_runs: 5}"),
        ("concurrency: {debounce: 2}", RULE + "  on_conflict: collect"),
        ("tenant: {rate_limit: 5/minute}", "tenant: {key: t}"),
        (BURSTS, "concurrency: {on_conflict: coalesce}"),
        (BURSTS, "concurrency: {on_conflict: queue, debounce: null}"),
        (BURSTS, "concurrency: null"),
    ],
)
def test_fields_that_go_together_load_quietly(load, defaults, text):
    project = load({"agents/_defaults.yaml": defaults, "agents/a.yaml": AGENT + text})
    assert project.warnings == []


@pytest.mark.parametrize(
    ("text", "field"), [("on_conflict: drop", "debounce"), ("debounce: 10", "max_wait")]
)
def test_a_default_that_does_not_fit_is_reported_in_the_agent_s_file(problems, text, field):
    own = f"{AGENT}concurrency:\n  {text}"
    [found] = problems({"agents/_defaults.yaml": BURSTS, "agents/a.yaml": own})
    assert found.startswith(f"agents/a.yaml:4: concurrency.{field} ")
    assert found.endswith(f"agents/_defaults.yaml:1, and `{field}: null` here leaves it out")


@pytest.mark.parametrize(
    ("defaults", "text", "cause"),
    [
        ("", "tenant: {key: input.org}", "no run will have a tenant; write 'org'"),
        ("", "tenant: {key: _kafka.header.org}", "did you mean 'headers'?"),
        ("", "priority: customer['tier']", "every run's will be 0; write 'customer.tier'"),
        ("", "tenant: {key: t, max_concurrent_runs: 5}", "is 1 by default"),
        ("tenant: {key: t, max_concurrent_runs: 5}", "max_concurrent_runs: 2", "is 2; raise"),
    ],
)
def test_what_would_have_no_effect_is_a_warning(load, defaults, text, cause):
    [found] = load({"agents/_defaults.yaml": defaults, "agents/a.yaml": AGENT + text}).warnings
    assert (found.place.file, cause in found.cause) == ("agents/a.yaml", True), found


def test_a_sequence_is_warned_that_its_member_s_limit_does_not_hold(load):
    files = {"agents/a.yaml": AGENT + "rate_limit: 5/minute"}
    sequence = "name: s\ndescription: d\ntype: sequential\nagents: [a]\n"
    [found] = load(files | {"agents/s.yaml": sequence}).warnings
    assert "a's rate_limit does not hold within this sequence" in found.cause
    assert load(files | {"agents/s.yaml": sequence + "rate_limit: 9/hour"}).warnings == []
