"""Creating and checking Keylane's topics, and the clients' settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import NewPartitions, NewTopic
from support.waiting import wait_until

from keylane.errors import KeylaneError, UsageError
from keylane.streams import clients, topics
from keylane.streams.output import key_hash


def create(system, name, **config):
    topic = system.settings.topic(name)
    config = topics.topic_config(system.settings, name) | config
    system.admin.create_topics([NewTopic(topic, 2, config=config)])[topic].result()


def test_nodes_that_start_together_agree_on_the_partition_count(system):
    system.env["KEYLANE_PARTITIONS"] = None
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(topics.ensure_topics, [system.settings] * 3)) == [1, 1, 1]


def test_keys_go_to_the_partition_that_their_hash_names(system):
    system.env["KEYLANE_PARTITIONS"] = "6"
    topics.ensure_topics(system.settings)
    keys = [bytes(range(200 - size, 200)) for size in range(1, 41)]
    producer = clients.producer(system.settings)
    for key in keys:
        producer.produce(system.settings.topic("health"), b"", key)
    assert producer.flush(30) == 0
    read = clients.read_to_end(system.settings, system.settings.topic("health"))
    assert {m.key(): m.partition() for m in read} == {key: key_hash(key) % 6 for key in keys}
    assert list(clients.read_to_end(system.settings, system.settings.topic("absent"))) == []


def test_a_changed_partition_count_is_refused(system):
    topics.ensure_topics(system.settings)
    with pytest.raises(UsageError, match=r"KEYLANE_PARTITIONS is 3, but .* have 2"):
        topics.ensure_topics(system.settings.model_copy(update={"partitions": 3}))

    commands = system.settings.topic("commands")
    system.admin.create_partitions([NewPartitions(commands, 3)])[commands].result()
    wait_until(lambda: len(clients.partitions_of(system.admin, commands)) == 3)
    with pytest.raises(KeylaneError, match="changed partition count"):
        topics.ensure_topics(system.settings)


def test_topics_that_would_lose_records_are_refused(system):
    create(system, "lanes", **{"cleanup.policy": "compact,delete"})
    create(system, "commands", **{"retention.ms": "604800000"})
    with pytest.raises(KeylaneError) as refusal:
        topics.ensure_topics(system.settings)
    assert "commands has retention.ms=604800000" in str(refusal.value)
    assert "lanes has cleanup.policy=compact,delete" in str(refusal.value)


def test_topics_as_the_first_release_made_them_are_left_as_they_are(system):
    create(system, "commands", **{"max.message.bytes": "8388704"})
    topics.ensure_topics(system.settings)
    assert topics.event_limit(system.settings) == topics.DEFAULT_EVENT_LIMIT
    assert topics.record_limit(system.admin, system.settings.topic("commands")) == 8388704


def test_a_source_with_a_higher_limit_raises_keylanes(system):
    topics.ensure_topics(system.settings)
    large = system.topic("large", config={"max.message.bytes": "9000000"})
    assert topics.event_limit(system.settings, ["absent"]) == topics.DEFAULT_EVENT_LIMIT
    assert topics.event_limit(system.settings, [large]) == 9_000_000
    for name in ("commands", "dispatch", "dead-letters"):
        topic = system.settings.topic(name)
        wait_until(lambda topic=topic: topics.record_limit(system.admin, topic) >= 18_000_000)


@pytest.mark.parametrize("name", ["KEYLANE_KAFKA_SASL_USRNAME", "KEYLANE_KAFKA_SECURITY_PROTOCOL"])
def test_a_bad_client_property_names_its_variable(system, name):
    system.env[name] = "nonsense"
    with pytest.raises(UsageError, match=f"^{name}: "):
        clients.producer(system.settings)
