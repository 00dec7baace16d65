"""Speaks for the started runs of agents that have no live worker, since nobody else does."""

import threading
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import msgspec
import psycopg
from confluent_kafka import KafkaException

from keylane import clock
from keylane.clock import SECOND
from keylane.errors import KeylaneError
from keylane.messages.receipts import RUNTIME, WORKER_WAIT, Wait, receipt_key
from keylane.operations.queries import now, rows_of
from keylane.settings import Settings
from keylane.store.database import Database, first_line, open_connection
from keylane.streams.clients import problems
from keylane.streams.topic_writer import RETRY_SECONDS, TopicWriter

DELIVERY_SECONDS = 2
# A new worker takes runs over after one lease. Those that it has not taken up by then wait for it.
LEASES_TO_RESUME = 2

_encode = msgspec.json.Encoder().encode


class NoWorkerWatch:
    """A `Service`. Several may run, because a repeated receipt changes no verdict.

    A `health` node does its work without PostgreSQL, so no fault of that makes this one unready.
    """

    name = "no-worker-watch"
    ready = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lease = round(settings.lease_seconds * SECOND)
        self._pause = min(1.0, settings.lease_seconds / 4)
        self._deserted: dict[str, int] = {}  # since when each reported agent has had no worker
        self._reported_until = 0  # their runs that came due later are still to be reported
        self._staffed_at: dict[str, int] = {}  # when a reported agent got a worker again

    def run(self, stop: threading.Event) -> None:
        self._stop = stop
        while not stop.is_set():
            try:
                with open_connection(self._settings) as db:
                    self._watch(db)
            except (psycopg.Error, KeylaneError, KafkaException) as error:
                event = "Cannot tell whether workers are alive"
                problems.report(self.name, event, cause=first_line(error))
                stop.wait(self._pause)
        if "_writer" in vars(self):
            self._writer.close()

    def _watch(self, db: Database) -> None:
        """After an outage or a stall every lease looks expired. Workers get one to come back."""
        lease = self._settings.lease_seconds
        looked_at = steady_since = clock.uptime()
        while not self._stop.is_set():
            # A receipt bears the time before the look, so a worker's next one is always later.
            at = now(db)
            found = rows_of(db, "deserted_agents", at=at, lease=self._lease)
            if clock.uptime() > looked_at + lease / 2:
                steady_since = clock.uptime()
            looked_at = clock.uptime()
            if looked_at >= steady_since + lease:
                self._report(db, dict(found), at)
            if "_writer" in vars(self):
                self._writer.confirm(0)  # or its client's errors would pile up during an outage
            self._stop.wait(self._pause)

    def _report(self, db: Database, deserted: dict[str, int], at: int) -> None:
        """Only an agent's first report reads all its runs. Later ones read those newly due."""
        until = at - self._lease
        known = {name for name, _ in deserted.items() & self._deserted.items()}
        self._send(db, "open", at, deserted.keys() - known, 0, until)
        self._send(db, "open", at, known, self._reported_until, until)
        staffed = self._staffed_at | dict.fromkeys(self._deserted, at)
        self._staffed_at = {name: since for name, since in staffed.items() if name not in deserted}
        self._deserted, self._reported_until = deserted, until

        settled = at - LEASES_TO_RESUME * self._lease
        resumed = [name for name, since in self._staffed_at.items() if since < settled]
        self._send(db, "closed", at, resumed, 0, at)
        for name in resumed:
            del self._staffed_at[name]

    def _send(
        self,
        db: Database,
        state: Literal["open", "closed"],
        at: int,
        agents: Collection[str],
        since: int,
        until: int,
    ) -> None:
        """Returns once Kafka has a receipt for each of their runs that no worker attends to."""
        if not agents:
            return
        runs = rows_of(db, "unattended_runs", agents=[*agents], at=at, since=since, until=until)
        moment = clock.to_datetime(at)
        receipts = (
            Wait(
                v=1,
                workflow_id=agent,
                run_id=run_id,
                at=moment,
                wait_id=WORKER_WAIT,
                state=state,
                owner=RUNTIME,
            )
            for agent, run_id in runs
        )
        records = [(receipt_key(each.workflow_id, each.run_id), _encode(each)) for each in receipts]
        while records and not self._stop.is_set():
            if self._writer.free:
                self._writer.probe(DELIVERY_SECONDS)  # or the batch would wait for the metadata
                self._writer.send(records)
            if self._writer.confirm(DELIVERY_SECONDS):
                return
            self._stop.wait(RETRY_SECONDS)

    @cached_property
    def _writer(self) -> TopicWriter:
        return TopicWriter(self._settings, self.name, "health")
