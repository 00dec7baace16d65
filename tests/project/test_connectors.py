import pytest

from keylane.streams.topics import REQUIRED

AGENTS = {
    f"agents/{name}.yaml": f"name: {name}\ndescription: d\nmodel: x/y" for name in ("aa", "bb")
}


def connector(name, mode="inbound", topic="orders", agents="aa", more=""):
    text = f"type: kafka\nmode: {mode}\nconfig:\n  topic: {topic}\nagents: [{agents}]\n{more}"
    return {f"connectors/{name}.yaml": text}


def test_defaults_and_condition(load):
    files = connector(
        "in", topic="2026.10", more="when: input.after.paid == true\nconnection: main"
    )
    inbound, outbound = load(AGENTS | files | connector("out", "outbound")).connectors
    spec = inbound.spec
    assert (spec.name, spec.config.topic, spec.config.auto_offset_reset) == (
        "in",
        "2026.10",
        "latest",
    )
    assert (spec.agents, spec.event_id, spec.dedupe_for) == (("aa",), None, 86400)
    assert [inbound.when.holds(input={"after": a}) for a in ({"paid": True}, None)] == [True, False]
    assert (outbound.when, outbound.spec.statuses) == (None, ("completed",))


@pytest.mark.parametrize(
    ("files", "line", "cause"),
    [
        (connector("c", agents="aaa"), 5, "no agent 'aaa'; did you mean 'aa'?"),
        (connector("c", agents=""), 5, "the list is empty"),
        (connector("c", agents="aa, aa"), 5, "list the pair once"),
        *((connector("c", topic=f"keylane.prod.{name}"), 4, "own topic") for name in REQUIRED),
        (connector("c", topic="my orders"), 4, "not a topic name"),
        (connector("c", more="when: context.x"), 6, "unknown name `context`"),
        (connector("c", more="statuses: [failed]"), 6, "for outbound connectors only"),
        (connector("c", "outbound", more="statuses: [done]"), 6, "'completed', 'failed'"),
        (connector("c", "outbound", more="when: input.x"), 6, "for inbound connectors only"),
        (connector("c", more="auto_offset_reset: earliest"), 6, "belongs under 'config'"),
        ({"connectors/c.yaml": "type: sqs\nconfig: {queue_url: x}"}, 1, "only `type: kafka`"),
        (connector("b") | connector("c"), 5, "connectors/b.yaml already connects aa and orders"),
        (connector("b") | connector("c", topic="x", more="name: b"), 6, "is taken"),
    ],
)
def test_problems(problems, files, line, cause):
    [found] = problems(AGENTS | files)
    assert found.startswith(f"connectors/c.yaml:{line}: ")
    assert cause in found


def test_a_loop_is_refused_unless_a_condition_can_end_it(load, problems):
    ring = (
        connector("a", "inbound", "x", "aa")
        | connector("b", "outbound", "y", "aa")
        | connector("c", "inbound", "y", "bb")
        | connector("d", "outbound", "x", "bb")
    )
    [found] = problems(AGENTS | ring)
    assert "agent aa -> topic y -> agent bb -> topic x -> agent aa" in found
    guarded = connector("a", "inbound", "x", "aa", "when: input.output.again")
    assert len(load(AGENTS | ring | guarded).connectors) == 4


def test_a_broken_agent_is_not_also_unknown(problems):
    [found] = problems({"agents/x.yaml": "name: aa\ndescription: d\ntype: tol"} | connector("c"))
    assert found.startswith("agents/x.yaml:3: ")
