"""How many batches of one agent 1 and 8 connections commit a second, when a flush takes 2 ms."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support import commits

from benchmarks.run import machine
from keylane.journal.changes import Change, End
from keylane.local.postgres import Postgres
from keylane.settings import settings_from
from keylane.store.arguments import commit_arguments
from keylane.store.database import connect, scalar
from keylane.store.sql import SQL
from keylane.store.wakes import IF_CLAIMABLE, LOOK_SECONDS

CONNECTIONS, LEAST_RATIO = 8, 4
SIZES = 1, 4  # the runs that a batch ends, and then claims
LANES = 1000
WARM_UP = 20  # batches
BODY = json.dumps({"filler": "x" * 300})
MIGRATE = """
from keylane.settings import load_settings
from keylane.store.migrate import migrate
migrate(load_settings())
"""
# For a commit whose functions notify inside their transaction.
WITHOUT_WAKES = """
    select *, null from commit_batch(
        %s::bigint, %s::bigint, %s::integer, %s, %s, %s, %s::json, %s::json, %s::json, %s::json, %b,
        %s, %s, %b::bytea[]
    )
"""


class SlowPostgres(Postgres):
    def __init__(self, folder, milliseconds):
        super().__init__(folder / "postgres", parameters={"wal_sync_method": "fdatasync"})
        self._library = folder / "slow_flush.so"
        source = Path(__file__).with_name("slow_flush.c")
        delay = f"-DFLUSH_MICROSECONDS={round(milliseconds * 1000)}"
        subprocess.run(["cc", "-shared", "-fPIC", delay, "-o", self._library, source], check=True)
        for path in (folder, self._library):  # the server may run as another user
            path.chmod(0o755)

    def _spawn(self, command, keep_open=(), **options):
        options["env"] = options["env"] | {"LD_PRELOAD": str(self._library)}
        return super()._spawn(command, keep_open, **options)


def flush_ms(settings):
    """Of a commit that writes one row. It shows that the delay is in force."""
    took = []
    with connect(settings) as db:
        for number in range(50):
            began = time.perf_counter()
            db.execute("insert into duplicates values (%s, '')", [str(number)])
            took.append((time.perf_counter() - began) * 1000)
    return statistics.median(took)


def fill(db, connections, size, runs):
    """One agent with a backlog, and just the slots that the workers keep busy."""
    db.execute("insert into deployments values ('d', 0)")
    db.execute("insert into deployed_agents values ('d', 'a', %s, '{}')", [connections * size])
    db.execute(
        "insert into live (run_id, agent, lane, seq, key, state, created_at, due) "
        "select n, 'a', mod(n, %(lanes)s), n, mod(n, %(lanes)s), "
        "case when n < %(lanes)s then 'ready' else 'queued' end, 0, n "
        "from generate_series(0, %(runs)s::integer) n",
        {"lanes": LANES, "runs": runs},
    )
    db.execute("insert into journal (run_id, body) select run_id, %s from live", [BODY])
    db.execute("vacuum analyze live, journal")
    added = db.execute(
        "insert into workers (deployment, name, renewed_at, expires_at) "
        "select 'd', n, 0, 1e18 from generate_series(1, %s::integer) n returning id",
        [connections],
    )
    return [worker for (worker,) in added]


class Worker:
    def __init__(self, db, worker, size):
        self._db, self._worker, self._size, self.runs = db, worker, size, []
        self._number = self._next_look = 0
        puts_off = scalar(db, "select to_regproc('put_off_wakes') is not null")
        self._query = SQL["commit_batch"] if puts_off else WITHOUT_WAKES

    def commit(self, ending):
        body = BODY.encode()
        changes = [
            Change(run, body, [("commands", run.encode(), body)], move=End(run, "completed", 1))
            for run in ending
        ]
        self._number += 1
        self.runs = self.runs[len(ending) :]
        room = self._size - len(self.runs)
        arguments = self._worker, self._number, room, False, *commit_arguments(changes)
        head, *claimed = self._db.execute(self._query, arguments, binary=True, prepare=True)
        self.runs += [run for run, *_ in claimed]
        for reason in head[5] or ():
            if reason == IF_CLAIMABLE:  # as often as a worker does
                if time.monotonic() < self._next_look:
                    continue
                self._next_look = time.monotonic() + LOOK_SECONDS
            self._db.execute(SQL["send_wakes"], {"reasons": [reason]}, prepare=True)


def work(variables, worker_id, size, batches, start):
    """Returns when it began and ended. A batch that claims too few costs a further commit."""
    with connect(settings_from(variables, Path.cwd())) as db:
        worker, short = Worker(db, worker_id, size), 0
        for number in range(-WARM_UP, batches):
            if number == 0:
                start.wait(120)
                began, short = time.monotonic(), 0
            while len(worker.runs) < size:
                short += 1
                worker.commit([])
            worker.commit(worker.runs)
        return began, time.monotonic(), short


def check(db, size, batches):
    found = db.execute("""
        select (select count(*) from ended where started_at is not null),
            (select count(*) from journal) - (select count(*) from runs),
            (select count(*) from outbox),
            (select count(*) from ended e join live l using (lane) where seq < e.run_id::bigint)
    """).fetchone()
    if found != (expected := (batches * size, batches * size, batches, 0)):
        sys.exit(f"Ends, checkpoints, outbox rows and overtaken runs: {found}, not {expected}.")


def measure(variables, python, connections, size, batches):
    subprocess.run([python, "-I", "-c", MIGRATE], env=os.environ | variables, check=True)
    settings = settings_from(variables, Path.cwd())
    total = connections * (WARM_UP + batches)
    spawn = multiprocessing.get_context("spawn")
    with (
        connect(settings) as db,
        spawn.Manager() as manager,
        ProcessPoolExecutor(connections, spawn) as processes,
    ):
        workers = fill(db, connections, size, total * size + LANES)
        start = manager.Barrier(connections)
        working = [
            processes.submit(work, variables, each, size, batches, start) for each in workers
        ]
        began, ended, short = zip(*(each.result() for each in working), strict=True)
        check(db, size, total)
    outcome = {
        "runs_per_batch": size,
        "connections": connections,
        "batches_per_s": round(connections * batches / (max(ended) - min(began))),
        "further_commits": sum(short),
        "flush_ms": round(flush_ms(settings), 2),
    }
    print(json.dumps(outcome), file=sys.stderr)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="measure this commit's SQL in place of the working tree's")
    parser.add_argument("--batches", type=int, default=1000, help="of each connection")
    parser.add_argument("--runs", type=int, default=3, help="with each number of connections")
    parser.add_argument("--flush-ms", type=float, default=2)
    given = parser.parse_args()
    if min(given.batches, given.runs) < 1 or given.flush_ms < 0:
        parser.error("--batches and --runs must be at least 1, and --flush-ms at least 0")
    python = commits.command_of(given.commit)[0] if given.commit else sys.executable
    outcomes = {(size, connections): [] for size in SIZES for connections in (1, CONNECTIONS)}
    with (
        tempfile.TemporaryDirectory(prefix="keylane-bench-") as folder,
        SlowPostgres(Path(folder), given.flush_ms) as server,
    ):
        for number in range(given.runs):
            for (size, connections), own in outcomes.items():
                name = f"run{number}_{size}_{connections}"
                variables = {"KEYLANE_DATABASE_URL": server.url, "KEYLANE_ENVIRONMENT": name}
                own.append(measure(variables, python, connections, size, given.batches))
    flush = min(each["flush_ms"] for own in outcomes.values() for each in own)
    if flush < given.flush_ms:
        sys.exit(f"A commit took {flush} ms, so the flush was not delayed.")
    rate = {
        key: statistics.median(x["batches_per_s"] for x in own) for key, own in outcomes.items()
    }
    for size in SIZES:
        one, eight = rate[size, 1], rate[size, CONNECTIONS]
        figures = {"batches_per_s": {1: one, CONNECTIONS: eight}, "ratio": round(eight / one, 2)}
        print(json.dumps({"runs_per_batch": size} | figures))
    # Larger batches use up a small machine's cores first, whatever they lock.
    ok = rate[SIZES[0], CONNECTIONS] >= LEAST_RATIO * rate[SIZES[0], 1]
    print(json.dumps({"commit": given.commit, "flush_ms": flush, "ok": ok, "machine": machine()}))
    sys.exit(not ok)


if __name__ == "__main__":
    main()
