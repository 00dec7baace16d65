"""Any workflow comes to the same end, with the same effects, however often it crashes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.system import write_files

from keylane.testing import Sandbox
from keylane.testing.crashes import CrashTest, Story
from keylane.testing.script import Script

INTERPRETER = """
    import asyncio
    from keylane import *

    seen = []

    def _send(path, context):
        seen.append((path, context["operation_id"]))
        return path

    def _found(path, context):
        return Happened(path) if (path, context["operation_id"]) in seen else NotHappened()

    def _arrived(result, context):
        return (result, context["operation_id"]) in seen

    @tool(read_only=True)
    async def read(path):
        return path

    @tool(idempotent=True, verify=_arrived)
    def put(path, context):
        return path if _arrived(path, context) else _send(path, context)

    @tool(reconcile=_found, verify=_arrived)
    async def post(path, context):
        return _send(path, context)

    @tool(reconcile=_found)
    def stumble(path, context):
        _send(path, context)
        raise OSError("the answer was lost")

    def write(path, context):
        return _send(path, context)

    def busy(path):
        raise TransientError("busy")

    def deny(path):
        raise PermanentError("denied")

    async def perform(run, node, path):
        kind, *children = node
        parts = (perform(run, child, f"{path}.{n}") for n, child in enumerate(children))
        match kind:
            case "each":
                return [await part for part in parts]
            case "gather":
                outcomes = await asyncio.gather(*parts, return_exceptions=True)
                return [repr(each) if isinstance(each, Exception) else each for each in outcomes]
            case "catch":
                try:
                    return await next(parts)
                except (StepFailed, Rejected, WaitTimeout) as error:
                    return repr(error)
            case "in time":
                return await asyncio.wait_for(next(parts), 10**8)
            case "too late":
                try:
                    await asyncio.wait_for(run.signal("never", timeout=10**6), 1000)
                except TimeoutError:
                    return await next(parts)
            case "sleep":
                return await asyncio.sleep(100, path)
            case "yes" | "no" | "silence":
                return await run.approval(kind)
            case "sent" | "unsent":
                return await run.signal(kind)
        return await run.call(globals()[kind], path)

    async def flow(run, payload):
        return await perform(run, payload["tree"], "0")
"""
TOOLS = ["read", "put", "post", "stumble", "write", "busy", "deny"]
WAITS = ["sleep", "yes", "no", "silence", "sent", "unsent"]
SCRIPT = Script(lambda approval: {"yes": True, "no": False}.get(approval["message"]), {"sent": 1})


def branches(kinds, trees, most):
    children = st.lists(trees, min_size=min(most, 2), max_size=most)
    return st.builds(lambda kind, rest: [kind, *rest], st.sampled_from(kinds), children)


TREES = st.recursive(
    st.sampled_from(TOOLS + WAITS).map(lambda kind: [kind]),
    lambda trees: (
        branches(["each", "gather"], trees, 4)
        | branches(["catch", "in time", "too late"], trees, 1)
    ),
    max_leaves=10,
)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    agent = "{name: flow, description: x, type: workflow, workflow: main.flow}"
    write_files(folder, {"agents/flow.yaml": agent, "workflows/main.py": INTERPRETER})
    return Sandbox(folder)


@settings(max_examples=100)
@given(
    tree=branches(["each", "gather"], TREES, 3),
    picks=st.lists(st.integers(0, 999), min_size=1, max_size=4),  # a fifth could quarantine it
)
def test_the_end_does_not_depend_on_the_crashes(box, tree, picks):
    seen = box.project.agents["flow"].workflow.__globals__["seen"]
    test = CrashTest(
        box,
        "flow",
        [{"tree": tree}],
        SCRIPT,
        Story(),
        lambda: sorted(p for p, _ in seen),
        seen.clear,
    )
    usual = test.attempt(())
    points = usual.run.trial.points.passed
    crashed = test.attempt({points[pick % len(points)] for pick in picks})

    assert usual.outcome["status"] in ("completed", "failed")
    assert crashed.run.trial.crashed
    assert (crashed.outcome, crashed.destination) == (usual.outcome, usual.destination)
    assert not crashed.run.record.open_waits()
    times = [receipt["at"] for receipt in crashed.run.receipts]
    assert times == sorted(set(times))
