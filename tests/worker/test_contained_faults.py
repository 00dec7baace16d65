"""What Python can catch or interrupt touches no other run, and costs no process."""

import json

import pytest
from support.flows import called, flow
from support.nodes import name_of
from support.waiting import wait_until
from support.world import World
from worker.poison import add_agents, beside_innocents, tracebacks

from keylane.errors import Conflict
from keylane.operations import control

SPINS = """
    import re, time

    async def flow(run, payload):
        await run.call(write, "before")
        try:
            await spin(payload["how"])
        except Exception:
            await run.call(write, "caught")
        await run.call(write, "after")

    async def spin(how):
        while how == "loop":
            pass
        while how == "yielding":
            await asyncio.sleep(0)
        if how == "sleep":
            time.sleep(600)
        if how == "regex":
            re.match("(a+)+$", "a" * 64 + "b")
        try:
            time.sleep(600)
        finally:
            while True:
                pass
"""
THINKS = """
    import threading, time

    async def flow(run, payload):
        await run.call(start_spinners)
        began, wall = time.thread_time(), time.monotonic()
        while time.thread_time() < began + 0.1:
            sum(abs(number) for number in range(100))
        spinning.clear()
        return time.monotonic() - wall

    spinning = []

    def start_spinners():
        def spin():
            go.wait()
            while spinning:
                pass

        go = threading.Event()
        spinning.append(True)
        for _ in range(15):
            threading.Thread(target=spin).start()
        go.set()
"""
FAULTS_BESIDE_A_WRITE = """
    import os, time
    from tools.typed import take

    async def flow(run, payload):
        async def fault():
            await run.call(until_writing)
            await run.call(take, {"how": "exit"})

        if payload.get("calm"):
            return await run.call(write, "next")
        await asyncio.gather(run.call(slow_write, "slow"), fault())

    @tool(read_only=True)
    def until_writing(context):
        log = Path(os.environ["WORLD"], context["payload"]["id"] + ".log")
        while not log.exists():
            time.sleep(0.01)
"""
TYPED = """
    import sys
    from pydantic import BaseModel, field_validator

    class Order(BaseModel):
        how: str

        @field_validator("how")
        @classmethod
        def check(cls, how):
            while how == "spin":
                pass
            sys.exit(4)

    def take(payload: Order):
        pass
"""


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("faults"), {"KEYLANE_LEASE_SECONDS": 3}) as world:
        add_agents(world, "exits", "stops_the_loop", "branches", "reports", "blocks", "spins")
        add_agents(world, "awaits_a_program")
        world.agent("typed", "", tool_name="typed.take")
        world.write(flow("spinner", SPINS) | flow("faulty", FAULTS_BESIDE_A_WRITE))
        world.write({"tools/typed.py": TYPED} | flow("thinker", THINKS))
        node = world.start()
        worker = node.worker_pid
        yield world
        assert node.pids_of("service") == [worker]


def logged(world, text):
    lines = [line for line in world.nodes[0].log.splitlines() if text in line]
    return lines and json.loads(lines[-1])


def test_an_exit_in_a_task_fails_its_own_call(world):
    with beside_innocents(world):
        culprit = world.send("exits")
        assert "SystemExit(3)" in culprit.result()["error"]
        assert "sys.exit(3)" in tracebacks(culprit)
        assert world.send("async").result()["status"] == "completed"


def test_a_tool_can_neither_stop_the_loop_nor_cancel_other_calls(world):
    with beside_innocents(world):
        assert world.send("stops-the-loop").result()["status"] == "completed"


