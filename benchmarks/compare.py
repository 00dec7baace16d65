"""Compares the working tree with a commit or a peer, by the medians of runs taken in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from support import commits

from benchmarks import workload

FOLDER = Path(__file__).resolve().parent
PEERS = sorted(path.stem.removeprefix("peer_") for path in FOLDER.glob("peers/peer_*.py"))
FIGURES = ("runs_per_s", "p50_ms", "p99_ms", "peak_pss_mib", "verdict_lag_s")
KEYLANE = ("-m", "benchmarks.run")


def run_once(arguments, env=None):
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=env)
    print(done.stdout, end="", file=sys.stderr, flush=True)
    outcome = {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    if not outcome.get("ok"):
        sys.exit("That run gave no figure, so there is no comparison.")
    return outcome


def summarise(tree, base):
    """Each figure's median and range on both sides, and the tree's median over the base's."""
    summary = {"tree": _spreads(tree), "base": _spreads(base)}
    summary["ratio"] = {
        name: round(figure["median"] / other["median"], 2)
        for name, figure in summary["tree"].items()
        if (other := summary["base"].get(name)) and other["median"]
    }
    return summary


def _spreads(outcomes):
    series = {name: [outcome.get(name) for outcome in outcomes] for name in FIGURES}
    return {
        name: {"median": statistics.median(values), "least": min(values), "most": max(values)}
        for name, values in series.items()
        if None not in values
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help=f"a commit, or one of {', '.join(PEERS)}")
    parser.add_argument("workload", choices=workload.WORKLOADS)
    parser.add_argument("--runs", type=int, default=5, help="of each side")
    parser.add_argument("--format", default="json", help="of the tree's events; the base has JSON")
    workload.add_scale_option(parser)
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    chosen = [arguments.workload, f"--scale={arguments.scale}"]
    if arguments.base in PEERS:
        other = [FOLDER / "peers/run.py", arguments.base, *chosen]
        env = os.environ | {"PYTHONPATH": str(FOLDER)}
    else:
        # By its digest, so that a branch which moves meanwhile changes nothing.
        other, env = [*KEYLANE, *chosen, f"--commit={commits.build(arguments.base).name}"], None
    tree, base = [], []
    for _ in range(arguments.runs):
        tree.append(run_once([*KEYLANE, *chosen, f"--format={arguments.format}"]))
        base.append(run_once(other, env))
    head = {"workload": arguments.workload, "against": arguments.base, "runs": arguments.runs}
    head |= {"events": tree[0]["events"], "format": arguments.format}
    print(json.dumps(head | summarise(tree, base)))


if __name__ == "__main__":
    main()
