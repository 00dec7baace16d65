"""The least that `latency` could be: its two Kafka transactions, with no Keylane between them."""

import json
import multiprocessing
import statistics
import time

from benchmarks import steady, workload
from benchmarks.run import machine
from keylane.streams import clients

SPEC = workload.WORKLOADS["latency"]
# Each hop writes to as many topics as the router and the scheduler do. The first is read on.
HOPS = [("source", "commands", "positions"), ("commands", "dispatch", "health", "lanes")]


def reader(settings, topic):
    consumer = clients.consumer(settings, topic)
    consumer.subscribe([topic])
    return consumer


def hop(settings, source, *destinations):
    consumer = reader(settings, source)
    producer = clients.producer(settings, transactional_id=source)
    producer.init_transactions(30)
    while (message := consumer.poll()) is not None:
        batch = [message, *consumer.consume(100, 0)]
        producer.begin_transaction()
        for each in batch:
            for topic in destinations:
                producer.produce(topic, each.value())
        producer.commit_transaction(30)


def delays(system, topics):
    sender = clients.producer(system.settings)
    receiver = reader(system.settings, topics["dispatch"])
    for number in range(SPEC.warmup + SPEC.events):
        sent = time.monotonic()
        sender.produce(topics["source"], workload.encode(workload.event("key", number)))
        sender.flush()
        if receiver.poll(60) is None:
            raise TimeoutError("an event did not arrive")
        yield (time.monotonic() - sent) * 1000
        time.sleep(max(0, sent + 1 / SPEC.rate - time.monotonic()))
    receiver.close()


def main():
    with steady.fresh_system() as (system, _):
        topics = {name: system.topic(name, 1) for name in {*HOPS[0], *HOPS[1]}}
        spawn = multiprocessing.get_context("spawn").Process
        hops = [spawn(target=hop, args=(system.settings, *map(topics.get, each))) for each in HOPS]
        for each in hops:
            each.start()
        try:
            measured = list(delays(system, topics))[SPEC.warmup :]
        finally:
            for each in hops:
                each.kill()
    print(json.dumps({"p50_ms": round(statistics.median(measured), 2), "machine": machine()}))


if __name__ == "__main__":
    main()