@pytest.mark.parametrize("how", ["gather", "forget", "executor"])
def test_a_key_is_kept_until_every_branch_of_a_write_has_ended(world, how):
    with beside_innocents(world):
        culprit = world.send("branches", how=how)
        successor = world.send("branches", key=culprit.key, calm=True)
        called(culprit, "raised")
        assert world.send("branches", calm=True).result()["status"] == "completed"
        if how != "executor":
            wait_until(lambda: "gated" in world.cli("runs", "logs", culprit.run_id).stdout)
        assert culprit.show()["status"] == "running"
        status = culprit.open().result()["status"]
    assert status == ("completed" if how == "forget" else "failed")
    assert culprit.log("end")[0]["at"] < successor.started().log()[0]["at"]


def test_a_cancelled_write_keeps_its_key_until_its_program_has_ended(world):
    with beside_innocents(world):
        sent = world.send("awaits-a-program").started()
        wait_until(lambda: any(sent.key in " ".join(p.cmdline()) for p in shells(world)))
        control.cancel(world.db, sent.run_id, "ana")
        sent.reaches("waiting")  # it lingers
        assert sent.open().result()["status"] == "cancelled"


def shells(world):
    return [process for process in world.nodes[0].processes if name_of(process) == "sh"]


def test_progress_takes_any_value(world):
    with beside_innocents(world):
        culprit = world.send("reports")
        assert culprit.result()["status"] == "completed"
    wait_until(lambda: "n" in {receipt["milestone"] for receipt in culprit.receipts("progress")})


@pytest.mark.parametrize("how", ["loop", "yielding", "sleep", "regex", "finally"])
def test_a_workflow_that_does_not_yield_fails_with_its_stack(world, how):
    with beside_innocents(world):
        culprit = world.send("spinner", how=how)
        assert culprit.result()["error"].startswith("the workflow did not yield within 1 s")
    assert "workflows/spinner.py" in tracebacks(culprit) and "in spin" in tracebacks(culprit)
    assert "in spin" in logged(world, culprit.run_id + '", "agent')["exception"]
    assert [len(culprit.log(what)) for what in ("before", "caught", "after")] == [1, 0, 0]


def test_a_workflow_is_not_failed_for_the_time_that_other_threads_take(world):
    assert world.send("thinker").result()["error"] is None


@pytest.mark.parametrize("how", ["spin", "exit"])
def test_a_validator_harms_only_its_own_run(world, how):
    with beside_innocents(world):
        culprit = world.send("typed", how=how)
        run = wait_until(lambda: (r := culprit.show())["status"] in ("failed", "quarantined") and r)
    cause = "DidNotYield" if how == "spin" else "SystemExit"
    assert cause in str(run["error"] or run["quarantine"])
    if how == "spin":
        assert "in check" in logged(world, "code did not yield within 1 s")["exception"]


def test_an_async_tool_that_blocks_is_named_with_its_stack(world):
    with beside_innocents(world):
        culprit = world.send("blocks")
        line = wait_until(lambda: logged(world, "poison.blocks has blocked the loop"))
        delayed = world.send("sync")
        assert delayed.result()["status"] == "completed"
        assert culprit.open().result()["status"] == "completed"
    assert line["run_id"] == culprit.run_id and "in block\n" in line["exception"]


def test_a_timeout_reaches_an_async_tool_that_spins(world):
    with beside_innocents(world):
        assert "took longer than 0.3 s" in world.send("spins").result()["error"]


def test_a_run_that_is_quarantined_during_a_write_keeps_its_key_until_that_ends(world):
    with beside_innocents(world):
        culprit = world.send("faulty")
        successor = world.send("faulty", key=culprit.key, calm=True)
        culprit.reaches("quarantined")
        with pytest.raises(Conflict, match="still going on"):
            control.decide_quarantine(world.db, culprit.run_id, "abort", "ana")
        with pytest.raises(Conflict, match="still going on"):
            control.cancel(world.db, culprit.run_id, "ana", force=True)
        assert successor.show()["status"] == "queued"

        wait_until(lambda: culprit.open().show()["lease_owner"] is None, "the end of its write")
        control.decide_quarantine(world.db, culprit.run_id, "abort", "ana")
        assert successor.result()["output"] == "next"
