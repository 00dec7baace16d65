"""Throughput of 1, 2 and 4 workers of a fixed capacity, on a slow tool. Prints one JSON line."""

import argparse
import json
import time

from benchmarks.steady import add_agent, fresh_system

CAPACITY = 25
TOOL_SECONDS = 0.5  # on average: calls of one length would end in waves
WORKERS = (1, 2, 4)
TOOLS = f"""
    import asyncio, random, time

    async def work(payload: dict):
        await asyncio.sleep({TOOL_SECONDS} * random.uniform(0.8, 1.2))
        with open("calls", "a") as log:
            print(payload["key"], time.monotonic(), file=log)
"""


def scale(seconds):
    one_worker = CAPACITY / TOOL_SECONDS
    # Enough to last through the windows and the starts between them.
    backlog = round(one_worker * sum(WORKERS) * (seconds + 20))
    with fresh_system({"KEYLANE_WORKER_CAPACITY": CAPACITY}) as (system, _):
        system.write({"tools/jobs.py": TOOLS})
        topic = add_agent(system, "slow", slots=1000, type="tool", tool_name="jobs.work")
        system.start("router", "scheduler", "health", "api")
        system.produce(topic, [{"key": n} for n in range(backlog)])
        workers, windows = [], {}
        for count in WORKERS:
            workers += [system.start("worker", wait=False) for _ in range(count - len(workers))]
            for worker in workers:
                worker.wait_ready()
            windows[count] = time.monotonic() + 4 * TOOL_SECONDS
            time.sleep(windows[count] + seconds - time.monotonic())
        calls = [line.split() for line in (system.directory / "calls").read_text().split("\n")[:-1]]
    assert len({key for key, _ in calls}) == len(calls), "an event was run twice"
    assert len(calls) < backlog - CAPACITY * max(WORKERS), "the backlog ran out"
    rates = {
        count: sum(began <= float(at) < began + seconds for _, at in calls) / seconds
        for count, began in windows.items()
    }
    return {
        "benchmark": "scaling",
        "capacity": CAPACITY,
        "tool_s": TOOL_SECONDS,
        "ideal_runs_per_s": {count: count * one_worker for count in WORKERS},
        "runs_per_s": {count: round(rate, 1) for count, rate in rates.items()},
        "times_one_worker": {count: round(rate / rates[1], 2) for count, rate in rates.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="measured for each count")
    print(json.dumps(scale(parser.parse_args().seconds)))
