"""`make test-postgres`: the tests that lean most on SQL, on each major version of PostgreSQL."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from keylane.local.kafka import Kafka
from keylane.local.postgres import Postgres

TESTS = (
    "tests/store",
    "tests/engine/test_waits.py",
    "tests/agents/llm/test_sessions.py",
    "tests/transfer/test_verdicts.py",
    "tests/engine/children/test_children.py",
    "tests/engine/children/test_cycles.py",
    "tests/engine/children/test_families.py",
    "tests/engine/state/test_state_on_nodes.py",
    "tests/operations/schedules/test_ticker.py",
    "tests/agents/approvals/test_node.py",
)


def passes_on(major, kafka, folder):
    """A version that is not installed is fetched from conda-forge."""
    with Postgres(folder / str(major), major=major) as server:
        with psycopg.connect(server.url) as db:
            assert db.info.server_version // 10000 == major
            print(f"PostgreSQL {db.info.parameter_status('server_version')}", flush=True)
        variables = {
            "KEYLANE_TEST_KAFKA": kafka.bootstrap,
            "KEYLANE_TEST_DATABASE": server.url,
            "KEYLANE_TEST_POSTGRES": str(major),
        }
        command = [sys.executable, "-m", "pytest", "-q", *TESTS]
        return subprocess.run(command, env=os.environ | variables).returncode == 0


def main(majors):
    with (
        TemporaryDirectory(prefix="keylane-test-") as folder,
        Kafka(Path(folder, "kafka")) as kafka,
    ):
        failed = [major for major in majors if not passes_on(int(major), kafka, Path(folder))]
    if failed:
        sys.exit(f"Failed on PostgreSQL {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
