"""Several workers sharing slots and keys, and what happens when one stops or dies."""

import signal
import time
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import Sent, most_at_once

CARRIERS = ("router", "scheduler", "health", "api")


def test_slots_are_agent_wide_and_free_ones_are_used(fresh_world):
    world = fresh_world
    world.env |= LONG_LEASE
    world.agent("capped", "plain", max_concurrent_runs=2)
    nodes = [world.start(*roles, wait=False) for roles in [(), ("worker",), ("worker",)]]
    for node in nodes:
        node.wait_ready()
    uneven = [world.send("capped", 0.01 + 0.03 * (number % 4)) for number in range(40)]
    assert {sent.result()["status"] for sent in uneven} == {"completed"}
    assert most_at_once(uneven) == 2
    assert len({sent.log()[0]["pid"] for sent in uneven}) > 1

    busy = world.send("capped", "gate").started()
    behind = [world.send("capped", key=busy.key) for _ in range(3)]
    assert world.send("capped").result()["status"] == "completed"  # those behind take no slot
    assert not any(sent.log() for sent in behind)


def test_no_run_is_left_ready_when_every_notification_is_lost(fresh_world):
    world = fresh_world
    world.agent("burst", "plain", max_concurrent_runs=3)
    world.start()
    world.db.execute(
        "create or replace function wake_workers(reason text default '') returns void "
        "language sql as ''"
    )
    burst = [world.send("burst", "transient", "ok", key=number % 5) for number in range(30)]
    assert {sent.result()["status"] for sent in burst} == {"completed"}


@pytest.mark.outage
def test_a_blocking_call_outlasts_leases_and_a_rebalance(fresh_world):
    world = fresh_world
    world.agent("thread", "plain")
    world.agent("loop", "plain_async")
    lease = world.env["KEYLANE_LEASE_SECONDS"] = 4
    world.start()
    blocking = [world.send(agent, "gate", blocking=True).started() for agent in ("thread", "loop")]
    successors = [
        world.send("thread", key=blocking[0].key),
        world.send("loop", key=blocking[1].key),
    ]
    assert world.send("thread").result()["status"] == "completed"
    world.start()
    joined = time.monotonic()  # a lease later, it may take over those that have expired
    wait_until(lambda: time.monotonic() > joined + lease + 2)
    assert not any(sent.log("end") for sent in blocking)
    for sent, successor in zip(blocking, successors, strict=True):
        assert sent.open().result()["status"] == successor.result()["status"] == "completed"
        assert len(sent.log()) == 1
        assert successor.log()[0]["at"] > sent.log("end")[0]["at"]
        assert "lease_lost" not in [line["event"] for line in sent.show()["history"]]


def test_a_stopping_worker_finishes_its_calls_and_takes_no_more(fresh_world):
    world = fresh_world
    world.agent("slow", "plain")
    world.start(*CARRIERS)
    leaving = world.start("worker")
    in_flight = world.send("slow", "gate").started()
    successor = world.send("slow", key=in_flight.key)
    leaving.process.send_signal(signal.SIGTERM)
    wait_until(lambda: world.db.execute("select from workers where draining").rowcount)
    late = world.send("slow")
    late.show()
    assert in_flight.open().result()["status"] == "completed"
    assert leaving.wait() == 0
    assert successor.log() == late.log() == []

    hurried = world.start("worker", env={"KEYLANE_GRACE_SECONDS": "0.2"})
    assert successor.result()["status"] == late.result()["status"] == "completed"
    hung = world.send("slow", "gate").started()
    assert hurried.stop() == 0
    world.start("worker")
    hung.judged("uncertain_effect")
    assert len(hung.log()) == 1


def test_after_a_crash_each_call_is_treated_as_it_declared(fresh_world):
    world = fresh_world
    for tool in ("plain", "reading", "idempotent"):
        world.agent(tool, tool)
    world.agent("merging", "idempotent", "coalesce")
    node = world.start()
    cut_off = {
        agent: world.send(agent, "gate", "ok").started()
        for agent in ("plain", "reading", "idempotent", "merging")
    }
    successors = {agent: world.send(agent, key=sent.key) for agent, sent in cut_off.items()}
    for sent in successors.values():
        sent.show()
    node.kill()
    world.start()

    for agent in ("reading", "idempotent", "merging"):
        sent, successor = cut_off[agent], successors[agent]
        assert sent.result()["status"] == successor.result()["status"] == "completed"
        first, second = sent.log()
        assert first["operation_id"] == second["operation_id"]
        assert successor.log()[0]["at"] > sent.log("end")[0]["at"]

    unknown = cut_off["plain"]
    unknown.judged("uncertain_effect")
    unknown.reaches("waiting")
    [effect] = world.json("effects", "list")
    assert effect["operation_id"] == unknown.log()[0]["operation_id"]
    assert successors["plain"].log() == []
    world.json("effects", "resolve", effect["operation_id"], "--happened", '{"mail": 7}')
    assert unknown.result()["output"] == {"mail": 7}
    assert successors["plain"].result()["status"] == "completed"
    assert len(unknown.log()) == 1


