"""What listing many dead letters and verdicts costs a command, in CPU seconds and memory.

PYTHONPATH=tests python -m benchmarks.listing [ITEMS [COMMIT]]

Both are written straight to their topics, and an api node copies them. With COMMIT, that commit's
commands are measured too.
"""

import json
import statistics
import subprocess
import sys
from datetime import UTC, datetime
from tempfile import TemporaryDirectory

from support.commits import command_of
from support.nodes import KEYLANE, environ
from support.services import provide_services
from support.shop import Shop
from support.system import System
from support.waiting import wait_until

from benchmarks.pages import REQUESTS, load_letters, milliseconds
from keylane.ids import new_run_id

ITEMS = 100_000
LISTS = ["dead-letters list", "dead-letters list --json", "health", "health --json"]
# A child starts with its parent's peak memory, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def load(system, items):
    load_letters(system, items)
    at = datetime.now(UTC).isoformat()
    verdict = {"v": 1, "workflow_id": "ship", "verdict": "unverified", "at": at}
    verdict |= {"reason": "Completed, with no check.", "action": "Add a deliverable check."}
    verdict["evidence"] = {"status": "completed", "status_at": at}
    verdicts = (verdict | {"run_id": new_run_id()} for _ in range(items))
    system.produce("verdicts", verdicts, lambda each: f"ship/{each['run_id']}")


def costs(system, program, commands, env=None):
    found = {}
    for command in commands:
        measured = subprocess.check_output(
            [sys.executable, "-c", MEASURE, *program, *command.split()],
            env=environ(system.env | (env or {})),
            stderr=subprocess.DEVNULL,
        )
        seconds, megabytes = map(float, measured.split())
        found[command] = {"cpu_seconds": round(seconds, 1), "peak_mb": round(megabytes)}
    return found


def main(items=ITEMS, commit=None):
    items = int(items)
    with (
        provide_services() as services,
        TemporaryDirectory() as folder,
        System(services, folder) as system,
    ):
        api = Shop(system, system.start("api"))
        load(system, items)
        wait_until(lambda: api.get("/dead-letters")["total"] == min(items, ITEMS), timeout=600)
        wait_until(lambda: sum(api.get("/verdicts/counts").values()) == items, timeout=600)
        [letter] = api.get("/dead-letters", limit=1)["items"]
        paths = ["", "?agent=ship", "?agent=none", "?settled=true", f"/{letter['letter_id']}"]
        report = {
            "items": items,
            "page_median_ms": {
                path: statistics.median(milliseconds(api.api, path) for _ in range(REQUESTS))
                for path in (f"/dead-letters{each}" for each in paths)
            },
            "before": commit and costs(system, command_of(commit), LISTS),
            "kafka_alone": costs(system, KEYLANE, LISTS, {"KEYLANE_DATABASE_URL": None}),
            "now": costs(system, KEYLANE, [*LISTS, "dead-letters dismiss --all --yes"]),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
