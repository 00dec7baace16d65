"""One broker with Kafka's own defaults, which are meant for three."""

from support.services import Services
from support.system import System
from support.waiting import wait_until

from keylane.local.kafka import Kafka
from keylane.streams import replication, topics


def test_a_lone_broker_with_the_default_replication_is_named_as_the_cause(services, tmp_path):
    broker = Kafka(tmp_path / "kafka")
    for key in ("transaction.state.log.replication.factor", "offsets.topic.replication.factor"):
        del broker.properties[key]
    broker.start()
    try:
        with System(Services(broker.bootstrap, services.database), tmp_path) as system:
            node = system.start("scheduler", wait=False)
            replay = system.cli("dead-letters", "replay", "--all")
            assert "transaction.state.log.replication.factor=3" in replay.stderr
            wait_until(lambda: "offsets.topic.replication.factor=3" in node.log, "the cause")
            assert "on 1 broker: it has transaction.state.log.replication.factor=3" in node.log
            assert node.get("/readyz")[0] == 503
    finally:
        broker.kill()


def test_a_sound_cluster_is_not_blamed(system):
    topics.ensure_topics(system.settings)
    assert list(replication.shortfalls(system.settings)) == []
