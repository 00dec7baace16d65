"""The slow chores: gauges, runs of removed agents, erasures, vacuuming, and retention."""

import math
import threading
import time

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from keylane import metrics
from keylane.artifacts.store import Artifacts
from keylane.clock import SECOND
from keylane.errors import Conflict, KeylaneError, NotFound
from keylane.journal.changes import Change, Outgoing
from keylane.journal.receipts import SLOT_NOTICE, slot_receipt
from keylane.messages.agents import AgentSummary
from keylane.operations.agents import list_agents
from keylane.operations.approvals import following
from keylane.operations.bulk import previews
from keylane.operations.children.cancelling import end_cancelled_children
from keylane.operations.clearing.resolving import Resolver
from keylane.operations.decisions import quarantine_receipts
from keylane.operations.erasure.finishing import finish
from keylane.operations.finding.older_runs import complete_older_runs
from keylane.operations.queries import apply, now, rows_of
from keylane.operations.retention import sweep
from keylane.operations.runs import find
from keylane.operations.schedules.watch import ScheduleWatch
from keylane.operations.signals.expiry import expire_signals
from keylane.operations.signals.listing import KeptGauge
from keylane.operations.standing.backlogs import Backlogs
from keylane.operations.standing.parents import OpenChildren
from keylane.project.model import Project
from keylane.settings import Settings
from keylane.store.database import Database, scalar, vacuum
from keylane.store.flows import tidy_flows
from keylane.store.indexes import IndexBuilder
from keylane.store.long_transactions import LongTransactions
from keylane.store.outbox import outbox_record
from keylane.store.reconnect import DatabaseService
from keylane.store.sql import SQL
from keylane.streams import clients, topics

PAUSE = 2.0
MAX_DUTY_CYCLE = 0.05  # counting a huge backlog must not keep the database busy
MAX_MEASURE_GAP = 60.0  # a count may have been slow only because it waited
MAX_SWEEP_GAP = 30.0
CLOCK_SLACK = 60 * SECOND  # between a router's clock and a scheduler's
SLOT_WAIT_SPAN = 300 * SECOND  # for which its receipt holds

_GAUGES = {
    "queued": metrics.QUEUED_RUNS,
    "max_concurrent_runs": metrics.SLOTS,
    "running": metrics.SLOTS_USED,
    "waiting": metrics.SUSPENDED_RUNS,
    "quarantined": metrics.QUARANTINED_RUNS,
    "workers": metrics.WORKERS,
}


class Housekeeper(DatabaseService):
    name = "housekeeping"

    def __init__(self, settings: Settings, project: Project | None = None) -> None:
        """`project` is that of its node's worker."""
        super().__init__(settings)
        self._artifacts = Artifacts(settings)
        self._retention = settings.retention_days * 86400
        self._slot_waits = SlotWaits()
        self._backlogs = Backlogs()
        self._schedules = ScheduleWatch(project, int(self._retention * SECOND))
        self._open_children = OpenChildren(settings.lease_seconds)
        self._kept_signals = KeptGauge()
        self._resolver = Resolver(int(self._retention * SECOND))
        self._indexes = IndexBuilder(settings)
        self._transactions = LongTransactions()
        self._vacuumed_at = -math.inf
        self._agents: list[AgentSummary] = []
        self._limits: set[str] = set()  # that have had waiters
        self._trimmed: dict[clients.Partition, int] = {}

    def serve(self, db: Database, stop: threading.Event) -> None:
        admin = clients.admin(self._settings)
        gap = min(self._retention, MAX_SWEEP_GAP)
        measure_at, sweep_at, in_charge = 0.0, time.monotonic() + gap, False
        while not stop.is_set():
            began = time.monotonic()
            if began >= measure_at:
                before, self._agents = self._agents, list_agents(db)
                _publish(self._agents, before)
                self._backlogs.measure(db, self._agents)
                self._open_children.measure(db)
                metrics.ERASING_RUNS.set(scalar(db, SQL["count_erasing"]))
                self._count_rate_waiters(db)
                self._kept_signals.measure(db, self._agents)
                following.count_open(db, self._agents)
                rest = (time.monotonic() - began) / MAX_DUTY_CYCLE
                measure_at = began + min(rest, MAX_MEASURE_GAP)
            self._schedules.look(db)
            oldest_began = began - self._transactions.check(db, began)
            self.ready = True
            # One process does the rest, for as long as its connection lasts.
            if in_charge := in_charge or scalar(db, SQL["try_housekeeping_lock"]):
                _quarantine_removed(db, self._agents, stop)
                end_cancelled_children(db, stop)
                tidy_flows(db)
                expire_signals(db, stop)
                following.follow_due(db, stop)
                self._slot_waits.report(db, self._agents)
                self._backlogs.report(db)
                self._open_children.report(db)
                self._resolver.turn(db, stop)
                self._finish_erasures(db, stop)
                self._vacuum(db, oldest_began)
                complete_older_runs(db)
                self._indexes.look(db)
            if in_charge and began > sweep_at:
                try:
                    previews.forget(db)
                    sweep(db, self._artifacts, int(self._retention * SECOND), stop)
                    self._trim(db, admin)
                except (KeylaneError, KafkaException) as error:
                    clients.problems.report("sweep", "retention is delayed", cause=str(error))
                sweep_at = time.monotonic() + gap
            admin.poll(0)
            stop.wait(PAUSE)

    def _count_rate_waiters(self, db: Database) -> None:
        counts = dict(db.execute(SQL["count_rate_waiters"]).fetchall())
        self._limits |= counts.keys()
        for limit in self._limits:
            metrics.RATE_LIMIT_WAITING.labels(limit).set(counts.get(limit, 0))

    def _finish_erasures(self, db: Database, stop: threading.Event) -> None:
        try:
            finish(db, self._artifacts, stop)
        except KeylaneError as error:
            clients.problems.report("erasure", "an erasure is delayed", cause=str(error))

    def _vacuum(self, db: Database, oldest_began: float) -> None:
        """Another pass would remove nothing while a transaction from before the last is open."""
        if oldest_began >= self._vacuumed_at:
            for (table,) in db.execute(SQL["bloated_tables"]).fetchall():
                self._vacuumed_at = time.monotonic()
                vacuum(db, table)

    def _trim(self, db: Database, admin: AdminClient) -> None:
        """An open run's admission stays in Kafka, from where a recovery can get it again."""
        topic = self._settings.topic("dispatch")
        copied = {(topic, number): end for number, end in db.execute(SQL["read_positions"])}
        if copied and (oldest := scalar(db, SQL["oldest_open_run"])):
            kept = max(oldest - CLOCK_SLACK, now(db) - int(self._retention * SECOND))
            copied = clients.offsets_at(admin, copied, kept)
        topics.trim(admin, dict(copied.items() - self._trimmed.items()))
        self._trimmed = copied


