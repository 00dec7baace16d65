"""What durability costs a worker: suspended runs, long journals, large files and isolation.

PYTHONPATH=tests python -m benchmarks.durable [--suspended N] [--steps N] [--megabytes N]
"""

import argparse
import json
import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from support.flows import called, flow, signal
from support.services import provide_services
from support.waiting import wait_until
from support.world import World

from keylane.operations.agents import list_agents

MB = 1_000_000
PATIENCE = 1800

SUSPENDS = """
    async def flow(run, payload):
        await run.approval("Go on?", timeout=86400)
"""
STEPS = """
    async def flow(run, payload):
        for number in range(payload["steps"]):
            await run.call(step, number)
        for _ in range(3):
            await run.call(write, "waiting")
            await run.signal("go")
            await run.call(write, "resumed")

    async def step(number: int):
        return number
"""
CALLS = """
    import time

    async def flow(run, payload):
        times = [await run.call(clock) for _ in range(payload["calls"])]
        return [later - earlier for earlier, later in zip(times, times[1:])]

    def clock():
        return time.monotonic()
"""
PASSES_A_FILE = """
    async def flow(run, payload):
        file = await run.call(export, payload["path"])
        await run.sleep(1)
        return await run.call(measure, file)

    def export(path: str):
        return Path(path)

    def measure(file: Path):
        return file.stat().st_size
"""


def memory(worker, field):
    lines = Path(f"/proc/{worker.worker_pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / MB


def suspended(world, agent):
    return next(each.waiting for each in list_agents(world.db) if each.agent_name == agent)


def measure_artifact(world, worker, megabytes):
    """Stored, verified at a resume, and copied out for a second tool."""
    path, block = world.folder / "large", os.urandom(MB)
    with path.open("wb") as file:
        file.writelines(block for _ in range(megabytes))
    before = memory(worker, "VmRSS")
    world.send("file", path=str(path))
    [result] = world.results(1, timeout=PATIENCE)
    assert result["output"] == megabytes * MB, result
    path.unlink()
    return {"megabytes": megabytes, "peak_added_mb": round(memory(worker, "VmHWM") - before, 1)}


def measure_resume(world, worker, steps):
    """From the signal to the next call. The median of three."""
    process, samples = psutil.Process(worker.worker_pid), []
    began = time.monotonic()
    sent = world.send("steps", steps=steps)
    [first] = wait_until(lambda: sent.log("waiting"), timeout=PATIENCE)
    for number in (1, 2, 3):
        called(sent, "waiting", number)
        wait_until(lambda: suspended(world, "steps"))
        cpu = sum(process.cpu_times()[:2])
        signal(world, sent)
        signalled = time.monotonic()
        seconds = called(sent, "resumed", number)[-1]["at"] - signalled
        samples.append((seconds, sum(process.cpu_times()[:2]) - cpu))
    sent.result()
    seconds, cpu = sorted(samples)[1]
    return {
        "steps": steps,
        "first_pass_seconds": round(first["at"] - began, 2),
        "resume_seconds": round(seconds, 3),
        "resume_cpu_seconds": round(cpu, 2),
    }


def measure_suspended(world, worker, runs):
    events = world.folder / "events.jsonl"
    events.write_text("".join(f'{{"key": {number}}}\n' for number in range(runs)))
    before = memory(worker, "VmRSS")
    for _ in world.sender.send_file("suspends", events):
        pass
    deadline = time.monotonic() + PATIENCE
    while suspended(world, "suspends") < runs:
        assert time.monotonic() < deadline, "the runs were not all suspended"
        time.sleep(2)
    return {"runs": runs, "added_mb": round(memory(worker, "VmRSS") - before, 1)}


def measure_isolation(world, worker, calls=500, rounds=5):
    """The median time from one empty call to the next, with its commit: with it and without."""
    began = time.monotonic()
    world.send("process", calls=1).result()
    first, gaps = time.monotonic() - began, {"thread": [], "process": []}
    for _ in range(rounds):
        for agent, found in gaps.items():
            found += world.send(agent, calls=calls).result()["output"]
    [pid] = worker.pids_of("tool_process")
    return {
        **{f"{agent}_ms": round(median(found) * 1000, 2) for agent, found in gaps.items()},
        "first_run_seconds": round(first, 2),
        "process_mb": round(psutil.Process(pid).memory_full_info().uss / MB),
    }


def main():
    parser = argparse.ArgumentParser()
    for name, default in (("suspended", 100_000), ("steps", 10_000), ("megabytes", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    with (
        provide_services() as services,
        TemporaryDirectory() as folder,
        World(services, folder, {"KEYLANE_LEASE_SECONDS": 15}) as world,
    ):
        world.write(flow("suspends", SUSPENDS, max_concurrent_runs=500))
        world.write(flow("steps", STEPS) | flow("file", PASSES_A_FILE))
        world.write(flow("thread", CALLS) | flow("process", CALLS, isolation="process"))
        world.start("router", "scheduler", wait=False)
        worker = world.start("worker")
        report = {
            "artifact": measure_artifact(world, worker, sizes.megabytes),
            "resume": [measure_resume(world, worker, n) for n in (sizes.steps // 10, sizes.steps)],
            "isolation": measure_isolation(world, worker),
        }
        assert worker.stop() == 0  # memory that it has freed would hide what the runs add
        report["suspended"] = measure_suspended(world, world.start("worker"), sizes.suspended)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
