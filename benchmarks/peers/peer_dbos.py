"""DBOS: a partitioned queue that runs one workflow per key at a time."""

import json
import os
import signal
import sys
from pathlib import Path

import support
import workload

PACKAGES = ["dbos==3.9.0", "psycopg[binary]==3.3.11"]
DURABLE_STEPS = True
SETTINGS = {
    "spread": {"workers": 2, "threads": 4, "polling_s": 0.01, "batch": 100},
    "steps": {"workers": 2, "threads": 4, "polling_s": 0.1, "batch": 100},
    "hot": {"workers": 1, "threads": 4, "polling_s": 0.001, "batch": 100},
    "latency": {"workers": 1, "threads": 4, "polling_s": 0.001, "batch": 1},
}

# DBOS's SQL entry point costs the sender far less CPU than DBOSClient does. Workflows
# created in the same millisecond are dequeued in ID order, so IDs must sort like seq.
ENQUEUE = """
SELECT dbos.enqueue_workflow(
    workflow_name => 'handle', queue_name => 'events', positional_args => ARRAY[event],
    queue_partition_key => event->>'key',
    workflow_id => (event->>'key') || '-' || lpad(event->>'seq', 9, '0'))
FROM json_array_elements(%s::json) AS event
"""


def worker(name, steps, settings):
    from dbos import DBOS

    DBOS(
        config={
            "name": "peerbench",
            "system_database_url": os.environ["PEERBENCH_DATABASE"],
            "application_version": "1",
            "executor_id": name,
            "max_executor_threads": settings["threads"],
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )

    @DBOS.step()
    def step():
        pass

    @DBOS.workflow(name="handle")
    def handle(event):
        start_ns = workload.now()
        for _ in range(steps):
            step()
        workload.record(event, start_ns)

    DBOS.launch()
    DBOS.register_queue(
        "events", partition_concurrency=1, polling_interval_sec=settings["polling_s"]
    )
    Path(f"{name}.ready").touch()
    signal.pause()


def start(bench, spec):
    import psycopg

    settings = SETTINGS[spec.name]
    url, version = support.postgres(bench)
    for i in range(settings["workers"]):  # one at a time: the first creates the schema
        name = f"worker{i}"
        arguments = json.dumps([name, spec.steps, settings])
        bench.spawn([sys.executable, __file__, arguments], env={"PEERBENCH_DATABASE": url})
        bench.wait_for(name, (bench.dir / f"{name}.ready").exists)
    connection = bench.enter_context(psycopg.connect(url, autocommit=True))

    def send(pairs):
        for i in range(0, len(pairs), settings["batch"]):
            events = [workload.event(*pair) for pair in pairs[i : i + settings["batch"]]]
            connection.execute(ENQUEUE, [workload.encode(events)])

    return send, {**settings, "postgresql": version}


if __name__ == "__main__":
    worker(*json.loads(sys.argv[1]))
