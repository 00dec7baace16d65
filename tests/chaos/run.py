"""Runs seeds on one cluster. Prints a JSON line for each seed, and one for the total."""

import argparse
import json
import math
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from chaos import checker, load
from chaos.agents import (
    FLOW,
    LEASE_SECONDS,
    MAX_ABANDONED_THREADS,
    ORIGINALS,
    POISONS,
    SIGNALS,
    SOURCES,
)
from chaos.cluster import Cluster
from chaos.faults import Injector, schedule
from chaos.fleet import fleet, supervise
from chaos.flow.models import Models
from chaos.flow.scripts import Scripts
from chaos.losses import Losses
from chaos.on_call import Operator
from chaos.pace import Pace
from chaos.processes import watching
from chaos.records import Records, Topics, name_of, read_calls
from chaos.renames import Rename
from chaos.senders import send_and_wait
from chaos.together import rules, scripts
from support.system import System

EVENTS = 50_000
SECONDS = 45
PATIENCE = 60  # seconds without a new record, after which what is missing counts as lost


class Trial:
    """One seed, in an environment of its own."""

    def __init__(self, cluster, system, destination, records, seed):
        self.records, self._calm = records, threading.Event()
        self.awaited = 0  # the events of senders that wait for their results, beside the load
        self._cluster, self._system, self._destination = cluster, system, destination
        narrow = POISONS.keys() | FLOW.keys()
        self._sources = {name: system.topic(name, 1 if name in narrow else 2) for name in SOURCES}
        kafka = system.services.kafka
        self.scripts = Scripts(kafka, self._sources, records, seed, self._calm.is_set)
        self.together = Scripts(
            kafka, self._sources, records, seed, self._calm.is_set, scripts.SCRIPTS
        )
        self._spares = 0
        self._operator = Operator(system.settings, destination, self.records)
        self._readers = threading.Lock()  # the harness stays out of a schema that is being restored
        self._next_version = system.folder / "project-2"
        load.write_project(system, system.directory, self._sources, 1)
        load.write_project(system, self._next_version, self._sources, 2)
        self._renamed = system.folder / "project-3"
        load.write_project(system, self._renamed, self._sources, 3, renamed=True)

    def run(self, events, seconds, faults):
        """Fills `records`, and gives the counts of what was done.

        If the faults have left a mode or a feature unused, a round without faults follows.
        """
        system, records = self._system, self.records
        with (
            watching(system.env["CHAOS_PROCESSES"], records),
            fleet(system, self._cluster.postgres, records) as self._members,
        ):
            first = self._members[0]
            first.start()
            assert first.await_start(120), "the first node did not become ready"
            ready = math.ceil(time.time())
            made, recoveries = self._disturb(events, seconds, faults)
            records.together.ticking = ready, int(time.time())
            self._log("the load and the faults are over")
            kafka = system.services.kafka
            with closing(Topics(kafka, system.environment, self._sources, records)) as topics:
                self._drain(topics, len(events))
                self._read_calls()
                exercised = _exercised(checker.History(records))
                if not all(exercised.values()):
                    self._log("one more round")
                    with ThreadPoolExecutor(2) as pool:
                        self._attend_to(self._play(pool))
                    self._drain(topics, len(events))
                self._log("drained")
                first.stop()
                topics.read_to_end()  # a repeat could be the very last record
        records.waiting = self._operator.waiting()
        self._read_calls()
        return {
            "by_kind": dict(sorted(made.items())),
            "recoveries": recoveries,
            "operator": dict(self._operator.decided),
            "exercised": exercised,
        }

    def _disturb(self, events, seconds, faults):
        system, members, pace = self._system, self._members, Pace()
        paths = self._next_version, self._destination
        injector = Injector(self._cluster, members, *paths, self.records, self._log, pace)
        locks = {"postgres": injector.locks[self._cluster.postgres], "readers": self._readers}
        losses = Losses(system, members, self.records, pace, log=self._log, **locks)
        rename = Rename(members, self._renamed, losses, pace, seconds)
        with ThreadPoolExecutor(len(faults) + 4) as pool:
            kafka, rate = self._system.services.kafka, len(events) / seconds
            sending = pool.submit(load.send, kafka, self._sources, events, rate, pace)
            waiting = pool.submit(
                send_and_wait, system.settings, kafka, self._sources, seconds, pace, self._readers
            )
            playing = self._play(pool)
            try:
                self._attend_to([sending, waiting, *injector.begin(pool, faults, losses, rename)])
            finally:
                self._calm.set()
            self._attend_to(playing)
        self.awaited = waiting.result()
        return injector.made, losses.recoveries

    def _play(self, pool):
        return [pool.submit(each.play) for each in (self.scripts, self.together)]

    def _attend_to(self, futures):
        while not all(future.done() for future in futures):
            self._attend()
            time.sleep(0.5)
        for future in futures:
            future.result()

    def _read_calls(self):
        *lines, _ = self._destination.read_text().split("\n")
        self.records.calls = read_calls(lines)

    def _attend(self):
        supervise(self._members)
        with self._readers:
            self._operator.attend()

    def _drain(self, topics, planned):
        count = planned + self.awaited + self.scripts.sent
        heard, attended = time.monotonic(), 0
        while time.monotonic() < heard + PATIENCE:
            if time.monotonic() > attended + 0.5:
                self._attend()
                self._send_spares()
                attended = time.monotonic()
            if topics.read():
                heard = time.monotonic()
            elif len(self.records.results) >= count and self._judged() and self._settled():
                return

    def _send_spares(self):
        """A run may still wait for a signal that a restore has put in doubt."""
        doubted = [letter for letter in self.records.together.letters if letter.in_doubt]
        for letter in doubted[self._spares :]:
            self.together.senders["payee"].send(SIGNALS, letter.key, name="paid", spare=True)
        self._spares = len(doubted)
        self.together.flush()

    def _settled(self):
        seen = set(map(name_of, self.records.together.events.values()))
        if len(seen) < self.together.sent or any(rules.missing(self.records)):
            return False
        return not self._operator.waiting()

    def _judged(self):
        events, verdicts = self.records.events, self.records.verdicts
        return all(
            result.source in events
            and verdicts.get(result.run_id, [None])[-1]
            == checker.right_verdict(events[result.source], result)
            for result in reversed(self.records.results)
        )

    def _log(self, text):
        with (self._system.folder / "faults.log").open("a") as log:
            print(datetime.now(UTC).isoformat(), time.monotonic_ns(), text, file=log)