class SlotWaits:
    """Reports woken runs that wait for a slot, which would otherwise look overdue and so stuck."""

    def __init__(self) -> None:
        self._renew_at: dict[tuple[str, str, int], int] = {}

    def report(self, db: Database, agents: list[AgentSummary]) -> None:
        """Only where every slot is taken, or all of its tenant's: any other really is stuck.

        So is one whose slots a dead worker holds.
        """
        full = [
            name
            for agent in agents
            if agent.waiting and agent.running >= agent.max_concurrent_runs
            for name in agent.names
        ]
        capped = [
            name
            for agent in agents
            if agent.waiting and agent.workers and "max_concurrent_runs" in (agent.tenant or {})
            for name in agent.names
        ]
        if not (full or capped):
            self._renew_at = {}
            return
        at = now(db)
        waiting = rows_of(db, "awaiting_slots", agents=full, before=at - SLOT_NOTICE)
        if capped:
            waiting += rows_of(db, "awaiting_tenants_slots", agents=capped, before=at - SLOT_NOTICE)
        renew_at = {tuple(run): self._renew_at.get(run, at) for run in waiting}
        if due := [run for run, when in renew_at.items() if when <= at]:
            receipts = [
                slot_receipt(agent, run_id, at, at + SLOT_WAIT_SPAN) for agent, run_id, _ in due
            ]
            apply(db, Change("", outgoing=receipts))
        self._renew_at = renew_at | dict.fromkeys(due, at + SLOT_WAIT_SPAN // 2)


def _publish(agents: list[AgentSummary], before: list[AgentSummary]) -> None:
    gone = {agent.agent_name for agent in before} - {agent.agent_name for agent in agents}
    for field, gauge in _GAUGES.items():
        for agent in agents:
            gauge.labels(agent.agent_name).set(getattr(agent, field))
    for name in gone:
        for gauge in (*_GAUGES.values(), metrics.OLDEST_WAIT, metrics.OPEN_APPROVALS):
            gauge.remove(name)


def _quarantine_removed(db: Database, agents: list[AgentSummary], stop: threading.Event) -> None:
    """An agent that no worker has had yet is not listed: its router may just be ahead."""
    stranded = [a for a in agents if not a.deployed and a.queued + a.waiting]
    removed = [name for agent in stranded for name in agent.names]
    while not stop.is_set():
        taken = removed and scalar(db, SQL["quarantine_removed"], {"agents": removed})
        unreported = db.execute(SQL["unreported_quarantines"]).fetchall()
        for (run_id,) in unreported:
            record = outbox_record(_quarantine_receipts(db, run_id))
            db.execute(SQL["report_quarantine"], {"run_id": run_id, "record": record})
        if not (taken or unreported):
            return


def _quarantine_receipts(db: Database, run_id: str) -> list[Outgoing]:
    try:
        record, at = find(db, run_id).record, now(db)
    except (Conflict, NotFound):  # this version cannot read its record, or it is gone
        return []
    return quarantine_receipts(record, at)
