"""A producer that another has fenced."""

import pytest
from confluent_kafka import KafkaException

from keylane.streams import clients


def test_being_fenced_with_records_on_their_way_is_a_kafka_error(system):
    topic, errors = system.topic("out", partitions=1), []

    def producer():
        made = clients.producer(
            system.settings,
            transactional_id=topic,
            on_delivery=lambda error, _: errors.append(error),
            delivery_report_only_error=True,
        )
        made.init_transactions(30)
        return made

    for _ in range(5):
        fenced = producer()
        fenced.begin_transaction()
        fenced.produce(topic, b"first")
        assert fenced.flush(30) == 0
        producer()
        with pytest.raises(KafkaException, match="FENCED"):
            for _ in range(500):
                fenced.produce(topic, b"late")
            fenced.list_topics(topic, 30)  # the answer comes with no callback served
            fenced.list_topics(topic, 30)
            fenced.flush(30)
            fenced.commit_transaction(30)
