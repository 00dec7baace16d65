"""A worker's work under one lease: it claims runs, hosts them, and hands them over."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
import structlog

from keylane.agents.code import run_agent
from keylane.artifacts.store import Artifacts
from keylane.clock import SECOND
from keylane.engine.calls import CallExecutor
from keylane.engine.execution import Execution
from keylane.engine.lifecycle import attend, quarantining
from keylane.engine.recheck import recheck
from keylane.journal import entries as e
from keylane.journal.changes import Change, Move, as_text
from keylane.journal.failures import describe
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.journal.sessions import SessionStore
from keylane.messages.conversations import Models
from keylane.messages.dispatch import Admit
from keylane.project.model import Agent, Project
from keylane.project.renames import Names
from keylane.settings import Settings
from keylane.store import outbox
from keylane.store.arguments import SEPARATOR
from keylane.store.pool import Pool
from keylane.store.sessions import PostgresSessions
from keylane.worker.late_results import LateResults
from keylane.worker.lease import Lease, Mail, in_own_thread
from keylane.worker.short_cut import ShortCut
from keylane.worker.writer import Claimed, Claims, Fenced, Writer

REPORT_SECONDS = 0.5  # how often `progress()` is passed on
MAX_HEARTBEAT_GAP = 30
SHORT_RUN_TIME = SECOND // 4
OTHERS_TURN_SECONDS = 0.03  # how long slots beyond this worker's share are left for others

log = structlog.get_logger()


class Leaseholder:
    """It is the `Host` of its runs, and the `Listener` of its lease."""

    def __init__(
        self,
        settings: Settings,
        project: Project,
        worker: int,
        caller: CallExecutor,
        artifacts: Artifacts,
        pool: Pool,
        models: Models,
        names: Names,
    ) -> None:
        self.worker = worker
        self.project = project
        self.names = names
        self.lease_seconds = settings.lease_seconds
        self.max_journal_bytes = settings.max_journal_mb * 2**20
        self.caller = caller
        self.artifacts = artifacts
        self.pool = pool
        self.models = models
        self.sessions: SessionStore = PostgresSessions(pool)
        self.lease = Lease(settings, project.deployment, worker, self)
        self._settings = settings
        self._agents = names.agents(project)
        self._loop = asyncio.get_running_loop()
        self._writer = Writer(settings, worker, self._room, self._committed)
        self._holding: dict[str, Execution] = {}  # the runs that are this worker's
        self._short = ShortCut(self)  # and those on the short cut
        self._naming: set[asyncio.Task[None]] = set()  # and those whose agent is being looked up
        self._lingering: set[str] = set()
        self._attending: dict[asyncio.Task[None], Execution] = {}  # until the last commit is in
        self._errands: set[asyncio.Task[Any]] = set()
        self._timers: dict[bool, asyncio.TimerHandle] = {}
        self._draining = False
        self._lost: asyncio.Future[None] = self._loop.create_future()

    async def work(self, stop: asyncio.Future[float], late: LateResults) -> None:
        """Return when the lease is lost, or when the runs have been handed over after `stop`."""
        self.lease.start()
        writing = asyncio.create_task(self._writer.run())
        reporting = asyncio.create_task(self._report())
        draining = asyncio.create_task(self._drain_after(stop))
        tasks = [writing, reporting, draining]
        try:
            done, _ = await asyncio.wait([*tasks, self._lost], return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(Fenced):
                done.pop().result()
            if self.lease.fault:
                raise self.lease.fault
            if not draining.done():
                log.warning("another worker has taken over", runs=len(self._holding))
        finally:
            late.offer(self._short.lose_lease())
            for task, execution in list(self._attending.items()):
                late.offer(execution.lose_lease())
                task.cancel()
            for task in (*tasks, *self._naming):
                task.cancel()
            for timer in self._timers.values():
                timer.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await in_own_thread(self.lease.end)

    async def _drain_after(self, stop: asyncio.Future[float]) -> None:
        await asyncio.shield(stop)
        self._draining = True
        self._errand(self.pool.query("start_draining", worker=self.worker))
        for execution in self._holding.values():
            execution.leaving = True
        try:
            # A moment more than the grace, for the commits of runs with no call in flight.
            async with asyncio.timeout(self._settings.grace_seconds + 1):
                while True:
                    await self._writer.settled()  # a claim may be on its way
                    self._short.detour_slow(self.now())
                    if busy := {*self._attending, *self._naming}:
                        await asyncio.wait(busy)
                    elif not self._short.running:
                        await self._writer.settled()
                        return
        except TimeoutError:
            log.warning("the grace period is over", runs=len(self._holding))

    def _room(self) -> int:
        if self._draining:
            return 0
        executing = len(self._holding) + len(self._short.running) - len(self._lingering)
        return max(0, self._settings.worker_capacity - executing - len(self._naming))

    def _committed(self, claims: Claims) -> None:
        outbox.outbox_written.set()
        for claimed in claims.runs:
            self._take_up(claimed, claims.number)
        self._short.forget_stored()
        if claims.left_over and self._room():
            self._claim_in(OTHERS_TURN_SECONDS * (1 + random.random()), greedy=True)
        if claims.next_due:
            self._claim_in((claims.next_due - self.now()) / SECOND, greedy=False)

    def _claim_in(self, seconds: float, greedy: bool) -> None:
        when = self._loop.time() + max(seconds, 0) + 0.001
        timer = self._timers.get(greedy)
        if seconds > 2 or (timer and timer.when() <= when):  # the lease's tick comes sooner
            return
        if timer:
            timer.cancel()

        def claim() -> None:
            del self._timers[greedy]
            self._writer.claim(greedy)

        self._timers[greedy] = self._loop.call_at(when, claim)

    def _take_up(self, claimed: Claimed, claim: int) -> None:
        run_id, journal, successor = claimed
        try:
            rows = e.decode_journal(journal.split(SEPARATOR))
            if isinstance(rows[0], Admit) and (name := rows[0].event.agent) not in self._agents:
                task = self._loop.create_task(self._take_up_renamed(name, claimed, claim))
                self._naming.add(task)
                task.add_done_callback(self._naming.discard)
                return
            if self._short.take_begun(rows, claim, successor):
                return
            if not self._draining and self._short.take(rows, claim, successor):
                return
            execution = self.execution(rows, claim)
        except Exception as error:  # it does not decode, or its entries do not follow each other
            self._short.running.pop(run_id, None)
            self.quarantine(run_id, f"this Keylane cannot read its record: {describe(error)}")
            return
        execution.recorder.journal_bytes = len(journal.encode())
        self.attend(execution)

    async def _take_up_renamed(self, name: str, claimed: Claimed, claim: int) -> None:
        """For a name that was given after this worker started."""
        if await self.agent_named(name):
            self._take_up(claimed, claim)
        else:
            self.quarantine(claimed[0], "its agent was removed")

    def quarantine(self, run_id: str, reason: str) -> None:
        self.commit(quarantining(run_id, self.now(), [reason]))

    def execution(self, rows: list[e.Row], claim: int) -> Execution:
        record = Record(rows)
        agent = self._agents[record.event.agent]
        execution = Execution(self, agent, Recorder(record, self.now, self.worker))
        execution.leaving, execution.claim = self._draining, claim
        return execution

    def attend(self, execution: Execution) -> None:
        run_id = execution.record.event.run_id
        self._holding[run_id] = execution

        def let_go() -> None:
            self._holding.pop(run_id, None)
            self._lingering.discard(run_id)

        task = self._loop.create_task(attend(execution, run_agent, let_go))
        self._attending[task] = execution
        task.add_done_callback(self._attending.pop)

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            now = self.now()
            self._short.detour_slow(now - SHORT_RUN_TIME)
            for execution in self._holding.values():
                if not execution.has_saved:
                    continue
                reporter = execution.recorder.reporter
                reporter.send_progress()
                gap = min(execution.agent.spec.health.stuck_after / 4, MAX_HEARTBEAT_GAP)
                if now - reporter.heard_at > gap * SECOND:
                    reporter.heartbeat()
                if reporter.outgoing:
                    execution.save()

    def _errand(self, work: Coroutine[Any, Any, Any]) -> None:
        task = self._loop.create_task(work)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    # As the lease's listener

    def _from_lease(self, action: Callable[..., object], *arguments: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(action, *arguments)

    def work_may_be_ready(self, overdue: bool) -> None:
        self._from_lease(self._writer.claim, overdue)

    def mail_arrived(self, mail: Mail) -> None:
        self._from_lease(self._deliver, mail)

    def rechecks_arrived(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            self._from_lease(self._errand, recheck(self, run_id, self._note_recheck))

    async def _note_recheck(self, run_id: str, failed: bool) -> None:
        await self.pool.query("note_recheck", run_id=run_id, failed=failed)

    def lease_lost(self) -> None:
        self._from_lease(self._lost.set_result, None)

    def _deliver(self, mail: Mail) -> None:
        for run_id, claim, count, request in mail:
            execution = self._holding.get(run_id)
            if execution and execution.claim == claim:
                execution.deliver_mail(count, request)

    # As the runs' host

    def now(self) -> int:
        return time.time_ns() // 1000 + self.lease.clock_offset

    def commit(self, change: Change) -> asyncio.Future[None]:
        if type(change.move) is Move and change.move.state == "lingering":
            self._lingering.add(change.run_id)
        return self._writer.submit(change)

    async def confirm_lease(self) -> None:
        while not self.lease.held:
            await asyncio.sleep(0.02)

    async def decision(self, token: str) -> e.Decision | None:
        rows = await self.pool.query("read_decision", token=token, expired=as_text(e.EXPIRED))
        return msgspec.json.decode(rows[0][0], type=e.Decision) if rows and rows[0][0] else None

    async def journal(self, run_id: str) -> list[e.Row]:
        return e.decode_journal(
            row[0] for row in await self.pool.query("read_journal", run_id=run_id)
        )

    async def agent_named(self, name: str) -> Agent | None:
        if name not in self._agents:
            await self._read_names()
        return self._agents.get(name)

    async def _read_names(self) -> None:
        self.names = Names(dict(await self.pool.query("read_renames")))
        self._agents |= self.names.agents(self.project)

    async def plan(self, deployment: str, agent: str) -> dict[str, str]:
        await self._read_names()  # that deployment may have renamed a sequence's member
        rows = await self.pool.query("read_definition", deployment=deployment, agent=agent)
        return dict(msgspec.json.decode(rows[0][0])["plan"]) if rows else {}
