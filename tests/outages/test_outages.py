"""Kafka or PostgreSQL is away past a lease, or Keylane is off until its offsets expire."""

import json
import time
from collections import Counter

import psutil
import pytest
from support.waiting import wait_until

from keylane.store.database import connect, scalar
from keylane.streams import clients

pytestmark = pytest.mark.outage

LEASE = 4
MIB = 2**20
TOOLS = """
    import asyncio, pathlib

    def note(what, payload):
        with open("calls", "a") as log:
            print(what, payload["n"], file=log)

    async def work(payload: dict):  # it declares nothing, so a doubt would suspend its run
        note("began", payload)
        while payload.get("gated") and not pathlib.Path("gate").exists():
            await asyncio.sleep(0.02)
        note("ended", payload)
        return [payload["n"], "x" * payload.get("output", 0)]
"""


@pytest.fixture
def source(system):
    system.env["KEYLANE_LEASE_SECONDS"] = LEASE
    topic = system.topic("source")
    system.write(
        {
            "tools/jobs.py": TOOLS,
            "agents/job.yaml": """
                {name: job, description: Works., type: tool, tool_name: jobs.work,
                 max_concurrent_runs: 20, concurrency: {key: key}}
            """,
            "connectors/in.yaml": connector("inbound", topic),
        }
    )
    return topic


def connector(mode, topic):
    return json.dumps(
        {"type": "kafka", "mode": mode, "config": {"topic": topic}, "agents": ["job"]}
    )


def start(system, *layout):
    nodes = [system.start(*roles, wait=False) for roles in layout]
    return [node.wait_ready() for node in nodes]


def events(numbers, **fields):
    return [{"key": n % 20, "n": n, **fields} for n in numbers]


def calls(system, what):
    path = system.directory / "calls"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return sorted(int(line.split()[1]) for line in lines if line.startswith(what))


def memory(nodes):
    return [psutil.Process(node.pid).memory_info().rss / MIB for node in nodes]


def growth(nodes, before):
    return max(now - then for now, then in zip(memory(nodes), before, strict=True))


def outlast_the_lease(nodes, since):
    # Sooner than a run's first heartbeat, which would give an idle worker something to send.
    wait_until(lambda: all(node.get("/readyz")[0] == 503 for node in nodes), "not ready", 25)
    wait_until(lambda: time.monotonic() > since + 2 * LEASE)
    assert [node.get("/healthz")[0] for node in nodes] == [200] * len(nodes)


def assert_each_ran_once(system, count):
    results = system.results(count, timeout=120)
    assert sorted(result["output"][0] for result in results) == list(range(count))
    assert calls(system, "began") == calls(system, "ended") == list(range(count))


def assert_nothing_was_in_doubt(system, nodes, count):
    for node in nodes:
        node.wait_ready()
    final = {"unverified": count}
    wait_until(lambda: Counter(each["verdict"] for each in system.verdicts().values()) == final)
    assert "uncertain_effect" not in {each["verdict"] for each in system.read("verdicts")}


def test_postgres_is_waited_out(own, system, source):
    nodes = start(system, ["router", "scheduler", "health"], ["worker"], ["worker", "api"])
    system.produce(source, events(range(20), gated=True))
    wait_until(lambda: len(calls(system, "began")) == 20)
    workers = nodes[1:]
    before = memory(workers)

    own.postgres.kill()
    since = time.monotonic()
    (system.directory / "gate").touch()
    wait_until(lambda: len(calls(system, "ended")) == 20)
    system.produce(source, events(range(20, 220), padding="x" * (MIB // 2)))
    wait_until(lambda: len(system.verdicts()) == 220, "100 MiB to be admitted")
    outlast_the_lease(workers, since)
    assert growth(workers, before) < 40
    nodes[0].wait_ready()  # its roles need no database
    # The last figure would say that the intake keeps up.
    wait_until(lambda: not any(n.metrics().has("keylane_consumer_lag") for n in workers), "no lag")

    own.postgres.start()
    assert_each_ran_once(system, 220)
    assert_nothing_was_in_doubt(system, nodes, 220)


def test_kafka_is_waited_out(own, system, source):
    nodes = start(system, ["router", "scheduler", "health"], ["worker"])
    system.produce(source, events(range(20), gated=True))
    wait_until(lambda: len(calls(system, "began")) == 20)
    system.produce(source, events(range(20, 2000), output=60_000))
    admin, partition = clients.admin(system.settings), (source, 0)
    end = clients.end_offsets(admin, [partition])
    with connect(system.settings) as db:
        wait_until(lambda: scalar(db, "select count(*) from live") == 2000)
        before = memory(nodes)

        own.broker.kill()
        outlast_the_lease(nodes, time.monotonic())  # while there is nothing to send
        wait_until(lambda: not nodes[0].metrics().has("keylane_consumer_lag", role="router"))
        (system.directory / "gate").touch()
        # What was admitted carries on, and 120 MB of results wait in the database.
        completed = "select count(*) from ended where status = 'completed'"
        wait_until(lambda: scalar(db, completed) == 2000)
    assert growth(nodes, before) < 80

    own.broker.start()
    assert_each_ran_once(system, 2000)
    assert_nothing_was_in_doubt(system, nodes, 2000)
    # The partition has been through an election since this client last asked for its leader.
    assert clients.end_offsets(admin, [partition]) == end


def test_expired_offsets_neither_replay_nor_skip(system, source):
    outbound = system.topic("outbound")
    system.write({"connectors/out.yaml": connector("outbound", outbound)})
    system.produce(source, events([-1]))  # from before the connector
    node = system.start()
    system.produce(source, events(range(50)))
    system.read(outbound, 50)
    wait_until(lambda: len(system.verdicts()) == 50)
    assert node.stop() == 0

    system.produce(source, events(range(50, 100)))
    listed = system.admin.list_consumer_groups().result().valid
    groups = [group.group_id for group in listed if system.environment in group.group_id]
    assert len(groups) >= 4
    for deletion in system.admin.delete_consumer_groups(groups).values():
        deletion.result()

    node = system.start()
    system.produce(source, events(range(100, 150)))
    assert_each_ran_once(system, 150)
    assert_nothing_was_in_doubt(system, [node], 150)
    assert sorted(each["output"][0] for each in system.read(outbound, 150)) == list(range(150))
