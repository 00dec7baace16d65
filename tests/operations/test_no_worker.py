"""Once no worker is alive, everything says so. A takeover, a restart or an outage is no alarm."""

import json
import time

import pytest
from psycopg.conninfo import make_conninfo
from support.flows import called, flow, tokens
from support.postgres import own_postgres
from support.services import Services
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World

from keylane.local.ports import free_port
from keylane.messages.verdicts import NEEDS_PERSON
from keylane.operations import waits
from keylane.operations.agents import list_agents
from keylane.store.database import scalar
from keylane.streams.clients import read_to_end

REASON = "no worker is alive"
OTHERS = "router", "scheduler", "health", "api"
FLOW = """
    async def flow(run, payload):
        if "sleep" in payload:
            await run.sleep(payload["sleep"])
        elif "ask" in payload:
            await run.approval("May I?")
        await run.call(slow_read)

    @tool(read_only=True)
    def slow_read(context):
        slow_write("read", context)
"""


@pytest.fixture
def world(fresh_world):
    fresh_world.agent("reads", "reading")
    fresh_world.agent("writes", "plain")
    return fresh_world


def page(world, path):
    status, text = world.nodes[0].get(path, world.token)
    assert status == 200, text
    return text


def api(world, path):
    return json.loads(page(world, f"/api/v1{path}"))


def reports(world):
    """The receipts that say that a run has no worker."""
    sent = read_to_end(world.settings, world.settings.topic("health"))
    every = [json.loads(message.value()) for message in sent]
    return [each for each in every if each.get("wait_id") == "worker" and each["state"] == "open"]


def pass_leases(world, count):
    until = time.monotonic() + count * world.settings.lease_seconds
    wait_until(lambda: time.monotonic() > until)


def test_a_dead_worker_is_never_green(world):
    world.write(flow("asks", FLOW))
    node = world.start(*OTHERS)
    worker = world.start("worker")
    read, write = (world.send(agent, "gate").started() for agent in ("reads", "writes"))
    asking = world.send("asks", ask=True)
    [token] = tokens(asking)
    for sent in (read, write):
        sent.judged("working")
    assert [each["workers"] for each in api(world, "/agents")["items"]] == [1, 1, 1]
    assert REASON not in (page(world, "/") + page(world, f"/runs/{read.run_id}")).lower()

    worker.kill()
    expired = scalar(world.db, "select max(expires_at) from workers") / 1e6
    stuck, doubted = read.judged("stuck"), write.judged("uncertain_effect")
    print(f"The verdicts came {time.time() - expired:.1f} s after the lease ran out")
    assert time.time() < expired + 5
    assert (stuck["reason"], stuck["action"]) == (REASON, "start a worker")
    assert doubted["reason"].startswith(f"{REASON}, with effect")

    [deployment] = api(world, "/deployments")["items"]
    assert (deployment["active"], deployment["workers"]) == (False, [])
    assert [each["workers"] for each in api(world, "/agents")["items"]] == [0, 0, 0]
    assert api(world, f"/runs/{read.run_id}")["workers"] == 0
    wait_until(lambda: "start a worker" in page(world, f"/runs/{read.run_id}"))
    for path in ("/", "/deployments", f"/runs/{read.run_id}", f"/runs/{asking.run_id}"):
        assert "No worker is alive" in page(world, path), path
        assert "Recover once" not in page(world, path), path
    for command in (f"runs show {asking.run_id}", "agents list", "deployments", "health"):
        done = world.cli(*command.split())
        assert REASON in (done.stdout + done.stderr).lower(), command
    wait_until(lambda: node.metrics()["keylane_workers"].count(({"agent": "reads"}, 0)))

    # A run needs no worker until its wait is over.
    assert world.verdicts()[asking.run_id]["verdict"] == "waiting"
    waits.decide_approval(world.db, token, True, "ana")
    assert asking.judged("stuck")["reason"] == REASON
    assert len(reports(world)) == 3

    world.start("worker")
    for sent in (read, asking):
        sent.judged("working")
        sent.open().judged("unverified")


def test_the_overview_is_not_calm_without_a_worker_though_no_run_has_started(world):
    world.start(*OTHERS)
    world.start("worker").stop()
    world.send("reads").judged("queued")
    assert "No run needs a person" not in page(world, "/")
    assert "No worker is alive" in page(world, "/")


