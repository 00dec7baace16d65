"""Where connectors start, how their positions move, and what outbound ones write."""

import json
import threading

from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic
from structlog.testing import capture_logs
from support.waiting import wait_until

from keylane.messages.results import SOURCE_KEY_HEADER
from keylane.project.loader import load_project
from keylane.router import positions
from keylane.router.service import reading_jobs
from keylane.streams import clients, topics


def project(connectors):
    """Two agents and these connectors, each given as (mode, config, agents, further fields)."""
    files = {"tools/echo.py": 'def echo(payload):\n    """Echo."""\n    return payload\n'}
    for name in ("ship", "bill"):
        agent = {"name": name, "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
        files[f"agents/{name}.yaml"] = json.dumps(agent)
    for name, (mode, config, agents, *more) in connectors.items():
        connector = {"type": "kafka", "mode": mode, "config": config, "agents": agents}
        files[f"connectors/{name}.yaml"] = json.dumps(connector | dict(*more))
    return files


def produce(system, topic, numbers, **options):
    system.produce(topic, [{"n": number} for number in numbers], **options)


def routed(system, agent):
    """The numbers submitted for an agent. No scheduler runs here, so `commands` keeps them."""
    return [c["payload"]["n"] for c in system.read("commands") if c["event"]["agent"] == agent]


def assert_routed(system, agent, numbers):
    wait_until(lambda: set(routed(system, agent)) >= set(numbers), what=f"the events of {agent}")
    assert sorted(routed(system, agent)) == list(numbers)


def test_a_new_connector_skips_history_and_misses_nothing_after_it(system):
    orders, later = system.topic("orders"), f"later-{system.environment}"
    produce(system, orders, range(10))
    connectors = {
        "new": ("inbound", {"topic": orders}, ["ship"]),
        "all": ("inbound", {"topic": orders, "auto_offset_reset": "earliest"}, ["bill"]),
        "later": ("inbound", {"topic": later}, ["ship"]),
    }
    system.write(project(connectors))
    node = system.start("router")
    assert "skips the history" in node.log
    produce(system, orders, range(10, 20))

    system.admin.create_partitions([NewPartitions(orders, 3)])[orders].result()
    producer = clients.producer(system.settings)
    wait_until(lambda: len(producer.list_topics(orders, 30).topics[orders].partitions) == 3)
    producer.produce(orders, b'{"n": 20}', partition=2)
    assert producer.flush(30) == 0
    produce(system, system.topic("later"), [21])
    assert_routed(system, "ship", range(10, 22))
    assert_routed(system, "bill", range(21))


def test_routers_with_different_connectors_take_turns_without_a_gap_or_a_repeat(system):
    system.env["KEYLANE_PARTITIONS"] = "1"  # so that `commands` shows the order
    orders, newer = system.topic("orders", partitions=4), system.folder / "newer"
    system.write(project({"orders": ("inbound", {"topic": orders}, ["ship"])}))
    system.write(project({"renamed": ("inbound", {"topic": orders}, ["ship", "bill"])}), newer)

    old = system.start("router")
    produce(system, orders, range(100))
    new = system.start("router", directory=newer)
    for start in range(100, 20_100, 2000):
        produce(system, orders, range(start, start + 2000), key=lambda value: str(value["n"] % 8))
    old.kill()
    assert_routed(system, "ship", range(20_100))
    assert_routed(system, "bill", range(100, 20_100))
    for key in range(8):
        of_key = [number for number in routed(system, "bill") if number % 8 == key]
        assert of_key == sorted(of_key)
    wait_until(lambda: new.metrics().value("keylane_consumer_lag") == 0)


def name_is_free(system, topic):
    """A broker with ZooKeeper answers a deletion before it is done."""
    trial = system.admin.create_topics([NewTopic(topic, 1)], validate_only=True)
    return trial[topic].exception() is None


def test_what_another_router_read_is_no_loss_to_one_that_stalled(system, monkeypatch):
    orders, read_positions = system.topic("orders", partitions=1), positions.read_positions
    system.write(project({"orders": ("inbound", {"topic": orders}, ["ship"])}))
    assert system.start("router").stop() == 0

    def stalling(*given):
        stored = read_positions(*given)
        produce(system, orders, range(5))
        system.start("router")
        assert_routed(system, "ship", range(5))
        [deletion] = system.admin.delete_records([TopicPartition(orders, 0, 5)]).values()
        deletion.result()
        return stored

    [job] = reading_jobs(system.settings, load_project(system.directory))
    job.topics(system.admin)
    monkeypatch.setattr(positions, "read_positions", stalling)
    with capture_logs() as logs:
        [task] = job.restore(system.admin, [(orders, 0)], threading.Event()).values()
    assert (task.position, logs) == (0, [])


def test_lost_records_are_reported_and_a_recreated_topic_is_read_from_its_beginning(system):
    orders = system.topic("orders", partitions=1)
    system.write(project({"orders": ("inbound", {"topic": orders}, ["ship"])}))
    assert system.start("router").stop() == 0
    produce(system, orders, range(5))
    for deletion in system.admin.delete_records([TopicPartition(orders, 0, 3)]).values():
        deletion.result()

    node = system.start("router")
    assert_routed(system, "ship", [3, 4])
    assert "Retention removed records" in node.log
    assert node.metrics().value("keylane_lost_records_total", topic=orders) == 3

    # The new topic grows past the old position at once.
    system.admin.delete_topics([orders])[orders].result()
    wait_until(lambda: name_is_free(system, orders), "the deletion")
    system.topic("orders", partitions=1)
    producer = clients.producer(system.settings)
    for number in range(5, 15):
        producer.produce(orders, json.dumps({"n": number}))
    assert producer.flush(30) == 0
    assert_routed(system, "ship", range(3, 15))
    assert "created again" in node.log

    wait_until(lambda: node.metrics().has("keylane_consumer_lag", topic=orders))
    system.admin.delete_topics([orders])[orders].result()
    wait_until(lambda: not node.metrics().has("keylane_consumer_lag", topic=orders), "no lag")


def test_outbound_topics_get_each_result_once_and_hold_up_nothing_else(system):
    def report(run_id, agent="ship", status="completed", **fields):
        result = {"run_id": run_id, "agent_name": agent, "status": status, **fields}
        system.produce(
            "results", [result], headers=[(SOURCE_KEY_HEADER, b"\xff" + run_id.encode())]
        )

    def received(topic, count):
        return sorted(result["run_id"] for result in system.read(topic, count))

    orders, shipped = system.topic("orders"), system.topic("shipped")
    small = system.topic("small", config={"max.message.bytes": "1000"})
    missing = f"missing-{system.environment}"
    connectors = {
        "orders": ("inbound", {"topic": orders}, ["ship"]),
        "shipped": ("outbound", {"topic": shipped}, ["ship"]),
        "small": ("outbound", {"topic": small}, ["ship"]),
        "missing": ("outbound", {"topic": missing}, ["ship", "bill"], {"statuses": ["failed"]}),
    }
    system.write(project(connectors))
    topics.ensure_topics(system.settings)
    report("old")
    node = system.start("router")
    report("large", output="x" * 5000)
    report("failed", status="failed")
    report("other", agent="bill", status="failed")
    [message] = system.messages(shipped, 1)
    assert message.key() == b"\xfflarge"
    assert json.loads(message.value())["output"] == "x" * 5000

    wait_until(lambda: "too large" in node.log and "Unknown topic" in node.log)
    wait_until(lambda: node.metrics().value("keylane_consumer_lag", role=f"outbound.{missing}"))
    assert received("dead-letters", 1) == ["large"]
    node.kill()
    node = system.start("router")
    report("last")
    produce(system, orders, [1])
    assert_routed(system, "ship", [1])
    assert received(shipped, 2) == ["large", "last"]

    system.topic("missing")
    assert received(missing, 2) == ["failed", "other"]
    assert received(small, 1) == ["last"]


def test_a_corrected_topic_gets_the_waiting_results_and_a_replay_needs_its_connector(system):
    def deploy(source, destination):
        inbound = "inbound", {"topic": source}, ["ship"], {"when": "input.n > 0"}
        outbound = "outbound", {"topic": destination}, ["ship"]
        system.write(project({"orders": inbound, "shipped": outbound}))
        return system.start("router")

    def report(run_id):
        system.produce("results", [{"run_id": run_id, "agent_name": "ship", "status": "completed"}])

    orders, shipped = system.topic("orders"), system.topic("shipped")
    topics.ensure_topics(system.settings)
    report("old")
    node = deploy(orders, f"shiped-{system.environment}")
    report("waiting")
    produce(system, orders, ["text"])
    system.messages("dead-letters", 1)
    wait_until(lambda: "Unknown topic" in node.log)
    node.kill()

    deploy(system.topic("orders.v2"), shipped)
    report("new")
    assert sorted(each["run_id"] for each in system.read(shipped, 2)) == ["new", "waiting"]

    system.cli("dead-letters", "replay", "--all", "--yes", env={"KEYLANE_DATABASE_URL": None})
    reasons = [dict(it.headers())["keylane-reason"] for it in system.messages("dead-letters", 2)]
    assert sum(f"no connector reads {orders} for ship".encode() in it for it in reasons) == 1
    assert routed(system, "ship") == []
