"""The scheduler's memory with 1,000,000 waiting runs of 1 KB, and its return after kill -9."""

import argparse
import json
import time
from pathlib import Path

from confluent_kafka import Producer
from support.waiting import wait_until

from benchmarks.run import add_agent, fresh_system, machine
from keylane.streams import clients

PATIENCE = 900


def peak_mb(pid):
    fields = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return round(int(fields["VmHWM"].split()[0]) * 1024 / 1e6)


def produce(system, keys):
    producer = Producer(
        {"bootstrap.servers": system.services.kafka, "linger.ms": 50, "log_level": 0}
    )
    for number, key in enumerate(keys, 1):
        event = f'{{"key":"{key:07d}","pad":"{"x" * 998}"}}'
        producer.produce(f"bench-{system.environment}", event)
        if number % 50_000 == 0:
            producer.flush(PATIENCE)
    if producer.flush(PATIENCE):
        raise RuntimeError("Kafka did not take every event")


def measure(runs, keys):
    """No worker is up, so every run waits."""
    with fresh_system() as system:
        add_agent(system, "bench", slots=1)
        system.start("router")
        scheduler = system.start("scheduler")
        produce(system, (number % keys for number in range(runs)))

        admin, topic = clients.admin(system.settings), system.settings.topic("dispatch")
        partitions = clients.partitions_of(admin, topic)

        def dispatched():
            return sum(clients.stable_offsets(admin, partitions).values())

        def drained():
            time.sleep(1)
            before = dispatched()
            return before >= runs and not time.sleep(2) and dispatched() == before

        wait_until(drained, what="the backlog to be admitted", timeout=PATIENCE)
        filled, before = peak_mb(scheduler.pid), dispatched()

        scheduler.kill()
        killed = time.monotonic()
        successor = system.start("scheduler", wait=False)
        produce(system, [0])
        wait_until(lambda: dispatched() > before, what="the next event", timeout=PATIENCE)
        return {
            "keys": keys,
            "peak_mb": filled,
            "back_after_kill_s": round(time.monotonic() - killed, 1),
            "restored_peak_mb": peak_mb(successor.pid),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    runs = parser.parse_args().runs
    shapes = [measure(runs, keys) for keys in (1, runs)]
    print(
        json.dumps({"benchmark": "backlog", "runs": runs, "shapes": shapes, "machine": machine()})
    )


if __name__ == "__main__":
    main()
