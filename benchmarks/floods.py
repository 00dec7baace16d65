"""Idle CPU, a burst of coalescing events on one key, and what a flood does to a quiet neighbour."""

import json
import statistics
import threading
import time

from support.waiting import wait_until

from benchmarks import steady, workload
from benchmarks.run import SETTINGS, add_agent, fresh_system, machine, start

IDLE_SECONDS = 15
BURST = 100_000
FLOOD = 20_000
PROBES, PROBE_RATE = 80, 20


def idle_percent(nodes):
    """Of one core, for Keylane's own processes together."""
    pids = [node.pid for node in nodes]
    time.sleep(2)
    before = steady.cpu_seconds(pids)
    time.sleep(IDLE_SECONDS)
    return round((steady.cpu_seconds(pids) - before) / IDLE_SECONDS * 100, 2)


def runs_of(system, prefix):
    return [run for run in workload.read_runs(system.handler_logs) if run.key.startswith(prefix)]


def slowly(look):
    """Reading the whole log at every poll would take CPU from what is being measured."""
    return wait_until(lambda: time.sleep(0.5) or look(), timeout=300)


def delay(system, send, prefix, flood=None):
    """From send to handler, for events on keys of their own that are sent while a flood arrives."""
    flooding = threading.Thread(target=flood)
    flooding.start()
    for pair in workload.plan(PROBES, PROBES, prefix):
        time.sleep(1 / PROBE_RATE)
        send([pair])
    flooding.join()
    runs = slowly(lambda: len(found := runs_of(system, prefix)) == PROBES and found)
    delays = [(run.start_ns - run.sent_ns) / 1e6 for run in runs]
    return {"p50_ms": round(statistics.median(delays), 1), "max_ms": round(max(delays), 1)}


def coalescing(system, send):
    began = workload.now()
    send(workload.plan(BURST, 1, "c"))
    runs = slowly(lambda: (found := runs_of(system, "c")) and found[-1].seq == BURST - 1 and found)
    return {
        "events": BURST,
        "runs": len(runs),
        "seconds": round((runs[-1].end_ns - began) / 1e9, 1),
    }


def main():
    with fresh_system() as system:
        busy = add_agent(system, "busy", slots=100)
        quiet = add_agent(system, "quiet", slots=100)
        merging = add_agent(system, "merging", slots=1, on_conflict="coalesce")
        [single] = start(system, "router,scheduler,worker,health,api")
        figures = {"idle_cpu_percent_one_process": idle_percent([single])}
        single.stop()
        nodes = start(system, SETTINGS["spread"]["processes"])
        figures["idle_cpu_percent_benchmark_processes"] = idle_percent(nodes)
        figures["idle_pss_mib"] = workload.pss_mib([node.pid for node in nodes])

        busy(workload.plan(1000, 1000, "w"))
        slowly(lambda: len(runs_of(system, "w")) == 1000)
        figures["no_flood"] = delay(system, quiet, "n")
        spread = workload.plan(FLOOD, 1000, "s")
        figures["beside_flooded_agent"] = delay(system, quiet, "a", lambda: busy(spread))
        slowly(lambda: len(runs_of(system, "s")) == FLOOD)
        figures["coalescing_burst"] = coalescing(system, merging)
        system.results(1000 + 2 * PROBES + FLOOD + BURST, timeout=300)
        slowly(lambda: nodes[-1].metrics().value("keylane_consumer_lag") == 0)
        one_key = workload.plan(FLOOD, 1, "h")
        figures["beside_flooded_key"] = delay(system, busy, "k", lambda: busy(one_key))
    print(json.dumps({"benchmark": "floods", **figures, "machine": machine()}))


if __name__ == "__main__":
    main()
