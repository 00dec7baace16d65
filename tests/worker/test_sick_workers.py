"""A worker that leaks, is wedged or cannot commit says so, and is replaced where that helps."""

import os
import signal
import socket

import psutil
import pytest
from support.flows import flow
from support.waiting import wait_until
from worker.poison import add_agents, beside_innocents, is_gone, losses, start_innocents, tracebacks

SWALLOWS = """
    import time

    async def flow(run, payload):
        while True:
            try:
                time.sleep(600)
            except BaseException:
                pass
"""
# As under a capped address space, but only for the threads of calls.
NO_THREADS = """
    import os, threading
    from pathlib import Path
    from tools.script import plain

    start = threading.Thread.start

    def refuse(thread):
        if thread.name == "tool" and Path(os.environ["WORLD"], "capped").exists():
            threading.stack_size(2**46)
        try:
            start(thread)
        finally:
            threading.stack_size(0)

    threading.Thread.start = refuse
"""
FULL_DISK = """
    create function full_disk() returns trigger language plpgsql as $$
    begin raise exception 'No space left on device' using errcode = '53100'; end $$;
    create trigger full_disk before insert on journal for each row execute function full_disk()
"""


@pytest.fixture
def world(fresh_world):
    add_agents(fresh_world, "hangs", "blocks", "shells_out", "runs_a_program")
    return fresh_world


def test_a_call_that_got_no_thread_is_never_made(world):
    world.write({"tools/capped.py": NO_THREADS})
    world.agent("pay", "", tool_name="capped.plain", retry_options={"attempts": 1})
    world.start()
    with beside_innocents(world):  # whose threads are free afterwards, for any job that was kept
        (world.world / "capped").touch()
        refused = world.send("pay")
        assert "cannot start a thread" in refused.result()["error"]
    assert world.send("pay").result()["status"] == "completed"
    assert refused.log() == [] and refused.show()["effects"][0]["state"] == "none"


def test_a_worker_with_too_many_abandoned_threads_is_replaced_and_cuts_nobody_off(world):
    node = world.start(env={"KEYLANE_MAX_ABANDONED_THREADS": 5, "KEYLANE_GRACE_SECONDS": 0})
    old = psutil.Process(node.worker_pid)
    with beside_innocents(world):
        for sent in [world.send("hangs") for _ in range(4)]:
            assert sent.result()["status"] == "failed"
        wait_until(lambda: node.metrics().value("keylane_abandoned_threads") == 4)
        assert node.pids_of("service") == [old.pid]
        world.send("hangs")
        wait_until(lambda: node.log.count("worker started") == 2, "its successor")
        assert world.send("sync").started().log()[0]["pid"] != old.pid
        assert old.is_running() and node.get("/healthz")[0] == 200
    wait_until(lambda: not old.is_running(), "the end of the old process")
    runs = "keylane_run_duration_seconds_count"
    assert node.metrics().value(runs, agent="hangs") == 5
    assert node.metrics().value("keylane_lost_processes_total") == 0


def test_calls_behind_a_blocked_loop_go_on_elsewhere_and_never_begin_there(world):
    node = world.start(env={"KEYLANE_LEASE_SECONDS": 1})
    old = psutil.Process(node.worker_pid)
    with beside_innocents(world, ["sync"]):
        culprit = world.send("blocks").started()
        behind = world.send("async")
        assert behind.result()["status"] == culprit.open().result()["status"] == "completed"
    wait_until(lambda: not old.is_running(), "the end of the old process")
    assert [call["pid"] for call in behind.log()] == [node.worker_pid] and losses(behind) == 0


def test_a_wedged_worker_fails_its_probes_and_gives_up_its_lease(world):
    world.write(flow("swallows", SWALLOWS))
    address = f"\0{world.environment}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address)
        node = world.start(env={"NOTIFY_SOCKET": f"@{address[1:]}", "WATCHDOG_USEC": 200_000})
        systemd.settimeout(30)
        assert systemd.recv(100) == b"WATCHDOG=1"
        writes, culprit = start_innocents(world), world.send("swallows")

        wait_until(lambda: node.get("/healthz")[0] == 503)
        assert node.get("/readyz") == (503, "not ready: worker\n")
        ready = node.metrics().value
        assert [ready("keylane_ready", service=name) for name in ("worker", "scheduler")] == [0, 1]
        systemd.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                systemd.recv(100)
        systemd.settimeout(60)
        assert systemd.recv(100) == b"WATCHDOG=1"
    [reason] = culprit.reaches("quarantined")["quarantine"]
    assert "froze" in reason and "time.sleep(600)" in tracebacks(culprit)
    assert [losses(sent) for sent in writes] == [1] * 4


def test_a_node_that_is_paused_as_a_whole_accuses_nobody(world):
    node = world.start(env={"KEYLANE_LEASE_SECONDS": 1})
    with beside_innocents(world):
        node.freeze()
        overdue = "select from workers where expires_at < now_us() - 5500000"
        wait_until(lambda: world.db.execute(overdue).rowcount, "longer than a freeze may last")
        node.thaw()


def test_a_worker_whose_commits_fail_is_not_ready_but_keeps_its_calls(world):
    node = world.start()
    with beside_innocents(world) as innocents:
        world.db.execute(FULL_DISK)
        innocents[0].open()
        wait_until(lambda: "worker" in node.get("/readyz")[1])
        assert node.get("/healthz")[0] == 200
        world.db.execute("drop trigger full_disk on journal")
        node.wait_ready()


def test_a_worker_that_cannot_start_again_leaves_the_other_roles_at_work(world):
    fails = """
        import os
        from pathlib import Path

        async def lifespan():
            assert not Path(os.environ["WORLD"], "down").exists(), "the shop is down"
            yield
    """
    world.write({"lifespan.py": fails})
    node = world.start()
    (world.world / "down").touch()
    os.kill(node.worker_pid, signal.SIGKILL)
    wait_until(lambda: node.get("/healthz")[0] == 503)
    sent = world.send("sync")
    assert sent.judged("queued") and "the shop is down" in node.log
    (world.world / "down").unlink()
    assert sent.result()["status"] == "completed" and node.get("/healthz")[0] == 200


@pytest.mark.parametrize("killed", ["node", "worker"])
def test_nothing_that_a_worker_started_outlives_it(world, killed):
    world.agent("isolated", "", tool_name="poison.shells_out", isolation="process")
    node = world.start()
    calls = [world.send(agent).started().log()[0] for agent in ("isolated", "shells-out")]
    pids = [pid for call in calls for pid in (call["pid"], *call["children"])]
    for call in calls:
        os.kill(call["pid"], signal.SIGSTOP)  # so that none ends by itself
    os.kill(node.pid if killed == "node" else calls[1]["pid"], signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)))


def test_ctrl_c_gives_a_tools_program_the_grace(world):
    node = world.start()
    sent = world.send("runs-a-program").started()
    os.killpg(os.getpgid(node.pid), signal.SIGINT)
    wait_until(lambda: node.get("/readyz") == (503, "not ready: stopping\n"))
    sent.open()
    assert node.wait() == 0 and sent.show()["status"] == "completed"
