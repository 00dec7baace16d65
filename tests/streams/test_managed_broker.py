"""A real broker with a policy that refuses topic settings, as managed services do."""

import re
import subprocess
from pathlib import Path

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic, ResourceType
from support.services import Services
from support.system import System

from keylane.errors import KeylaneError
from keylane.local.files import cache_folder
from keylane.local.jars import kafka_jars
from keylane.local.kafka import Kafka
from keylane.local.programs import FETCHED_JAVA, _from_conda_forge, find_java
from keylane.streams import topics

MIB = 2**20
MANUAL = Path(__file__).parents[2].joinpath("docs/topics.md").read_text()


class ManagedKafka(Kafka):
    def _jars(self):
        return [*super()._jars(), self.folder.parent]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("managed")
    [api] = (jar for jar in kafka_jars() if jar.name.startswith("kafka-clients"))
    javac = find_java().resolve().with_name("javac")
    if not javac.exists():
        javac = _from_conda_forge("openjdk", FETCHED_JAVA, cache_folder()) / "lib/jvm/bin/javac"
    source = Path(__file__).with_name("Managed.java")
    subprocess.run([javac, "--release=17", "-cp", api, "-d", folder, source], check=True)
    properties = {
        "create.topic.policy.class.name": "Managed",
        "alter.config.policy.class.name": "Managed",
        "message.max.bytes": "2097164",  # Confluent Cloud's default
    }
    broker = ManagedKafka(folder / "kafka", properties=properties)
    broker.start()
    yield broker
    broker.kill()


@pytest.fixture
def system(request, broker, services, tmp_path):
    with System(Services(broker.bootstrap, services.database), tmp_path) as system:
        system.environment += f"-{getattr(request, 'param', 'cloud')}"
        system.env |= {"KEYLANE_ENVIRONMENT": system.environment, "KEYLANE_PARTITIONS": None}
        yield system


def config_of(system, name):
    resource = ConfigResource(ResourceType.TOPIC, system.settings.topic(name))
    [answer] = system.admin.describe_configs([resource]).values()
    return {name: entry.value for name, entry in answer.result().items()}


@pytest.mark.parametrize("system", ["cloud", "serverless"], indirect=True)
def test_a_node_starts_with_default_settings_beside_a_source_that_allows_8_mib(system):
    source = system.topic("orders", 1, {"max.message.bytes": 8 * MIB})
    system.write(
        {
            "agents/size.yaml": "{name: size, description: d, type: tool, tool_name: size.of}",
            "tools/size.py": "def of(payload): return len(payload['message'])",
            "connectors/in.yaml": f"""{{type: kafka, mode: inbound, agents: [size],
                config: {{topic: {source}, auto_offset_reset: earliest}}}}""",
        }
    )
    largest, too_large, nearly_8_mib = 4 * MIB - 2, 6 * MIB, 8 * MIB - 200
    system.produce(source, ["x" * size for size in (largest, too_large, nearly_8_mib, 1)])
    node = system.start("router", "scheduler", "worker")

    assert sorted(result["output"] for result in system.results(2)) == [1, largest]
    whole, cut = system.messages("dead-letters", 2)
    assert b"the limit is 4,194,304" in dict(whole.headers())["keylane-reason"]
    assert len(whole.value()) == too_large + 2
    assert "keylane-truncated" in dict(cut.headers())
    assert "larger than Keylane's topics can carry" in node.log


def test_segments_are_as_small_as_the_service_allows(system):
    topics.ensure_topics(system.settings)
    lanes = config_of(system, "lanes")
    assert (lanes["segment.bytes"], lanes["segment.ms"]) == ("52428800", "14400000")
    assert lanes["delete.retention.ms"] == "3600000"


@pytest.mark.parametrize("system", ["dedicated"], indirect=True)
def test_a_higher_cap_is_used(system):
    topics.ensure_topics(system.settings)
    source = system.topic("orders", 1, {"max.message.bytes": 8 * MIB})
    assert topics.event_limit(system.settings, [source]) == 8 * MIB


@pytest.mark.parametrize("system", ["tiny"], indirect=True)
def test_a_cap_that_leaves_no_room_for_an_event_is_named(system):
    with pytest.raises(KeylaneError, match=r"refuses to create .*max\.message\.bytes=8388608"):
        topics.ensure_topics(system.settings)


def test_the_service_accepts_the_values_in_the_manual(system):
    section = MANUAL.partition("## Creating the topics beforehand")[2].partition("\n## ")[0]
    config = dict(re.findall(r"`([a-z.]+)=(\w+)`", section))
    assert {"max.message.bytes", "segment.bytes", "segment.ms"} <= config.keys()
    name = system.settings.topic("lanes")
    system.admin.create_topics([NewTopic(name, 1, config=config)])[name].result()
