"""Senders that wait for their results before they send again, each on a key of its own.

They learn of an ending from PostgreSQL, which knows of it before the scheduler does.
"""

import json
import time
from contextlib import ExitStack, suppress

from confluent_kafka import Producer

from keylane.artifacts.store import Artifacts
from keylane.errors import Unreachable
from keylane.messages.results import ENDED
from keylane.operations import runs
from keylane.operations.audit import show_run
from keylane.store.database import connect

# How many events an agent's sender sends at once. A second replaces a first that is wrongly held.
BURSTS = {"drop": 1, "coalesce": 2}
MS = 30  # so that a run's end just misses the outbox round of its start
WAYS = ("wait", "show", "list")


class Sender:
    def __init__(self, settings, agent, topic, way):
        self.sent = 0
        self._artifacts = Artifacts(settings)
        self._agent, self._topic, self._way = agent, topic, way
        self._key = f"awaits-{way}"
        self._ended = set()

    def send_if_told(self, db, producer):
        for run in runs.list_runs(db, agent=self._agent, key=self._key, limit=BURSTS[self._agent]):
            if run.run_id not in self._ended and self._told(db, run):
                self._ended.add(run.run_id)
        if len(self._ended) < self.sent:
            return
        for place in range(BURSTS[self._agent]):
            event = {"key": self._key, "n": self.sent, "ms": MS, "after_results": place == 0}
            producer.produce(self._topic, json.dumps(event), self._key)
            self.sent += 1

    def _told(self, db, run):
        if self._way == "wait":
            return any(runs.read_results(db, [run.run_id], self._artifacts).values())
        return (show_run(db, run.run_id) if self._way == "show" else run).status in ENDED


def send_and_wait(settings, bootstrap, topics, seconds, pace, readers):
    """Send for that long. Returns how many events that made, once Kafka has them all."""
    failures = []
    producer = Producer(
        {
            "bootstrap.servers": bootstrap,
            "enable.idempotence": True,
            "linger.ms": 0,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: failures.append(error),
            "log_level": 0,
        }
    )
    senders = [Sender(settings, agent, topics[agent], way) for agent in BURSTS for way in WAYS]
    while pace.now() < seconds:
        with suppress(Unreachable), ExitStack() as stack:
            with readers:
                db = stack.enter_context(connect(settings))
            while pace.now() < seconds:
                with readers:
                    for sender in senders:
                        sender.send_if_told(db, producer)
                time.sleep(0.03)
        time.sleep(0.1)
    assert producer.flush(120) == 0
    assert not failures, failures[0]
    return sum(sender.sent for sender in senders)
