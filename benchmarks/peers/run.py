"""Measures a peer on one workload, and prints one JSON line. Run it through `make peer`."""

import argparse
import importlib
import os
import platform
import signal
import sys
import traceback
from pathlib import Path

import support
import workload

SCRIPT = Path(__file__).resolve()


def measure(peer, spec):
    if spec.steps and not peer.DURABLE_STEPS:
        return {"ok": None, "skipped": "no durable steps"}
    venv = support.virtualenv(peer.__name__, peer.PACKAGES)
    if Path(sys.prefix).resolve() != venv.resolve():
        os.execv(venv / "bin/python", [venv / "bin/python", SCRIPT, *sys.argv[1:]])
    if hasattr(peer, "install"):
        peer.install()
    support.clean_environment()
    with support.Bench() as bench:
        outcome = {"ok": False}
        try:
            send, settings = peer.start(bench, spec)
            outcome = workload.measure(spec, send, bench.logs, [p.pid for p in bench.processes])
        finally:
            if not outcome["ok"]:
                bench.print_output()
        machine = {
            "arch": platform.machine(),
            "cpus": len(os.sched_getaffinity(0)),
            "python": platform.python_version(),
            "filesystem": support.filesystem(bench.dir),
        }
    return {**outcome, "settings": settings, "packages": peer.PACKAGES, "machine": machine}


def main():
    peers = sorted(path.stem.removeprefix("peer_") for path in SCRIPT.parent.glob("peer_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("workload", choices=workload.WORKLOADS)
    workload.add_scale_option(parser)
    args = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that children are stopped
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    spec = workload.WORKLOADS[args.workload].scaled(args.scale)
    try:
        outcome = measure(importlib.import_module(f"peer_{args.peer}"), spec)
    except Exception as error:
        traceback.print_exc()
        outcome = {"ok": False, "error": f"{type(error).__name__}: {error}"}
    print(workload.result_line(args.peer, spec, outcome))
    return 1 if outcome["ok"] is False else 0


if __name__ == "__main__":
    sys.exit(main())
