"""What the benchmarks of a running system share: its services, a project and a steady feed."""

import itertools
import json
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from confluent_kafka import Producer
from support.services import Services
from support.system import System

from keylane.local.services import embedded_services

# Undoes what `System` changes for tests.
DEFAULT_SETTINGS = {"KEYLANE_LEASE_SECONDS": None, "KEYLANE_PARTITIONS": None}


@contextmanager
def fresh_system(env=None, **options):
    """A system on default settings and on embedded services of its own, and those services."""
    with (
        tempfile.TemporaryDirectory(prefix="keylane-bench-") as folder,
        embedded_services(Path(folder, "services"), **options) as embedded,
        System(
            Services(embedded.kafka, embedded.database), folder, DEFAULT_SETTINGS | (env or {})
        ) as system,
    ):
        yield system, embedded


def add_agent(system, name, *, slots, partitions=6, topic_config=None, format=None, **fields):
    """An agent keyed by `key`, with a topic of its own. Gives the topic's name."""
    topic = system.topic(name, partitions, topic_config)
    agent = {"name": name, "description": "A benchmark.", "max_concurrent_runs": slots}
    connector = {"type": "kafka", "mode": "inbound", "config": {"topic": topic}, "agents": [name]}
    connector |= {"format": format} if format else {}
    system.write(
        {
            f"agents/{name}.yaml": json.dumps(agent | {"concurrency": {"key": "key"}} | fields),
            f"connectors/{name}.yaml": json.dumps(connector),
        }
    )
    return topic


def cpu_seconds(pids):
    pids = [*pids, *(c.pid for pid in pids for c in psutil.Process(pid).children(recursive=True))]
    stats = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in stats) / 1e9


class Feed:
    """Sends `rate` events a second while it is open. `make(n)` gives the topic and the event."""

    def __init__(self, system, rate, make, gap=0.05):
        self.sent = 0
        self._rate, self._make, self._gap = rate, make, gap
        self._producer = Producer(
            {"bootstrap.servers": system.services.kafka, "enable.idempotence": True, "log_level": 0}
        )
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._send)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()
        assert self._producer.flush(60) == 0

    def _send(self):
        began = time.monotonic()
        for n in itertools.count():
            if self._closed.is_set():
                return
            topic, event = self._make(n)
            self._producer.produce(topic, json.dumps(event), event["key"])
            self._producer.poll(0)
            self.sent += 1
            if (ahead := began + self.sent / self._rate - time.monotonic()) > 0:
                self._closed.wait(max(ahead, self._gap))
