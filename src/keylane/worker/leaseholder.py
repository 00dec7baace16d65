"""Claims and executes runs under one lease, and hands them over when the worker stops."""

import asyncio
import contextlib
import random
from collections.abc import Coroutine
from typing import Any

import structlog

from keylane.clock import SECOND
from keylane.engine.deliverable import recheck
from keylane.journal.entries import decode_journal
from keylane.journal.failures import describe
from keylane.messages.dispatch import Admit
from keylane.store.arguments import SEPARATOR
from keylane.store.database import DatabaseRefused
from keylane.store.outbox import outbox_written
from keylane.store.wakes import OwedWakes
from keylane.worker.apart import Apart
from keylane.worker.executions import REPORT_SECONDS, Executions
from keylane.worker.fast_path import FastPath
from keylane.worker.host import WorkerHost
from keylane.worker.late_results import LateResults
from keylane.worker.lease import Notification, in_own_thread
from keylane.worker.starter import Starter
from keylane.worker.trials import Trials
from keylane.worker.writer import Claimed, Claims, Fenced

MAX_FAST_CALL = SECOND // 4
RESTS_HERE = "rests"  # in place of the journal of a run that this worker said it would keep
OTHERS_TURN_SECONDS = 0.03  # how long slots beyond this worker's share are left for others

log = structlog.get_logger()


