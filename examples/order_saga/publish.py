"""Stands for the shop and the payment provider: `python publish.py TOPIC JSON`."""

import sys

from confluent_kafka import Producer

from keylane.settings import load_settings

_, topic, record = sys.argv
errors: list[object] = []
producer = Producer({**load_settings().kafka_client(), "message.timeout.ms": 30_000})
producer.produce(topic, record.encode(), on_delivery=lambda error, _: errors.append(error))
producer.flush()
sys.exit(errors[0] and str(errors[0]))