def _exercised(history):
    return checker.exercised(history) | rules.exercised(history)


def run_seed(cluster, folder, seed, count=EVENTS, seconds=SECONDS, *, brief=False):
    began, destination = time.monotonic(), folder / "destination.log"
    env = {
        "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": cluster.proxied,
        "KEYLANE_LEASE_SECONDS": LEASE_SECONDS,
        "KEYLANE_GRACE_SECONDS": 5,
        "KEYLANE_PARTITIONS": 3,
        "KEYLANE_MAX_ABANDONED_THREADS": MAX_ABANDONED_THREADS,
        "CHAOS_DESTINATION": destination,
        "CHAOS_PROCESSES": folder / "processes.log",
    }
    cluster.heal()
    records = Records()
    with Models(records) as models, System(cluster.services, folder, env | models.env) as system:
        destination.touch()
        trial = Trial(cluster, system, destination, records, seed)
        events = load.plan_events(seed, count, brief=brief)
        done = trial.run(events, seconds, schedule(seed, seconds, brief=brief))
    violations, history = checker.check(trial.records), checker.History(trial.records)
    if idle := [name for name, count in _exercised(history).items() if not count]:
        violations["not_exercised"] = idle
    sent = len(events) + trial.awaited + trial.scripts.sent
    assert len(history.events) == sent, "the checker has not seen every event that was sent"
    seen = set(map(name_of, records.together.events.values()))
    assert len(seen) == trial.together.sent, "the checker has not seen every event and signal"
    if violations:
        (folder / "violations.json").write_text(json.dumps(violations, indent=1))
        seen = vars(records) | {"events": list(records.events.items()), "calls": None}
        (folder / "harness.json").write_bytes(msgspec.json.encode(seen))
    return {
        "seed": seed,
        "ok": not violations,
        "events": count,
        "poison_events": sum(event["fate"] == "poison" for _, event in events),
        "awaited_events": trial.awaited,
        "flow_events": trial.scripts.sent,
        "together_events": trial.together.sent,
        "together_runs": len(records.together.runs),
        "faults": sum(done["by_kind"].values()),
        "seconds": round(time.monotonic() - began, 1),
        "violations": {k: {"count": len(v), "first": v[0]} for k, v in violations.items()},
        **done,
        "results": dict(Counter(result.status for result in trial.records.results)),
        "under_new_names": sum(result.agent_name in ORIGINALS for result in trial.records.results),
        "calls": len(trial.records.calls),
        "excused_calls": {"slot": len(history.strays), "key": len(history.overtaken)},
        "most_at_once": {
            a: n for a, n in checker.most_at_once(history).items() if a not in POISONS
        },
        "bystanders": history.harm.counts(),
    }


def _report(cluster, seed, count, seconds):
    """A seed that fails, in whatever way, leaves its folder and does not stop the next."""
    folder = Path(tempfile.mkdtemp(prefix=f"keylane-chaos-{seed}-"))
    try:
        report = run_seed(cluster, folder, seed, count, seconds)
    except Exception as error:
        traceback.print_exc()
        report = {"seed": seed, "ok": False, "events": 0, "faults": 0, "error": repr(error)}
    if report["ok"]:
        shutil.rmtree(folder)
        return report
    for server in cluster.servers:
        shutil.copy(server.log, folder / f"{server.folder.name}.log")
    return report | {"logs": str(folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--events", type=int, default=EVENTS, help="for each seed")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="over which they are sent")
    options, reports, began = parser.parse_args(), [], time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="keylane-cluster-") as folder,
        Cluster(Path(folder)) as cluster,
    ):
        for seed in options.seeds:
            reports.append(_report(cluster, seed, options.events, options.seconds))
            print(json.dumps(reports[-1]), flush=True)
    failed = [report["seed"] for report in reports if not report["ok"]]
    total = {name: sum(report[name] for report in reports) for name in ("events", "faults")}
    seconds = round(time.monotonic() - began)
    summary = {"seeds": len(reports), "ok": not failed, "failed": failed, "seconds": seconds}
    print(json.dumps(summary | total))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
