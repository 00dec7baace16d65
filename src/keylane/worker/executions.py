"""The runs that a worker has on the engine: their tasks, notifications and heartbeats."""

import asyncio
from functools import partial

from keylane.agents.code import run_agent
from keylane.clock import SECOND
from keylane.engine.execution import Execution
from keylane.engine.lifecycle import execute_run, quarantine_change
from keylane.engine.step import Begun, Step
from keylane.journal.entries import Row
from keylane.journal.logs import RunLog
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.tracing import current as tracing
from keylane.worker.host import DatabaseHost
from keylane.worker.resting import RestingRuns

MAX_HEARTBEAT_GAP = 30
REPORT_SECONDS = 0.5  # how often `progress()` is passed on


class Executions:
    draining = False

    def __init__(self, host: DatabaseHost) -> None:
        self._host = host
        self.owned: dict[str, tuple[Execution, int]] = {}  # with the commit that claimed each
        self.tasks: dict[asyncio.Task[None], Execution] = {}  # until the last commit is in
        self.resting = RestingRuns(host.read_on)

    def slots_used(self) -> int:
        return sum(not execution.lingering for execution, _ in self.owned.values())

    def create(
        self, rows: list[Row], begun: Begun | None = None, log: RunLog | None = None
    ) -> Execution:
        host, record = self._host, Record(rows)
        recorder = Recorder(record, host.now, host.worker)
        recorder.log = log or recorder.log
        return Execution(host, host.agents[record.event.agent], recorder, begun)

    def start(self, execution: Execution, claim: int) -> asyncio.Task[None]:
        run_id = execution.record.event.run_id
        self.owned[run_id] = execution, claim
        if self.draining:
            execution.leave()
        task = asyncio.create_task(
            execute_run(execution, run_agent, partial(self._release, execution)),
            context=tracing.tracer.for_replays(execution.record) if tracing.tracer else None,
        )
        self.tasks[task] = execution
        task.add_done_callback(self.tasks.pop)
        return task

    def _release(self, execution: Execution) -> None:
        self.owned.pop(execution.record.event.run_id, None)
        if execution.resting and self.draining:
            execution.stop_resting()
        elif execution.resting:
            self.resting.keep(execution)

    def quarantine(self, run_id: str, reason: str) -> None:
        self._host.commit(quarantine_change(run_id, self._host.now(), [reason]))

    def notify(self, run_id: str, claim: int, count: int, request: str | None) -> None:
        if (owned := self.owned.get(run_id)) and owned[1] == claim:
            owned[0].notify(count, request)

    def report(self, now: int, *, at_once: bool = False) -> None:
        """Pass on what `progress()` was told, or else a heartbeat if one is due."""
        self.resting.expire(now)
        for execution, _ in self.owned.values():
            if not execution.has_saved:
                continue
            reporter = execution.recorder.reporter
            reporter.send_progress()
            gap = min(execution.agent.spec.health.stuck_after / 4, MAX_HEARTBEAT_GAP)
            if at_once or now - reporter.heard_at > gap * SECOND:
                reporter.heartbeat()
            if reporter.outgoing or execution.recorder.has_said:
                execution.save()

    def drain(self) -> None:
        self.draining = True
        self.resting.clear()
        for execution, _ in self.owned.values():
            execution.leave()

    def lose_lease(self) -> list[Step]:
        steps = [step for execution in self.tasks.values() for step in execution.lose_lease()]
        for task in self.tasks:
            task.cancel()
        self.resting.clear()
        return steps
