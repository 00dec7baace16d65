"""A parent's time with ten times the children: it fails if that is over twelve times as long.

PYTHONPATH=tests python -m benchmarks.children [SHAPE ...] [--children N] [--loop N] [--workers N]
"""

import argparse
import json
import sys
import time
from collections import Counter
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from support.flows import flow
from support.services import provide_services
from support.system import LONG_LEASE
from support.world import World

from keylane.clock import SECOND
from keylane.journal.entries import decode_journal
from keylane.journal.record import Record
from keylane.store.sql import SQL

MOST = 12
PATIENCE = 3600
SMALL_RUNS = 3  # their median counts: noise is a larger part of a short run

PARENT = """
    from tools.script import log

    async def flow(run, payload):
        log("replay", payload)
        shape, items = payload["shape"], range(payload["children"])
        room = asyncio.Semaphore(50)

        def child(item):
            given = {"id": payload["id"], "key": f"{payload['id']}-{item}", "item": item}
            return run.agent("slow" if shape == "trickle" else "quick", given | {"pad": "x" * 200})

        async def bounded(item):
            async with room:
                return await child(item)

        if shape == "loop":
            return [await child(item) for item in items]
        return await asyncio.gather(*map(bounded if shape == "bounded" else child, items))
"""
CHILDREN = """
    import asyncio, os

    async def quick(payload):
        with open(f"{os.environ['WORLD']}/{payload['id']}.calls", "a") as file:
            file.write(f"{payload['item']}\\n")
        return {"item": payload["item"], "pad": payload["pad"]}

    async def slow(payload):
        await asyncio.sleep(0.01 + payload["item"] % 7 * 0.01)
        return await quick(payload)
"""
SHAPES = "gather", "bounded", "trickle", "loop"


def cpu_seconds(nodes):
    processes = [psutil.Process(node.worker_pid) for node in nodes]
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def measure(world, workers, shape, children):
    """From the parent's start to its end, by the times in its record."""
    cpu = cpu_seconds(workers)
    sent = world.send("parent", shape=shape, children=children)
    query = "select status, ended_at - started_at from ended where run_id = %s"
    deadline = time.monotonic() + PATIENCE
    while not (ended := world.db.execute(query, [sent.run_id]).fetchone()):
        assert time.monotonic() < deadline, f"the parent of {children} has not ended"
        time.sleep(0.2)
    cpu = cpu_seconds(workers) - cpu
    assert ended[0] == "completed", sent.show()["error"]
    calls = (world.world / f"{sent.payload['id']}.calls").read_text().split()
    assert Counter(map(int, calls)) == Counter(range(children)), "a child did not run just once"
    assert output_of(world, sent) == [{"item": n, "pad": "x" * 200} for n in range(children)]
    query = "select sum(octet_length(body)) from journal where run_id = %s"
    [size] = world.db.execute(query, [sent.run_id]).fetchone()
    return {
        "children": children,
        "seconds": round(ended[1] / SECOND, 2),
        "worker_cpu_seconds": round(cpu, 2),
        "replays": len(sent.log("replay")),
        "journal_mb": round(size / 1e6, 1),
    }


def output_of(world, sent):
    rows = world.db.execute(SQL["read_journal"], {"run_id": sent.run_id})
    output = Record(decode_journal(body for (body,) in rows)).ended.output
    stored = world.artifacts.read_bytes(output.artifact) if output.artifact else output.json
    return json.loads(bytes(stored))


def compare(world, workers, shape, children):
    few = [measure(world, workers, shape, children // 10) for _ in range(SMALL_RUNS)]
    middle = median(each["seconds"] for each in few)
    small = next(each for each in few if each["seconds"] == middle)
    large = measure(world, workers, shape, children)
    ratio = round(large["seconds"] / small["seconds"], 1)
    return {"shape": shape, "ratio": ratio, "small": small, "large": large}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--children", type=int, default=10_000)
    parser.add_argument("--loop", type=int, default=1000, help="children, for that shape")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"no shape is named {unknown.pop()}")
    ratios = []
    with (
        provide_services() as services,
        TemporaryDirectory() as folder,
        World(services, folder, LONG_LEASE) as world,
    ):
        world.write(flow("parent", PARENT) | {"tools/children.py": CHILDREN})
        world.agent("quick", "", tool_name="children.quick", max_concurrent_runs=100)
        world.agent("slow", "", tool_name="children.slow", max_concurrent_runs=10)
        workers = [world.start(), *(world.start("worker") for _ in range(options.workers - 1))]
        measure(world, workers, "gather", 200)  # connections, plans and imports
        for shape in options.shapes or SHAPES:
            children = options.loop if shape == "loop" else options.children
            print(json.dumps(found := compare(world, workers, shape, children)), flush=True)
            ratios.append(found["ratio"])
    if max(ratios) > MOST:
        sys.exit(f"ten times the children took {max(ratios)} times as long, and {MOST} is the most")


if __name__ == "__main__":
    main()
