"""A fault that kills or freezes a process costs bystanders one interruption, and no more."""

import os
import signal

import pytest
from support.flows import called, flow
from support.waiting import wait_until
from worker.poison import add_agents, beside_innocents, losses, start_innocents, tracebacks

from keylane.operations import control, waits

CRASHES_IN_ITS_OWN_CODE = """
    import ctypes

    async def flow(run, payload):
        await run.call(look)
        ctypes.string_at(0)

    @tool(read_only=True)
    def look(context):
        write("start", context)
"""
MANY_STEPS = """
    async def flow(run, payload):
        await run.call(slow_read)
        for what in ("second", "third", "fourth"):
            await run.call(write, what)

    @tool(read_only=True)
    def slow_read(context):
        slow_write("start", context)
"""


@pytest.fixture
def world(fresh_world):
    add_agents(fresh_world, "segfaults", "matches")
    fresh_world.agent("reader", "reading")
    fresh_world.write(flow("crasher", CRASHES_IN_ITS_OWN_CODE) | flow("long", MANY_STEPS))
    return fresh_world


def resolve(world, sent):
    effect = sent.log()[0]["operation_id"]
    wait_until(lambda: any(wait["kind"] == "effect" for wait in sent.show()["waits"]))
    waits.resolve_effect(world.db, world.artifacts, effect, True, b'"by hand"', "ana")


@pytest.mark.parametrize(
    ("agent", "cause", "line"),
    [
        ("segfaults", "was ended by SIGSEGV", "ctypes.string_at(0)"),
        ("crasher", "was ended by SIGSEGV", "ctypes.string_at(0)"),
        ("matches", "froze for 5 s", "re.match("),
    ],
)
def test_the_culprit_is_quarantined_by_its_next_try(world, agent, cause, line):
    node = world.start()
    writes, reads = start_innocents(world), start_innocents(world, agents=["reader"])
    culprit = world.send(agent)
    behind = world.send(agent, key=culprit.key)
    if agent == "matches":
        wait_until(lambda: node.get("/healthz") == (503, "cannot advance: worker\n"))
    for sent in reads:
        sent.started(2)

    with beside_innocents(world):  # which came after the first loss
        [reason] = culprit.reaches("quarantined")["quarantine"]
    assert cause in reason and line in tracebacks(culprit)
    assert len(culprit.log()) == 2 and behind.show()["status"] == "queued"
    culprit.judged("stuck")
    assert len({sent.log()[1]["pid"] for sent in (*reads, culprit)} - {node.worker_pid}) > 1
    for sent in writes:
        resolve(world, sent)
    for sent in reads:
        sent.open()
    for sent in (*writes, *reads):
        assert (sent.result()["status"], losses(sent)) == ("completed", 1)
    assert [len(sent.log()) for sent in (*writes, *reads)] == [1] * 4 + [2] * 2
    lost = node.metrics().value
    assert [lost("keylane_lost_processes_total", process=p) for p in ("worker", "apart")] == [1, 1]
    assert node.get("/healthz")[0] == node.get("/readyz")[0] == 200

    if agent == "segfaults":
        behind.open()
        control.decide_quarantine(world.db, culprit.open().run_id, "migrate", "ana")
        assert culprit.result()["status"] == behind.result()["status"] == "completed"


@pytest.mark.outage
def test_no_number_of_lost_nodes_quarantines_a_run(world):
    world.start("router", "scheduler", wait=False)
    sent, lease = world.send("reader", "gate"), {"KEYLANE_LEASE_SECONDS": 1}
    for times in range(1, 7):
        node = world.start("worker", env=lease, wait=False)
        sent.started(times)
        node.kill()
    world.start("worker", env=lease, wait=False)
    assert sent.open().result()["status"] == "completed"


@pytest.mark.outage
def test_the_runs_of_a_lost_node_share_a_process_rather_than_wait(world):
    world.start("router", "scheduler", wait=False)
    lost = world.start("worker")
    reads = start_innocents(world, 5, ["reader"])
    lost.kill()
    heir = world.start("worker", env={"KEYLANE_MAX_PROCESSES": 1})
    pids = [sent.started(2).log()[1]["pid"] for sent in reads]
    shared = max(pids, key=pids.count)
    assert pids.count(shared) >= 4 and heir.worker_pid not in pids

    os.kill(shared, signal.SIGSEGV)  # it convicts none of them, and each then has its turn
    wait_until(lambda: sum(map(losses, reads)) == 5 + pids.count(shared))
    for sent in reads:
        sent.open()
    assert [sent.result()["status"] for sent in reads] == ["completed"] * 5


def test_a_suspect_waits_for_a_process_and_a_cleared_one_gives_its_own_up(world):
    node = world.start(env={"KEYLANE_MAX_PROCESSES": 1})
    suspects = start_innocents(world, 3, ["long"])
    os.kill(node.worker_pid, signal.SIGKILL)
    [first] = wait_until(lambda: [sent for sent in suspects if len(sent.log()) == 2])
    cancelled, last = (sent for sent in suspects if sent is not first)
    last.judged("waiting")
    control.cancel(world.db, cancelled.run_id, "ana", force=True)
    assert cancelled.result()["status"] == "cancelled"

    assert called(first.open(), "fourth")[0]["pid"] == node.worker_pid
    assert first.log("second")[0]["pid"] == first.log()[1]["pid"] != node.worker_pid
    last.started(2)
    node.process.terminate()  # its call has the grace too
    wait_until(lambda: world.db.execute("select from workers where draining").rowcount)
    last.open()
    assert node.wait() == 0 and losses(last) == 1
    world.start()
    assert last.result()["status"] == "completed" and len(last.log()) == 2


@pytest.mark.outage
def test_suspects_are_tried_in_the_worker_if_no_other_process_starts(world):
    takes_a_port = f"""
        import os, socket

        async def lifespan():
            with socket.socket(socket.AF_UNIX) as server:
                server.bind("\\0{world.environment}")
                yield
    """
    world.write({"lifespan.py": takes_a_port})
    node = world.start()
    writes = start_innocents(world)
    [read], culprit = start_innocents(world, 1, ["reader"]), world.send("segfaults")

    wait_until(lambda: losses(culprit) >= 2, "its second try")
    read.open()
    [reason] = culprit.reaches("quarantined")["quarantine"]
    assert "SIGSEGV" in reason and len(culprit.log()) == 3
    for sent in writes:
        resolve(world, sent)
    assert {sent.result()["status"] for sent in (read, *writes)} == {"completed"}
    assert "Address already in use" in node.log
