"""Which slot a tenant gets behind another's backlog, and what a claim costs among many tenants.

It calls the routines that intakes and workers call, on a real PostgreSQL, and fails if either
answer is wrong.
"""

import argparse
import json
import statistics
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import count, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from store.turns.queues import Worker, admit, tenant
from support.postgres import own_postgres

from benchmarks.run import machine
from keylane.settings import settings_from
from keylane.store.database import connect, scalar, vacuum
from keylane.store.flows import tidy_flows
from keylane.store.migrate import migrate
from keylane.store.sql import SQL

FEW = 10
SHORT_QUEUE = 1000
OPEN = 3  # tenants that nothing holds back, where the others are held
SAMPLES = 200
BATCH = 1000
# Deeper indexes add a page to each probe. A walk over the tenants would add thousands.
MAX_RATIO = 1.5
EXPLAIN = b"explain (analyze, buffers, format json) " + SQL["commit_batch"]


@contextmanager
def fresh_database():
    """On a server of its own. A flush would hide the claim's own cost, so it makes none."""
    with TemporaryDirectory() as name, own_postgres(Path(name), fsync="off") as server:
        settings = settings_from({"KEYLANE_DATABASE_URL": server.url}, Path(name))
        migrate(settings)
        with connect(settings) as db:
            yield db


def queue(db, names):
    for start in range(0, len(names), BATCH):
        admit(db, names[start : start + BATCH])


def newcomers_slots(runs):
    """Which free slot another tenant's run gets, on twenty occasions. 1 is the next."""
    with fresh_database() as db:
        worker = Worker(db, **tenant())
        queue(db, ["noisy"] * runs)
        slots = []
        for number in range(20):
            worker.work(number)
            running = worker.claim()
            [vip] = admit(db, [f"vip{number}"])
            order = worker.work(10, running)
            slots.append(order.index(vip) + 1 if vip in order else None)
        return slots


def claims(db, held, tenants, runs, cap):
    """Commits that end one run and claim the next. Yields one's seconds and the next's pages."""
    limits = {"cap": {"max_concurrent_runs": cap}, "rate": {"rate_limit": "1/hour"}, None: {}}[held]
    names = [f"t{number}" for number in range(tenants - OPEN if held else tenants)]
    worker = Worker(db, slots=tenants * cap + 1, **tenant(**limits))
    queue(db, names * (runs // len(names) + {"cap": cap, "rate": 1, None: 0}[held]))
    while held and (started := worker.claim()):
        if held == "rate":
            worker.claim(end=started, room=0)
    tidy_flows(db)
    for table in "live", "turns", "stale_turns", "flows":
        vacuum(db, table)

    running = []
    for number in count():
        if held:
            admit(db, [f"open{number if held == 'rate' else number % OPEN}"])
        arguments = worker.arguments(end=running, room=1)
        if number % 2 == 0:
            began = time.perf_counter()
            db.execute(SQL["commit_batch"], arguments)
            seconds = time.perf_counter() - began
        else:
            [plan] = scalar(db, EXPLAIN, arguments)
            yield seconds, plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]
        # Asking for the same batch again gives its runs, and changes nothing.
        running = [run for run, *_ in db.execute(SQL["commit_batch"], arguments) if run]
        if len(running) != 1 or (held and not running[0].startswith("open")):
            sys.exit(f"A claim took {running}")


def claim_costs(database, sizes, held, samples=SAMPLES):
    """For each number of tenants, runs and cap. They alternate, so the machine treats all alike."""
    with ExitStack() as stack:
        each = [claims(stack.enter_context(database()), held, *size) for size in sizes]
        rounds = list(islice(zip(*each, strict=True), samples))
    return [
        {
            "tenants": tenants,
            "queued": runs,
            "executing": (tenants - OPEN) * cap if held == "cap" else 0,
            "ms": round(statistics.median(seconds for seconds, _ in own) * 1000, 2),
            "pages": statistics.median(pages for _, pages in own),
        }
        for (tenants, runs, cap), own in zip(sizes, zip(*rounds, strict=True), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--tenants", type=int, default=10_000)
    asked = parser.parse_args()
    slots = newcomers_slots(asked.runs)
    ok = set(slots) == {1}
    print(json.dumps({"queued": asked.runs, "slots": slots, "ok": ok, "machine": machine()}))
    for held in None, "cap", "rate":
        # Any agent's claim counts its executing runs, so the few tenants get as many as the many.
        cap = max((asked.tenants - OPEN) // (FEW - OPEN), 1)
        sizes = [(FEW, SHORT_QUEUE, cap), (FEW, asked.runs, cap), (asked.tenants, asked.runs, 1)]
        if held == "cap":
            sizes.append((FEW, asked.runs, 1))  # shows what that counting costs
        costs = claim_costs(fresh_database, sizes, held)
        same = all(
            larger[measure] <= MAX_RATIO * smaller[measure]
            for smaller, larger in pairwise(costs[:3])
            for measure in ("ms", "pages")
        )
        print(json.dumps({"held_by": held, "costs": costs, "ok": same}), flush=True)
        ok &= same
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
