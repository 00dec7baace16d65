"""A topic that refuses records holds back no other's, and a record none of its followers."""

import json

import pytest
from support.delivery import SIZE, call, configure, project, refusing
from support.waiting import wait_until

from keylane.store.database import connect, scalar

pytestmark = pytest.mark.outage


def test_results_go_on_while_health_is_refused_and_no_receipt_is_lost(system):
    system.write(project("drop", "queue"))
    node = system.start()

    def blocked(role):
        return node.metrics().value("keylane_topic_blocked", role=role, topic=health)

    health = system.settings.topic("health")
    with refusing(system, "health"):
        held = system.cli("send", "drop", '{"k": 1, "sleep": true}').stdout.strip()
        queued = system.cli("send", "queue", "--file", "-", input='{"k": 1, "sleep": true}\n' * 2)
        dropped = system.cli("send", "drop", '{"k": 1}').stdout.strip()
        assert system.results(1)[0]["run_id"] == dropped
        wait_until(lambda: blocked("scheduler") and blocked("outbox"))
        with connect(system.settings) as db:  # more than one round takes
            db.execute(
                "insert into outbox (parcel) select parcel from generate_series(1, 2500), "
                "(select parcel from outbox order by id limit 1) oldest"
            )
        assert system.cli("signal", held, "go").returncode == 0
        assert system.results(2)[1]["run_id"] == held
        _, later = call(system, "POST", "/agents/drop/events?wait=60", {"k": 1})
        assert later["status"] == "completed"
        assert node.get("/readyz")[0] == 200
        assert "health" in node.log
        assert system.verdicts() == {}
        node.kill()  # no receipt may live in memory alone
    system.start()

    first, second = queued.stdout.split()
    wanted = {held: "unverified", later["run_id"]: "unverified", dropped: "cancelled"}
    wanted |= {first: "waiting", second: "queued"}
    wait_until(lambda: {run: v["verdict"] for run, v in system.verdicts().items()} == wanted)
    with connect(system.settings) as db:
        wait_until(lambda: scalar(db, "select count(*) from outbox") == 0)


def outbound(system, topics):
    source = system.topic("source", partitions=1)
    system.write(project("queue"))
    for mode, topic in (("inbound", source), *(("outbound", topic) for topic in topics)):
        spec = {"type": "kafka", "mode": mode, "config": {"topic": topic}, "agents": ["queue"]}
        system.write({f"connectors/{topic.partition('-')[0]}.yaml": json.dumps(spec)})
    return source


def test_a_result_too_large_for_an_outbound_topic_is_a_dead_letter(system):
    topic = system.topic("out", config={SIZE: "1048588"})
    source = outbound(system, [topic])
    system.start()
    key = b"k" * 450_000
    system.produce(source, [{"k": 1}], key="before")
    system.produce(source, [{"k": 1, "size": 880_000}], key=key)
    system.produce(source, [{"k": 1}], key="after")
    assert {message.key() for message in system.messages(topic, 2)} == {b"before", b"after"}

    [letter] = wait_until(lambda: system.json("dead-letters", "list", "--agent", "queue"))
    assert topic in letter["reason"]
    assert "too large" in letter["reason"]
    [listed] = call(system, "GET", "/dead-letters")[1]["items"]
    status, answer = call(system, "POST", f"/dead-letters/{listed['letter_id']}/replay")
    assert (status, SIZE in answer["error"]) == (409, True)
    refused = system.cli("dead-letters", "replay", "--all", "--json")
    assert refused.returncode == 1
    assert SIZE in json.loads(refused.stdout)["error"]
    assert system.json("dead-letters", "list") == [letter]

    configure(system, topic, SIZE, 2_000_000)
    [replayed] = system.json("dead-letters", "replay", "--all")
    [message] = [each for each in system.messages(topic, 3) if each.key() == key]
    [result] = [each for each in system.results(3) if len(each["output"]) == 880_000]
    assert json.loads(message.value()) == result
    assert replayed["run_ids"] == [letter["run_id"]] == [result["run_id"]]
    assert system.json("dead-letters", "list") == []


def test_only_the_refused_results_of_a_batch_are_set_aside(system):
    """Kafka refuses a batch as a whole, and this topic's limit is below a batch's size."""
    topic = system.topic("out", partitions=1, config={SIZE: "1000"})
    outbound(system, [topic])
    node = system.start("router")
    large = {7, 8, 90, 199}
    results = [
        {"run_id": str(n), "agent_name": "queue", "status": "completed", "output": "x" * size}
        for n in range(200)
        for size in [2000 if n in large else 100]
    ]
    system.produce("results", results, key="one partition")

    assert system.read(topic, 196) == [r for n, r in enumerate(results) if n not in large]
    letters = system.read("dead-letters", 4)
    assert sorted(int(letter["run_id"]) for letter in letters) == sorted(large)
    role = f"outbound.{topic}"
    wait_until(lambda: node.metrics().value("keylane_dead_letters_total", role=role) == 4)


def test_a_record_that_the_topic_finds_invalid_is_set_aside(system):
    topic = system.topic("out", partitions=1, config={"cleanup.policy": "compact"})
    outbound(system, [topic])
    system.start("router")
    results = [{"run_id": run, "agent_name": "queue", "status": "completed"} for run in "abc"]
    system.produce("results", results, lambda r: None if r == results[1] else "k", partition=0)
    assert system.read(topic, 2) == results[::2]
    assert system.read("dead-letters", 1) == [results[1]]
