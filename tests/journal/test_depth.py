"""A deeply nested value is stored and shown, or it fails its own step."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.flows import called, flow, signal, tokens
from support.waiting import wait_until

from keylane.errors import StepFailed
from keylane.journal.requests import Request
from keylane.journal.values import as_json, comparable, encode, masked, pack, stored_forms
from keylane.messages.depth import deeper_than
from keylane.operations import waits

REFUSAL = "nested more than 1,000 deep"
FITTING, TOO_DEEP = (200, 980, 995), (1001, 2400, 4900, 100_000)
TOOLS = """
    from keylane import StopProcessing

    def nested(payload):
        value = 0
        for _ in range(payload["depth"]):
            value = {"a": value} if payload["dicts"] else [value]
        return value

    def make(payload, context):
        return nested(payload)

    def keep(payload, context):
        context["kept"] = nested(payload)

    def stop(payload):
        raise StopProcessing(nested(payload))

    def fail(payload):
        raise ValueError(nested(payload))

    def echo(value, context):
        return value
"""
PASSES_ON = """
    from tools.deep import *

    async def flow(run, payload):
        value = await run.call(make, payload)
        await run.call(keep, payload)
        value = await run.call(echo, value)
        await run.signal("go")
        return value
"""
CATCHES = """
    from tools.deep import *

    async def flow(run, payload):
        errors = []
        for call in ((make, payload), (keep, payload), (echo, nested(payload)), (fail, payload)):
            try:
                await run.call(*call)
            except StepFailed as error:
                errors.append(str(error))
        return errors
"""
ASKS = """
    from tools.deep import echo, nested

    async def flow(run, payload):
        await run.call(echo, nested(payload))
"""
AROUND = {
    "hooks/changes.py": """
        def before(name, params, context):
            return {"payload": params["payload"] | {"more": nested(context["payload"])}}
    """,
    "hooks/replaces.py": """
        def after(name, params, result, context):
            return nested(context["payload"])
    """,
    "middleware/answers.py": """
        def after(response, context):
            return nested(context["payload"])
    """,
    "checks/deep.py": """
        def delivered(output, context):
            return bool(output)

        def answer(output, context):
            return nested(context["payload"])
    """,
}
RETURNS = """
    from tools.deep import nested

    async def flow(run, payload):
        return nested(payload)
"""


@dataclass
class Box:
    content: object


WRAPPERS = {
    "list": lambda value: [value],
    "dict": lambda value: {"a": value},
    "tuple": lambda value: (value,),
    "numbered": lambda value: {1: value},
    "object": Box,
}


def nested(depth, wrap=WRAPPERS["list"]):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def depth_of(value):
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth_of, inner), default=0)
    return 0


TEXTS = st.text('[]{}"\\a', max_size=6)


@given(
    st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)),
    st.integers(0, 600),
)
def test_the_depth_is_measured_on_the_text(value, padding):
    value = [[[]] * padding, value, nested(padding)]
    text, depth = json.dumps(value).encode(), depth_of(value)
    assert deeper_than(text, depth - 1)
    assert not deeper_than(text, depth)


@pytest.mark.parametrize("kind", ["list", "dict"])
def test_the_limit_is_exact(kind):
    assert pack(nested(1000, WRAPPERS[kind]), "it")
    for store in (encode, pack):
        with pytest.raises(StepFailed, match=REFUSAL):
            store(nested(1001, WRAPPERS[kind]), "it")


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("depth", [200, 330, 495, *FITTING[1:], *TOO_DEEP])
def test_a_value_is_refused_or_else_can_be_used_from_deep_in_a_stack(wrap, depth):
    value = nested(depth, wrap)
    try:
        packed = pack(value, "it")
    except StepFailed as error:
        assert REFUSAL in str(error)
        assert depth > 330
        return

    def use(frames):
        if frames:
            return use(frames - 1)
        assert packed.unpack() == value
        assert Request.of("tool", {"value": value}).arguments() == {"value": value}
        return stored_forms(packed), comparable(value), masked(as_json(value), ["secret"])

    use(500)


def test_a_project_that_lifts_the_recursion_limit_does_not_overflow_the_stack():
    code = """if True:
        import sys
        from keylane.journal.values import StepFailed, encode, pack
        sys.setrecursionlimit(10**7)
        deep, cycle = [], []
        cycle += [cycle, cycle]
        for _ in range(200_000):
            deep = [{"a": deep}]
        for store in (encode, pack):
            for value in (deep, cycle):
                try:
                    store(value, "it")
                except StepFailed as error:
                    print(error)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(REFUSAL)) == (0, 4)


