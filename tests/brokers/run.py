"""`make test-brokers`: the tests that depend most on the broker, on each earlier release."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from brokers.older import RELEASES

from keylane.local.postgres import Postgres

ON_EACH = (
    "tests/streams/test_topics.py",
    "tests/streams/test_loop.py",
    "tests/router/test_connectors.py",
    "tests/lanes/test_lanes_end_to_end.py",
    "tests/health/test_aggregator.py",
    "tests/operations/test_sending.py",
)
# These start brokers of their own. Their names keep them out of `make test`.
ONCE = ("tests/brokers/on_kafka_28.py", "tests/brokers/lone_brokers.py")


def passes(title, tests, broker, postgres):
    print(f"=== {title}", flush=True)
    services = {"KEYLANE_TEST_KAFKA": broker, "KEYLANE_TEST_DATABASE": postgres.url}
    command = [sys.executable, "-m", "pytest", "--quiet", "--durations=5", *tests]
    return subprocess.run(command, env=os.environ | services).returncode == 0


def main(chosen):
    passed = []
    with (
        TemporaryDirectory(prefix="keylane-brokers-") as folder,
        Postgres(Path(folder, "postgres")) as postgres,
    ):
        for release in chosen or RELEASES:
            with RELEASES[release](Path(folder, release)) as broker:
                passed.append(passes(f"Kafka {release}", ON_EACH, broker.bootstrap, postgres))
        if not chosen:
            passed.append(passes("Upgrades and kills", ONCE, "", postgres))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
