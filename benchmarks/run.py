"""Measures Keylane on one workload, as shipped, and prints one JSON line last."""

import argparse
import io
import json
import os
import platform
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fastavro
from confluent_kafka import Producer
from formats.registry import Registry
from support import commits
from support.nodes import KEYLANE
from support.waiting import wait_until

from benchmarks import steady, workload

# What a user may choose: the processes, each with its roles, and `max_concurrent_runs`.
SETTINGS = {
    "spread": {"processes": "router,scheduler worker health,api", "slots": 1000},
    "steps": {"processes": "router,scheduler worker worker health,api", "slots": 1000},
    "hot": {"processes": "router,scheduler worker health,api", "slots": 1},
    "latency": {"processes": "router,scheduler worker health,api", "slots": 100},
}
EVENT_SCHEMA = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "key", "type": "string"},
        {"name": "seq", "type": "long"},
        {"name": "sent_ns", "type": "long"},
        {"name": "pad", "type": "string"},
    ],
}
MOST_VERDICT_LAG = 5  # seconds

TOOLS = """
    from benchmarks import workload

    async def handle(payload):
        workload.record(payload, workload.now())

    async def step():
        pass
"""
WORKFLOWS = """
    from benchmarks import workload
    from tools.bench import step

    async def handle(run, payload):
        start_ns = workload.now()
        for _ in range({steps}):
            await run.call(step)
        workload.record(payload, start_ns)
"""


@contextmanager
def fresh_system():
    """A new broker and database, both with fsync, and Keylane's default settings."""
    with steady.fresh_system() as (system, own):
        system.write({"benchmarks/workload.py": Path(workload.__file__).read_bytes()})
        system.handler_logs = system.env[workload.LOG_DIR_VARIABLE] = system.folder / "logs"
        system.handler_logs.mkdir()
        system.server_pids = [server.pid for server in own.servers]
        yield system


def avro_encoder(registry):
    """With no serializer around fastavro: the sender shares the cores that are measured."""
    frame = b"\0" + registry.register("events-value", EVENT_SCHEMA).to_bytes(4)
    schema = fastavro.parse_schema(EVENT_SCHEMA)

    def encode(event):
        body = io.BytesIO()
        fastavro.schemaless_writer(body, schema, event)
        return frame + body.getvalue()

    return encode


def add_agent(
    system, name, slots, steps=0, on_conflict="queue", tool="bench.handle", registry=None
):
    """Writes an agent with a source topic of its own, and returns a `send` for it.

    With a `registry`, the topic is in Avro.
    """
    system.write({"tools/bench.py": TOOLS, "workflows/bench.py": WORKFLOWS.format(steps=steps)})
    kind = {"type": "tool", "tool_name": tool}
    if steps:
        kind = {"type": "workflow", "workflow": "bench.handle"}
    rule = {"key": "key", "on_conflict": on_conflict}
    encode, format = (avro_encoder(registry), "avro") if registry else (workload.encode, None)
    topic = steady.add_agent(
        system, name, slots=slots, partitions=1, format=format, concurrency=rule, **kind
    )
    producer = Producer(
        {
            "bootstrap.servers": system.services.kafka,
            "enable.idempotence": True,
            "socket.nagle.disable": True,
            "queue.buffering.max.messages": 0,
            "log_level": 0,
        }
    )
    producer.list_topics(topic, timeout=30)

    def send(pairs):
        for key, seq in pairs:
            producer.produce(topic, encode(workload.event(key, seq)), key)
        if producer.flush(120):
            raise RuntimeError("Kafka did not take every event")

    return send


def start(system, processes):
    nodes = [system.start(*roles.split(","), wait=False) for roles in processes.split()]
    return [node.wait_ready() for node in nodes]


def kept_up(system, count):
    """Every run has one result and its final verdict. How late was the last verdict?"""
    results = system.results(count, timeout=120)
    completed = {result["run_id"] for result in results if result["status"] == "completed"}
    if not len(results) == len(completed) == count:
        return {"ok": False, "violations": {"results": len(results), "completed": len(completed)}}

    def final():
        latest = {message.key(): message for message in system.messages("verdicts")}
        ended = [m for m in latest.values() if json.loads(m.value())["verdict"] == "unverified"]
        return len(ended) == count and ended

    # By the record's timestamp: a verdict's own `at` is the time of the run's last receipt.
    written = max(message.timestamp()[1] for message in wait_until(final)) / 1000
    last_end = max(run.end_ns for run in workload.read_runs(system.handler_logs))
    lag = written - (time.time() - (workload.now() - last_end) / 1e9)
    return {"ok": lag <= MOST_VERDICT_LAG, "verdict_lag_s": round(lag, 2)}


def measure(spec, commit, processes, slots, format="json"):
    command = commits.command_of(commit) if commit else KEYLANE
    with ExitStack() as servers, fresh_system() as system:
        system.command = command
        registry = servers.enter_context(Registry()) if format == "avro" else None
        system.env |= registry.variables if registry else {}
        send = add_agent(system, "bench", slots, spec.steps, registry=registry)
        pids = [*system.server_pids, *(node.pid for node in start(system, processes))]
        outcome = workload.measure(spec, send, system.handler_logs, pids)
        if outcome["ok"]:
            outcome |= kept_up(system, spec.warmup + spec.events)
        if not outcome["ok"]:
            print(system.logs(), file=sys.stderr)
        return outcome


def machine():
    cpus = len(os.sched_getaffinity(0))
    return {"arch": platform.machine(), "cpus": cpus, "python": platform.python_version()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workload.WORKLOADS)
    parser.add_argument("--processes", help="such as 'router,scheduler worker health,api'")
    parser.add_argument("--slots", type=int, help="the agent's max_concurrent_runs")
    parser.add_argument("--commit", help="measure this commit in place of the working tree")
    parser.add_argument("--format", choices=("json", "avro"), default="json", help="the events'")
    workload.add_scale_option(parser)
    arguments = parser.parse_args()
    spec = workload.WORKLOADS[arguments.workload].scaled(arguments.scale)
    settings = {
        name: getattr(arguments, name) or chosen for name, chosen in SETTINGS[spec.name].items()
    }
    outcome = measure(spec, arguments.commit, format=arguments.format, **settings)
    outcome["format"] = arguments.format
    if arguments.commit:
        outcome["commit"] = arguments.commit
    print(workload.result_line("keylane", spec, outcome, settings=settings, machine=machine()))
    return 0 if outcome["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
