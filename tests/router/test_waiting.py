"""Partitions that wait for the registry, through rebalances, kills, replays and a recovery."""

import json

import pytest
from formats.registry import Registry
from support.backups import drop_schema
from support.waiting import wait_until

from keylane.operations.events import Sender

pytestmark = pytest.mark.outage

ECHO = """
    from keylane import tool

    @tool(read_only=True)
    def echo(payload):
        return payload
"""
FIELDS = [{"name": "n", "type": "long"}, {"name": "padding", "type": "string"}]


@pytest.fixture
def registry(system):
    with Registry() as registry:
        system.env |= registry.variables
        yield registry


def connect(system, topic, **fields):
    system.env["KEYLANE_PARTITIONS"] = "1"  # so that `commands` shows the order
    agent = {"name": "ship", "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
    connector = {"mode": "inbound", "config": {"topic": topic}, "agents": ["ship"]}
    system.write({"tools/echo.py": ECHO})
    system.write({"agents/ship.yaml": json.dumps(agent)})
    system.write({"connectors/in.yaml": json.dumps(connector | fields)})


def records(registry, numbers, name="Order"):
    schema = {"type": "record", "name": name, "fields": FIELDS}
    return [registry.avro(name, schema, {"n": n, "padding": "x" * 500}) for n in numbers]


def waiting(node):
    return node.metrics().value("keylane_waiting_partitions")


def test_nothing_is_lost_or_repeated_through_a_rebalance_a_kill_and_a_stop(system, registry):
    orders = system.topic("orders", partitions=3)
    connect(system, orders, format="avro")
    events = [records(registry, range(part, 12_000, 3)) for part in range(3)]  # more than is held
    first = system.start("router")
    for partition, values in enumerate(events):
        system.produce(orders, values[:1], partition=partition)
    system.read("commands", 3)
    newer = records(registry, [-1], "Newer")
    registry.stop()
    for partition, values in enumerate(events):
        system.produce(orders, [*newer, *values[1:]], partition=partition)
    wait_until(lambda: waiting(first) == 3, "every partition")

    second = system.start("router")
    wait_until(lambda: {waiting(first), waiting(second)} == {1, 2}, "the rebalance")
    first.kill()
    wait_until(lambda: waiting(second) == 3, "the takeover")
    assert second.stop() == 0
    third = system.start("router")
    wait_until(lambda: waiting(third) == 3, "the restart")
    assert len(system.read("commands")) == 3

    registry.start()
    system.read("commands", 12_003, timeout=120)
    wait_until(lambda: waiting(third) == third.metrics().value("keylane_consumer_lag") == 0)
    payloads = [command["payload"] for command in system.read("commands")]
    for part in range(3):
        numbers = [each["n"] for each in payloads if each["_kafka"]["partition"] == part]
        assert numbers == [part, -1, *range(part + 3, 12_000, 3)]
    assert system.messages("dead-letters") == []


def test_the_lag_of_a_partition_that_waits_counts_what_is_no_longer_fetched(system, registry):
    orders = system.topic("orders", partitions=1)
    connect(system, orders, format="avro")
    events = records(registry, [1]) * 5000  # more than is held
    registry.stop()
    node = system.start("router")
    for total in (5000, 10_000, 15_000):
        system.produce(orders, events)
        wait_until(lambda n=total: node.metrics().value("keylane_consumer_lag", topic=orders) == n)


def test_a_codec_that_outlasts_the_session_keeps_its_partition(system):
    orders = system.topic("orders", partitions=1)
    connect(system, orders, decode="slow.read")
    codec = """
        import time

        def read(value, headers):
            time.sleep(8 if value == b"3" else 0)
            return {"n": int(value)}
    """
    system.write({"codecs/slow.py": codec})
    node = system.start("router")
    system.produce(orders, range(10_000))
    numbers = [command["payload"]["n"] for command in system.read("commands", 10_000, timeout=120)]
    assert numbers == list(range(10_000))
    assert "Reconnecting" not in node.log


def test_a_replay_takes_todays_format_and_is_not_lost_while_the_registry_is_away(system, registry):
    orders = system.topic("orders", partitions=1)
    connect(system, orders)
    node = system.start("router")
    system.produce(orders, records(registry, range(5)), headers={"unit": "kg"})
    system.messages("dead-letters", 5)
    node.stop()
    connect(system, orders, format="avro")
    registry.stop()
    system.start("router")

    system.cli("dead-letters", "replay", "--all", "--yes")
    Sender(system.settings).send("ship", b'{"n": "sent"}')
    assert [command["payload"]["n"] for command in system.read("commands", 1)] == ["sent"]
    letters = system.json("dead-letters", "list")
    assert ["replay it later" in letter["reason"] for letter in letters] == [True] * 5

    def replayed():
        system.cli("dead-letters", "replay", "--all", "--yes")
        return not system.json("dead-letters", "list")

    registry.start()
    wait_until(replayed, "a replay that gets through")
    payloads = [command["payload"] for command in system.read("commands", 6)[1:]]
    assert sorted(each["n"] for each in payloads) == list(range(5))
    assert all(each["_kafka"]["headers"] == {"unit": "kg"} for each in payloads)


def test_recovery_decodes_what_waits_and_says_when_it_cannot(system, registry):
    orders = system.topic("orders", partitions=1)
    connect(system, orders, format="avro")
    node = system.start()
    system.produce(orders, records(registry, [1]))
    system.results(1)
    node.stop()
    system.produce(orders, [*records(registry, [2]), b"bad"], headers={"unit": "kg"})
    drop_schema(system)

    registry.stop()
    refused = system.cli("recover")
    assert (refused.returncode, "cannot be read for now" in refused.stderr) == (1, True)
    registry.start()
    assert system.cli("recover").returncode == 0
    system.start()
    outputs = [result["output"] for result in system.results(2)]
    assert [(it["n"], it["_kafka"]["headers"]) for it in outputs] == [(1, {}), (2, {"unit": "kg"})]
    assert [letter.value() for letter in system.messages("dead-letters", 1)] == [b"bad"]
