"""Kafka 2.8, in states that later releases no longer have."""

import json

import pytest
from brokers.older import kafka_28
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic
from router.test_connectors import produce, project
from support.services import Services
from support.system import System
from support.waiting import wait_until

from keylane.streams import topics
from keylane.streams.topic_ids import ZERO_ID

PROTOCOL = "inter.broker.protocol.version"


def test_raising_the_protocol_gives_the_source_an_id_and_runs_nothing_again(services, tmp_path):
    def send(start):
        produce(system, orders, range(start, start + 5))
        wait_until(lambda: start + 4 in ran(), f"the run of event {start + 4}", timeout=120)
        wait_until(lambda: len(ran()) >= start - 5, "the runs before it")
        assert ran() == list(range(10, start + 5))

    def ran():
        return sorted(result["output"]["n"] for result in system.results())

    def stored_id():
        key = f"router/{orders}/0".encode()
        stored = [message for message in system.messages("positions") if message.key() == key]
        return json.loads(stored[-1].value())["topic_id"] if stored else None

    with (
        kafka_28(tmp_path, {PROTOCOL: "2.7"}) as broker,
        System(Services(broker.bootstrap, services.database), tmp_path) as system,
    ):
        orders = system.topic("orders", partitions=1)
        produce(system, orders, range(10))  # history, which the connector skips
        system.write(project({"orders": ("inbound", {"topic": orders}, ["ship"])}))
        node = system.start()
        send(10)
        wait_until(lambda: stored_id() == ZERO_ID, "a position under the zero id")

        broker.properties[PROTOCOL] = "2.8"
        broker.start()
        wait_until(lambda: "given the topic" in node.log or stored_id() != ZERO_ID, "an id")
        send(15)
        wait_until(lambda: stored_id() != ZERO_ID, "a position under the real id")

        assert node.stop() == 0
        system.start()
        send(20)


@pytest.fixture(scope="module")
def demanding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kafka")
    with kafka_28(folder, {"transaction.state.log.min.isr": "2"}) as broker:
        yield broker


def test_a_minimum_of_replicas_that_cannot_be_met_is_named(demanding, services, tmp_path):
    with System(Services(demanding.bootstrap, services.database), tmp_path) as system:
        results = system.settings.topic("results")
        config = topics.topic_config(system.settings, "results") | {"min.insync.replicas": "2"}
        system.admin.create_topics([NewTopic(results, 2, config=config)])[results].result()
        node = system.start("scheduler", wait=False)
        for topic in ("__transaction_state", results):
            cause = f"{topic} [0] has 1 of 1 replica in sync, and min.insync.replicas=2"
            wait_until(lambda cause=cause: cause in node.log, cause)

        entry = ConfigEntry("min.insync.replicas", "1", incremental_operation=AlterConfigOpType.SET)
        advised = ConfigResource("topic", "__transaction_state", incremental_configs=[entry])
        system.admin.incremental_alter_configs([advised])[advised].result()
        node.wait_ready()