class Leaseholder:
    def __init__(self, host: WorkerHost, starter: Starter, late: LateResults) -> None:
        self._host, self._late = host, late
        self._engine = Executions(host)
        self._fast = FastPath(host, self._engine)
        self._trials = Trials(host, self._engine, self._fast)
        self._apart = Apart(host, starter, self._trials)
        self._looking_up: set[asyncio.Task[None]] = set()  # claimed runs' agents, or journals
        self._background: set[asyncio.Task[Any]] = set()
        self._wakes = OwedWakes(lambda reason: host.pool.query("send_wakes", reasons=[reason]))
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def work(self, stop: asyncio.Future[float], retire: asyncio.Future[None]) -> None:
        """Return when the lease is lost, or when the runs have been handed over.

        Calls in flight have the grace after `stop`, and after `retire` as long as they need.
        """
        lease = self._host.lease
        lease.start(self)
        writing = asyncio.create_task(self._host.writer.run(self._room, self._committed))
        draining = asyncio.create_task(self._drain_after(stop, retire))
        calling = asyncio.create_task(self._host.lines.call_waiters())
        tasks = [writing, asyncio.create_task(self._report()), calling, draining]
        try:
            done, _ = await asyncio.wait([*tasks, self._lost], return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(Fenced):
                done.pop().result()
            if lease.fault:
                raise lease.fault
            if not draining.done():
                log.warning("another worker has taken over", runs=len(self._engine.owned))
        finally:
            self._late.offer([*self._fast.lose_lease(), *self._engine.lose_lease()])
            for gone in self._apart.lose_lease():
                self._late.expect(gone)
            tasks.extend(self._wakes.sending.values())  # the lease's end wakes everyone
            for task in (*tasks, *self._looking_up):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await in_own_thread(lease.end)

    async def _drain_after(self, stop: asyncio.Future[float], retire: asyncio.Future[None]) -> None:
        either: list[asyncio.Future[Any]] = [stop, retire]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        _spawn(self._announce_draining(), self._background)
        self._engine.drain()
        self._apart.drain()
        either = [stop, drained := asyncio.create_task(self._drained())]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            # A moment more than the grace, for the commits of runs with no call in flight.
            await asyncio.wait_for(drained, self._host.settings.grace_seconds + 1)
        except TimeoutError:
            log.warning("the grace period is over", runs=len(self._engine.owned))
        finally:
            drained.cancel()

    async def _drained(self) -> None:
        host = self._host
        while True:
            await host.writer.settled()  # a claim may be on its way
            self._fast.promote_slow_runs(host.now())
            if busy := {*self._engine.tasks, *self._looking_up}:
                await asyncio.wait(busy)
            elif self._apart.busy:
                await asyncio.sleep(REPORT_SECONDS / 5)
            elif not self._fast.running:
                await host.writer.settled()
                return

    async def _announce_draining(self) -> None:
        with contextlib.suppress(DatabaseRefused):  # the writer meets the cause too, and says it
            await self._host.pool.query("start_draining", worker=self._host.worker)

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            now = self._host.now()
            self._fast.promote_slow_runs(now - MAX_FAST_CALL)
            self._engine.report(now)
            self._apart.report(now)

    def _room(self) -> int:
        if self._engine.draining or self._trials.open:
            return 0
        used = self._engine.slots_used() + len(self._fast.running) + len(self._looking_up)
        return max(0, self._host.settings.worker_capacity - used - self._apart.slots_used())

    def _committed(self, claims: Claims) -> None:
        outbox_written.set()
        for claimed in claims.runs:
            self._take_up(claimed, claims.number)
        self._fast.forget_stored()
        self._wakes.add(claims.wakes)
        writer = self._host.writer
        if claims.left_over and self._room():
            writer.claim_in(OTHERS_TURN_SECONDS * (1 + random.random()), greedy=True)
        if claims.next_due:
            writer.claim_in((claims.next_due - self._host.now()) / SECOND, greedy=False)

    def _take_up(self, claimed: Claimed, claim: int) -> None:
        run_id, journal, successor = claimed
        if journal == RESTS_HERE:
            _spawn(self._take_up_rested(claimed, claim), self._looking_up)
            return
        self._engine.resting.drop(run_id)
        try:
            rows = decode_journal(journal.split(SEPARATOR))
            assert isinstance(rows[0], Admit)
            if (name := rows[0].event.agent) not in self._host.agents:
                _spawn(self._take_up_renamed(name, claimed, claim), self._looking_up)
                return
            if self._fast.take(rows[0], rows[1:], claim, successor):
                return
            execution = self._engine.create(rows)
        except Exception as error:  # it does not decode, or its entries do not follow each other
            self._fast.running.pop(run_id, None)
            self._cannot_read(run_id, error)
            return
        record = execution.record
        runs_no_code = record.cancel and not execution.may_handle_cancel
        if record.suspect_until and not runs_no_code:
            self._apart.take(record, journal, claim)
        else:
            execution.recorder.journal_bytes = len(journal.encode())
            execution.let_rest(len(rows))
            self._engine.start(execution, claim)

    async def _take_up_rested(self, claimed: Claimed, claim: int) -> None:
        run_id = claimed.run_id
        try:
            if execution := await self._engine.resting.wake(run_id):
                self._engine.start(execution, claim)
                return
            rows = await self._host.pool.query("read_journal", run_id=run_id)
        except Exception as error:
            self._cannot_read(run_id, error)
            return
        self._take_up(claimed._replace(journal=SEPARATOR.join(row[0] for row in rows)), claim)

    def _cannot_read(self, run_id: str, error: Exception) -> None:
        self._engine.quarantine(run_id, f"this Keylane cannot read its record: {describe(error)}")

    async def _take_up_renamed(self, name: str, claimed: Claimed, claim: int) -> None:
        """For a name that was given after this worker started."""
        if await self._host.agent_named(name):
            self._take_up(claimed, claim)
        else:
            self._engine.quarantine(claimed.run_id, "its agent was removed")

    async def _recheck(self, run_id: str) -> None:
        if (failed := await recheck(self._host, run_id)) is not None:
            await self._host.pool.query("note_recheck", run_id=run_id, failed=failed)
        else:
            await self._host.pool.query("note_not_checked", run_id=run_id)

    # As the lease's `Listener`

    def work_may_be_ready(self, overdue: bool) -> None:
        self._host.writer.claim(overdue)

    def notified(self, notifications: list[Notification], rechecks: list[str]) -> None:
        for notification in notifications:
            self._engine.notify(*notification)
            self._apart.notify(*notification)
        for run_id in rechecks:
            _spawn(self._recheck(run_id), self._background)

    def limit_engaged(self) -> None:
        self._host.lines.look()

    def lease_regained(self) -> None:
        self._engine.report(self._host.now(), at_once=True)
        self._apart.tell("lease_regained")

    def lease_lost(self) -> None:
        self._lost.set_result(None)


def _spawn(work: Coroutine[Any, Any, Any], tasks: set[asyncio.Task[Any]]) -> None:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