@pytest.mark.outage
def test_a_health_node_alone_reports_a_timer_and_the_slots_of_a_dead_worker(world):
    world.write(flow("one", FLOW, max_concurrent_runs=1))
    world.start("router", "scheduler", "health")  # before there is a schema
    worker = world.start("worker")
    woken = world.send("one", ask=True)
    [token] = tokens(woken)
    asleep = world.send("one", sleep=8)
    asleep.reaches("waiting")
    busy = world.send("one")
    called(busy, "read")
    waits.decide_approval(world.db, token, True, "ana")
    wait_until(lambda: woken.receipts("wait", slot=True))

    worker.kill()
    for sent in (busy, woken, asleep):
        assert sent.judged("stuck")["reason"] == REASON

    world.start("api")  # its housekeeper finds every slot taken
    pass_leases(world, 2)
    assert {each["reason"] for each in world.verdicts().values()} == {REASON}

    world.start("worker")
    wait_until(lambda: REASON not in {each["reason"] for each in world.verdicts().values()})


def test_a_run_that_the_new_worker_has_no_room_for_is_no_longer_said_to_have_none(world):
    world.start(*OTHERS)
    worker = world.start("worker")
    both = [world.send("reads", "gate").started() for _ in range(2)]
    worker.kill()
    for sent in both:
        sent.judged("stuck")
    world.start("worker", env={"KEYLANE_WORKER_CAPACITY": "1"})
    wait_until(lambda: REASON not in {each["reason"] for each in world.verdicts().values()})
    wait_until(lambda: any(len(sent.log()) > 1 for sent in both), "one of them to run again")
    assert sorted(len(sent.log()) for sent in both) == [1, 2]


@pytest.mark.outage
def test_a_takeover_and_a_restart_change_no_verdict(world):
    world.env |= LONG_LEASE | {"KEYLANE_GRACE_SECONDS": "0"}
    world.start(*OTHERS)
    first = world.start("worker")
    read = world.send("reads", "gate").started()
    second = world.start("worker")
    first.kill()
    read.started(2)
    second.stop()
    assert not any(agent.workers for agent in list_agents(world.db))
    world.start("worker")
    read.started(3).open().judged("unverified")
    assert reports(world) == []
    assert not NEEDS_PERSON & {each["verdict"] for each in world.read("verdicts")}


@pytest.mark.outage
def test_leases_that_ran_out_while_postgres_was_away_are_given_time(services, tmp_path):
    with (
        own_postgres(tmp_path / "postgres") as postgres,
        World(Services(services.kafka, postgres.url), tmp_path) as world,
    ):
        world.env["KEYLANE_LEASE_SECONDS"] = "4"
        world.agent("writes", "plain")
        node = world.start("router", "scheduler", "health")
        worker = world.start("worker")
        write = world.send("writes", "gate").started()
        write.judged("working")
        pass_leases(world, 1)

        postgres.kill()
        worker.freeze()  # so that the watch is back first
        pass_leases(world, 1.2)
        assert node.get("/readyz")[0] == 200
        postgres.start()
        pass_leases(world, 0.5)
        worker.thaw()
        pass_leases(world, 1)
        assert reports(world) == []
        write.open().judged("unverified")


@pytest.mark.parametrize("fault", ["absent", "password", "address"])
def test_a_health_node_is_ready_whatever_the_database_does(world, fault):
    url = {
        "absent": make_conninfo(world.services.database, port=free_port()),
        "password": make_conninfo(world.services.database, password="wrong"),
        "address": "no address",
    }[fault]
    node = world.start("health", env={"KEYLANE_DATABASE_URL": url})
    wait_until(lambda: "Cannot tell whether workers are alive" in node.log, timeout=10)
    assert node.get("/readyz")[0] == 200
    assert node.stop() == 0
    assert node.own_tracebacks == []


def test_a_frozen_worker_that_comes_back_is_heard_from_at_once(world):
    world.start(*OTHERS)
    worker = world.start("worker")
    write = world.send("writes", "gate").started()
    write.judged("working")
    worker.freeze()
    assert write.judged("uncertain_effect")["reason"].startswith(REASON)
    worker.thaw()
    thawed = time.monotonic()
    write.judged("working")
    assert time.monotonic() < thawed + 10
    write.open().judged("unverified")
