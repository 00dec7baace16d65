"""The aggregator's speed on one core, and how soon a passed deadline changes a verdict.

PYTHONPATH=tests python -m benchmarks.aggregator [RUNS]
"""

import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from tempfile import TemporaryDirectory

from confluent_kafka import TopicPartition
from support.services import provide_services
from support.system import System

from benchmarks import steady
from keylane.ids import new_run_id
from keylane.receipts import Receipts
from keylane.streams import clients
from keylane.streams.topics import ensure_topics

RUNS = 100_000
DEADLINES = 50


def simple_run(run, number):
    """The seven receipts that the runtime sends for one tool call with a check."""
    operation = f"{run.run_id}-1"
    run.queued()
    run.running(expects=["shop.shipped"], stuck_after=3600)
    run.effect(operation, "shop.ship", "attempted")
    run.effect(operation, "shop.ship", "verified", "returned")
    run.progress("shop.ship", f"{number:016x}")
    run.deliverable("shop.shipped", passed=True)
    run.completed()
    return 7


def fill_backlog(settings, runs):
    sent = 0
    with Receipts(settings) as receipts:
        for number in range(runs):
            sent += simple_run(receipts.run("ship", new_run_id()), number)
            if number % 5000 == 0:
                receipts.flush(60)
    return sent


def measure_rate(system, runs):
    """From the first verdict committed to the last, with the whole process on one core."""
    sent = fill_backlog(system.settings, runs)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    node = system.start("health", wait=False)
    os.sched_setaffinity(0, cores)

    def sample(beyond):
        while (
            done := node.metrics().value("keylane_verdicts", verdict="healthy_complete")
        ) <= beyond:
            assert node.running, node.log
            time.sleep(0.1)
        return done, time.monotonic(), steady.cpu_seconds([node.pid])

    first, last = sample(0), sample(runs - 1)
    done, seconds, cpu = (end - start for start, end in zip(first, last, strict=True))
    if not done:
        sys.exit("Too few runs to time.")
    receipts = done * sent / runs
    return {
        "receipts": sent,
        "receipts_per_s": round(receipts / seconds),
        "cpu_us_per_receipt": round(cpu / receipts * 1e6, 2),
    }


def measure_delay(system):
    """From a run's deadline until a consumer of committed records has its `stuck` verdict."""
    settings = system.settings
    admin = clients.admin(settings)
    ends = clients.end_offsets(admin, clients.partitions_of(admin, settings.topic("verdicts")))
    reader = clients.consumer(settings, settings.topic("benchmark"))
    reader.assign([TopicPartition(*partition, end) for partition, end in ends.items()])
    start = datetime.now(UTC) + timedelta(seconds=3)
    deadlines = {f"late-{n}": start + timedelta(seconds=n * 0.107) for n in range(DEADLINES)}
    with Receipts(settings) as receipts:
        for run_id, deadline in deadlines.items():
            receipts.run("ship", run_id).running(deadline=deadline)
    delays, give_up = [], time.monotonic() + 60
    while len(delays) < DEADLINES:
        assert time.monotonic() < give_up, f"only {len(delays)} verdicts changed"
        if (message := reader.poll(1)) and not message.error():
            record = json.loads(message.value())
            if record["verdict"] == "stuck":
                delays.append((datetime.now(UTC) - deadlines[record["run_id"]]).total_seconds())
    reader.close()
    return {
        "deadline_to_verdict_median_s": round(sorted(delays)[DEADLINES // 2], 3),
        "deadline_to_verdict_max_s": round(max(delays), 3),
    }


def main(runs):
    with (
        provide_services() as services,
        TemporaryDirectory() as folder,
        System(
            services, folder, {"KEYLANE_PARTITIONS": None, "KEYLANE_LEASE_SECONDS": None}
        ) as system,
    ):
        ensure_topics(system.settings)
        result = {"workload": "aggregator"} | measure_rate(system, runs) | measure_delay(system)
    print(json.dumps(result))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else RUNS)
