"""A node that freezes, and what its worker may still do when it thaws."""

import pytest
from support.flows import called, flow
from support.waiting import wait_until
from support.world import World

from keylane.operations import waits

TWO_WRITES = """
    async def flow(run, payload):
        first = await run.call(slow_write, "first")
        await run.call(write, "second")
        return first
"""
READ_THEN_WRITE = """
    async def flow(run, payload):
        await run.call(slow_read)
        await run.call(write, "second")

    @tool(read_only=True)
    def slow_read(context):
        slow_write("first", context)
"""
VERIFIED = {
    "agents/verified.yaml": "{name: verified, description: x, type: tool, tool_name: bank.pay}",
    "tools/bank.py": """
        from decimal import Decimal
        from keylane import tool
        from tools.acts import slow_write

        @tool(verify=lambda result, context: result == Decimal("1.50"))
        def pay(payload, context):
            slow_write("first", context)
            return Decimal("1.50")
    """,
}


@pytest.fixture
def world(services, tmp_path):
    with World(services, tmp_path) as world:
        yield world


@pytest.mark.outage
def test_a_thawed_worker_advances_nothing_and_settles_only_its_own_doubt(world):
    coalesce = {"key": "key", "on_conflict": "coalesce"}
    world.write(flow("writes", TWO_WRITES) | flow("reads", READ_THEN_WRITE, concurrency=coalesce))
    world.write(VERIFIED)
    world.start("router", "scheduler", "health", wait=False)
    frozen = world.start("worker")
    late, resolved, reader = world.send("writes"), world.send("writes"), world.send("reads")
    typed = world.send("verified")
    for sent in (late, resolved, reader, typed):
        called(sent, "first")
    replaced, successor = (world.send("reads", key=reader.key).open() for _ in range(2))
    owner = late.show()["lease_owner"]
    frozen.freeze()

    heir = world.start("worker")
    for sent in (late, resolved, typed):
        sent.reaches("waiting")
        sent.judged("uncertain_effect")
    called(reader, "first", 2)
    operation = resolved.log("first")[0]["operation_id"]
    waits.resolve_effect(world.db, world.artifacts, operation, True, b'"by hand"', "ana")
    assert resolved.result()["output"] == "by hand"
    assert successor.show()["status"] == "queued"

    for sent in (late, resolved, reader, typed):
        sent.open()
    assert successor.result()["status"] == "completed"
    assert reader.log("second")[0]["at"] < successor.log("first")[0]["at"]
    assert replaced.result()["status"] == "cancelled"

    frozen.thaw()
    assert late.result()["output"] == "first"
    assert late.show()["effects"][0]["evidence"] == "returned"
    late.judged("unverified")
    assert typed.result()["output"] == "1.50"  # its `verify` was given a Decimal
    assert frozen.stop() == 0  # so it has done all that it ever will
    assert resolved.show()["effects"][0]["result"] == "by hand"
    assert {call["node"] for call in resolved.log("second") + reader.log("second")} == {
        heir.address
    }
    assert [len(late.log(what)) for what in ("first", "second")] == [1, 1]
    for sent in (late, resolved, reader):
        history = sent.show()["history"]
        lost = [line["event"] for line in history].index("lease_lost")
        assert owner not in [line["worker"] for line in history[lost:]]


def test_a_worker_that_is_stopped_after_losing_its_lease_still_reports_its_call(world):
    world.write(flow("writes", TWO_WRITES))
    world.start("router", "scheduler", "health", wait=False)
    frozen = world.start("worker")
    called(late := world.send("writes"), "first")
    frozen.freeze()
    world.start("worker")
    late.reaches("waiting")
    frozen.thaw()
    wait_until(lambda: frozen.log.count("worker started") == 2, "its second lease")

    frozen.process.terminate()
    wait_until(lambda: world.db.execute("select from workers").rowcount == 1, "its hand-over")
    assert late.open().result()["output"] == "first"
    assert (frozen.wait(), len(late.log("first"))) == (0, 1)