def assert_shown(world, sent):
    for path in (f"/runs/{sent.run_id}", f"/api/v1/runs/{sent.run_id}"):
        assert world.nodes[0].get(path, world.token)[0] == 200, (path, sent.payload)


def test_deep_values_harm_no_other_run_no_page_and_no_role(fresh_world):
    world = fresh_world
    out = world.topic("out")
    check = {"deliverable": "deep.delivered"}
    world.agent("innocent", "plain")
    for name in ("make", "stop"):
        world.agent(name, "", tool_name=f"deep.{name}")
    world.agent("isolated", "", tool_name="deep.make", isolation="process")
    for name in ("changes", "replaces", "answers"):
        world.agent(name, "reading")
    world.agent("checked", "reading", health={"deliverable": "deep.answer"})
    imports = "        from tools.deep import nested\n"
    world.write({path: imports + code for path, code in AROUND.items()})
    world.write(
        flow("passes", PASSES_ON, health=check)
        | flow("asks", ASKS, approval={"tools": ["deep.echo"]})
        | flow("catches", CATCHES)
        | flow("returns", RETURNS)
        | {
            "tools/deep.py": TOOLS,
            "connectors/out.yaml": f"""
                {{type: kafka, mode: outbound, config: {{topic: {out}}}, agents: [make, passes]}}
            """,
        }
    )
    node = world.start()
    innocents = [world.send("innocent", "gate").started() for _ in range(5)]

    def send(agents, depths):
        shapes = [{"depth": depth, "dicts": dicts} for depth in depths for dicts in (False, True)]
        return [world.send(agent, **shape) for agent in agents.split() for shape in shapes]

    fitting = send("make stop returns isolated replaces answers", FITTING)
    resumed = send("passes", FITTING)
    refused = send("make stop returns passes changes replaces answers", TOO_DEEP)
    caught = send("catches", TOO_DEEP)
    others = send("changes", FITTING) + send("checked", FITTING + TOO_DEEP)
    unsent = send("isolated", TOO_DEEP)
    asking = send("asks", [980])
    for sent in resumed:
        sent.reaches("waiting")
        signal(world, sent)
    asked = [tokens(sent)[0] for sent in asking]
    for path in ("/inbox", "/api/v1/approvals"):
        assert node.get(path, world.token)[0] == 200
    assert world.cli("approvals", "list").returncode == 0
    for token in asked:
        waits.decide_approval(world.db, token, True, "ana")

    for sent in fitting + resumed:
        assert depth_of(sent.result()["output"]) == sent.payload["depth"]
    for sent in refused:
        assert REFUSAL in sent.result()["error"], sent.payload
    for sent in unsent:
        assert "cannot be stored" in sent.result()["error"]
    for sent in caught:
        assert [REFUSAL in error for error in sent.result()["output"]] == [True] * 3 + [False]
    for sent in asking + others:
        assert sent.result()["status"] == "completed"
    for sent in fitting + resumed + refused + unsent + caught + asking + others:
        assert_shown(world, sent)
    deepest = resumed[-1]
    deepest.judged("healthy_complete")
    assert world.cli("runs", "show", deepest.run_id).returncode == 0
    assert depth_of(world.json("runs", "show", deepest.run_id)["output"]) == FITTING[-1]
    event = json.dumps(deepest.payload)
    assert world.cli("send", "make", event, "--wait").returncode == 0
    delivered = {sent.run_id for sent in resumed}
    wait_until(lambda: delivered <= {each["run_id"] for each in world.read(out)})

    for sent in innocents:
        assert sent.open().result()["status"] == "completed"
        assert len(called(sent, "start")) == 1
        assert [effect["state"] for effect in sent.show()["effects"]] == ["verified"]
    assert world.messages("dead-letters") == []
    assert node.own_tracebacks == []
