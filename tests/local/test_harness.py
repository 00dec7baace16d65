"""The suite's own readers must see what a careful consumer sees, or other tests prove nothing."""

from confluent_kafka import Producer


def test_readers_see_committed_records_only(system):
    topic = system.topic("orders", partitions=1)
    producer = Producer({"bootstrap.servers": system.services.kafka, "transactional.id": topic})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, b'"aborted"')
    producer.flush(60)
    producer.abort_transaction(60)

    system.produce(topic, [{"id": 1}, None, {"id": 2}], key="k", headers={"h": "v"})

    assert system.read(topic, 2) == [{"id": 1}, {"id": 2}]
    assert [(m.key(), m.headers()) for m in system.messages(topic)] == [(b"k", [("h", b"v")])] * 3
