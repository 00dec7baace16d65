"""Steady load under a short retention: do memory and storage level off? One JSON line, last.

A series is level if its peak in the last quarter is within a tolerance of its peak in the quarter
before. One that had grown steadily from nothing would be 33% higher. Peaks, because vacuuming and
compaction make a sawtooth, whose mean depends on where the quarter cuts it.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress

import psycopg
from support.waiting import wait_until

from benchmarks.steady import Feed, add_agent, fresh_system
from benchmarks.workload import pss_mib

MIB = 2**20
RETENTION_SECONDS = 30
SAMPLE_SECONDS = 5
TOLERANCE = {"memory": 0.05, "storage": 0.10, "server_memory": 0.05}
# The servers slowly fill the heap and the buffers that they are given, so they are only reported.
JUDGED = ("memory", "storage")
PROCESSES = ("router,scheduler", "worker", "health,api")
# Compaction holds a segment twice for a second, which only some samples would happen to see.
IN_PASSING = (".cleaned", ".swap", ".deleted")
# A broker looks for expired segments every five minutes, and compacts its own topics only when a
# segment is full. Either would hide the trend.
BROKER = {
    "log.retention.check.interval.ms": "10000",
    "log.segment.delete.delay.ms": "1000",
    "offsets.topic.segment.bytes": str(MIB),
    "transaction.state.log.segment.bytes": str(MIB),
}

PROJECT = {
    "tools/jobs.py": """
        from keylane import tool

        @tool(idempotent=True)
        async def work(payload: dict):
            return "x" * 70_000 if payload["n"] % 100 == 1 else payload["n"]  # an artifact

        async def step(n: int):
            return n
    """,
    "workflows/jobs.py": """
        from tools.jobs import step

        async def steps(run, payload):
            await run.call(step, payload["n"])
            await run.sleep(0.2)
            return await run.call(step, payload["n"] + 1)
    """,
}
SCHEMA_BYTES = """
    select sum(pg_total_relation_size(c.oid))::bigint
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where n.nspname = %s and c.relkind = 'r'
"""


def disk_mib(*folders):
    """Blocks in use, since Kafka's indexes are sparse files."""
    blocks = 0
    for folder in folders:
        for parent, _, files in os.walk(folder):
            for name in [".", *(each for each in files if not each.endswith(IN_PASSING))]:
                with suppress(FileNotFoundError):
                    blocks += os.stat(os.path.join(parent, name)).st_blocks
    return blocks * 512 / MIB


def sample(system, embedded):
    data = embedded.broker.folder / "data"
    with psycopg.connect(embedded.database) as db:
        [tables] = db.execute(SCHEMA_BYTES, [f"keylane_{system.environment}"]).fetchone()
    assert all(node.running for node in system.nodes)
    nodes = zip(PROCESSES, system.nodes, strict=True)
    return {
        **{("memory", roles): pss_mib([node.pid]) for roles, node in nodes},
        ("server_memory", "kafka"): pss_mib([embedded.broker.pid]),
        ("server_memory", "postgres"): pss_mib([embedded.postgres.pid]),
        ("storage", "postgres"): tables / MIB,
        ("storage", "kafka"): disk_mib(*data.glob("keylane.*")),
        ("storage", "kafka_own_topics"): disk_mib(*data.glob("__*")),
        ("storage", "artifacts"): disk_mib(system.folder / "artifacts"),
    }


def trend(values, tolerance):
    size = len(values) / 4
    quarters = [max(values[round(size * n) : round(size * (n + 1))]) for n in range(4)]
    return {
        "quarter_peaks_mib": [round(peak, 1) for peak in quarters],
        "level": quarters[3] <= quarters[2] * (1 + tolerance),
    }


def soak(minutes, rate):
    env = {"KEYLANE_RETENTION_DAYS": RETENTION_SECONDS / 86400}
    with fresh_system(env, kafka_properties=BROKER, kafka_heap="256m") as (system, embedded):
        system.write(PROJECT)
        brief = {"slots": 500, "topic_config": {"retention.ms": "30000", "segment.ms": "30000"}}
        plain = add_agent(system, "plain", **brief, type="tool", tool_name="jobs.work")
        steps = add_agent(system, "steps", **brief, type="workflow", workflow="jobs.steps")
        nodes = [system.start(*roles.split(","), wait=False) for roles in PROCESSES]
        for node in nodes:
            node.wait_ready()

        def event(n):
            # Keys keep changing, so whatever is kept for each key would show.
            return plain if n % 4 else steps, {"key": f"k{n // 8}", "n": n}

        def completed():
            return int(nodes[0].metrics().value("keylane_runs_total", outcome="completed"))

        samples, end = [], time.monotonic() + minutes * 60
        with Feed(system, rate, event, gap=1) as feed:
            while time.monotonic() < end:
                time.sleep(SAMPLE_SECONDS)
                samples.append(sample(system, embedded))
                shown = (f"{'.'.join(name)}={mib:.1f}" for name, mib in samples[-1].items())
                print(feed.sent, *shown, file=sys.stderr, flush=True)
        wait_until(lambda: completed() == feed.sent, f"{feed.sent} runs to complete")

    report = {kind: {} for kind in TOLERANCE}
    for kind, name in samples[0]:
        report[kind][name] = trend([each[kind, name] for each in samples], TOLERANCE[kind])
    level = all(series["level"] for kind in JUDGED for series in report[kind].values())
    setup = {"minutes": minutes, "events": feed.sent, "retention_s": RETENTION_SECONDS}
    return {"benchmark": "soak", **setup, "level": level, **report}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=100, help="events a second")
    report = soak(**vars(parser.parse_args()))
    print(json.dumps(report))
    return 0 if report["level"] else 1


if __name__ == "__main__":
    sys.exit(main())