@pytest.mark.outage
def test_the_slot_comes_back_each_time_a_worker_dies_before_its_first_step(fresh_world):
    world = fresh_world
    world.agent("single", "plain", max_concurrent_runs=1)
    world.write(
        {
            "middleware/single.py": """
                import os, signal
                from pathlib import Path

                def before(content, context):
                    died = Path(os.environ["WORLD"], context["run_id"])
                    if not died.exists():
                        died.touch()
                        os.kill(os.getpid(), signal.SIGKILL)
            """
        }
    )
    node = world.start()
    backlog = [world.send("single") for _ in range(5)]

    assert [(sent.result()["status"], len(sent.log())) for sent in backlog] == [
        ("completed", 1)
    ] * 5
    assert node.metrics().value("keylane_lost_processes_total") == 5


@pytest.mark.outage
def test_two_nodes_are_each_killed_under_load(fresh_world):
    world, cap, keys, each = fresh_world, 6, 20, 60
    topic = world.topic("orders", partitions=3)
    world.agent("orders", "idempotent", max_concurrent_runs=cap)
    connector = f"type: kafka\nmode: inbound\nconfig: {{topic: {topic}}}\nagents: [orders]\n"
    world.write({"connectors/orders.yaml": connector})
    world.env["KEYLANE_LEASE_SECONDS"] = "5"  # so that only a killed node loses its own
    nodes = [node.wait_ready() for node in [world.start(wait=False) for _ in range(2)]]
    events = [
        {"id": f"{key}-{seq}", "key": key, "do": [0.01]}
        for seq in range(each)
        for key in range(keys)
    ]
    third, killed = len(events) // 3, {}
    for number, node in enumerate([*nodes, None]):
        share = events[number * third : (number + 1) * third]
        world.produce(topic, share, key=lambda event: str(event["key"]))
        if node:
            wait_until(lambda node=node, share=share: _calls_by(world, share, node.address) > 10)
            node.kill()
            killed[node.address] = time.monotonic()
            world.start()

    results = world.results(len(events), timeout=120)
    assert Counter(result["status"] for result in results) == {"completed": len(events)}
    assert len({tuple(result["source"].values()) for result in results}) == len(events)

    calls = defaultdict(list)  # by key: start, end, place in the key's order
    for place, event in enumerate(events):
        sent = Sent(world, None, event)
        ends = {entry["pid"]: entry["at"] for entry in sent.log("end")}
        assert ends, f"{event} was lost"
        assert len({entry["operation_id"] for entry in sent.log()}) == 1
        for entry in sent.log():
            end = ends.get(entry["pid"]) or killed[entry["node"]]
            calls[event["key"]].append((entry["at"], end, place))
    for timeline in calls.values():
        for earlier, later in pairwise(sorted(timeline)):
            assert earlier[1] <= later[0], "two calls overlapped on one key"
            assert earlier[2] <= later[2], "a key's order was not kept"
    every = [call for timeline in calls.values() for call in timeline]
    assert max(sum(start <= at < end for start, end, _ in every) for at, _, _ in every) <= cap

    def judged():
        return {run: found["verdict"] for run, found in world.verdicts().items()}

    wait_until(lambda: judged() == {result["run_id"]: "unverified" for result in results})
    assert len(world.results()) == len(events)


def _calls_by(world, events, node):
    return sum(call["node"] == node for event in events for call in Sent(world, None, event).log())


def test_a_rollback_quarantines_the_runs_of_the_agent_that_it_removes(fresh_world):
    world = fresh_world
    world.env |= LONG_LEASE
    world.agent("old", "plain")
    first = world.start("worker")
    world.agent("new", "plain")
    second = world.start()
    world.json("agents", "pause", "new")
    sent = world.send("new")
    sent.reaches("queued")
    assert second.stop() == 0
    assert sent.reaches("quarantined")["quarantine"] == ["its agent was removed"]
    wait_until(lambda: first.metrics().value("keylane_quarantined_runs") == 1)
    assert world.json("runs", "abort", "--agent=new")[0]["status"] == "cancelled"
    wait_until(lambda: first.metrics().value("keylane_quarantined_runs") == 0)
