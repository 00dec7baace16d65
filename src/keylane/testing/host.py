"""A worker that lives in the test's process, keeps its runs in memory, and can be made to crash."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from keylane.agents.code import run_agent
from keylane.calls.call import Call, Processes
from keylane.calls.limits import Limits
from keylane.clock import SECOND
from keylane.engine import deliverable
from keylane.engine.child_rows import Answer
from keylane.engine.execution import Execution
from keylane.engine.lifecycle import execute_run
from keylane.engine.step import Step
from keylane.journal import entries as e
from keylane.journal.changes import Change, Emit, End, Move, Outgoing
from keylane.journal.conversation.deferrals import DEFERRAL, Known
from keylane.journal.logs import listen_to
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.journal.sessions import SessionStore
from keylane.journal.state.rows import StateRow
from keylane.messages.conversations import Models
from keylane.project.model import Agent
from keylane.project.plan import Definition
from keylane.testing.environment import Environment
from keylane.testing.isolation import InThisProcess, interrupting_overruns
from keylane.testing.lifespans import enter_lifespan
from keylane.testing.loop import executor, run
from keylane.testing.points import Point, Points

# How long a call that a crash has cut off gets to reach its destination.
STRAGGLER_SECONDS = 2
# How long a call that waits for a child must ask for nothing more, before the children get a turn.
QUIET_SECONDS = 0.01


@dataclass
class Arrival:
    """A newer event, which comes as a run calls this tool, or else at its first step of work."""

    run_id: str
    during: str | None
    may_restart: Callable[[Record], bool] = lambda _: True  # by the rules of its lane

    def comes_with(self, entry: e.Entry) -> bool:
        if not isinstance(entry, e.Asked):
            return False
        if self.during is None:
            return entry.kind in ("tool", "model", "sleep")
        return entry.kind in ("tool", DEFERRAL) and f".{entry.name}".endswith(f".{self.during}")


@dataclass
class Trial:
    """Where one run is to crash, and what it did that its journal does not show."""

    crashes: Collection[Point] = ()
    points: Points = field(default_factory=Points)
    crashed: list[Point] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)  # by the attempt's effect token
    contexts: dict[str, object] = field(default_factory=dict)  # that those calls were given
    arrival: Arrival | None = None  # until it has come


class MemoryHost:
    """Hosts one execution of one run."""

    def __init__(self, environment: Environment, agent: Agent, trial: Trial, worker: int) -> None:
        settings = environment.settings
        self.worker = worker
        self.project = environment.project
        self.names = environment.names
        self.models: Models = environment.models(agent)
        self.sessions: SessionStore = environment.memory.sessions
        self.limits: Limits = environment.memory.limits
        self.lease_seconds = settings.lease_seconds
        self.max_journal_bytes = settings.max_journal_mb * 2**20
        self.artifacts = environment.artifacts
        self._environment = environment
        self._agent = agent
        self._memory = environment.memory
        self._trial = trial
        self._crashed = False
        self._move: Move | End | None = None
        self._task: asyncio.Task[None] | None = None
        self._deadlines: dict[asyncio.Event, int] = {}  # of the waits for children within its calls
        self._waits_changed = asyncio.Event()
        self.paused = False  # with a call that waits for a child. `execute` then goes on

    def execute(self, run_id: str) -> Move | End | None:
        """Execute the run until it lets go of the worker. None means that the worker crashed."""
        with self._hosting():
            run(self._execute(run_id))
        if self.paused:
            return Move(run_id, "waiting", min(self._deadlines.values(), default=self.now()))
        return self._move

    def recheck(self, run_id: str) -> None:
        async def check() -> None:
            self._take_up(run_id)
            await deliverable.recheck(self, run_id)

        with self._hosting():
            run(check())

    @contextmanager
    def _hosting(self) -> Iterator[None]:
        self.project.code.activate()  # another sandbox may have been used since
        listen_to(self.project.directory)
        enter_lifespan(self.project.code)
        level = logging.root.level
        logging.root.setLevel(min(level, logging.INFO))
        try:
            with interrupting_overruns(self.lease_seconds):
                yield
        finally:
            logging.root.setLevel(level)

    def _take_up(self, run_id: str) -> None:
        self.executor = executor()
        self.processes: Processes = InThisProcess(self.executor)
        record = Record(self._memory.rows(run_id))
        self.execution = Execution(self, self._agent, Recorder(record, self.now, self.worker))

    async def _execute(self, run_id: str) -> None:
        if self._task:
            self.paused = False
            for news in (it for it, until in self._deadlines.items() if until <= self.now()):
                news.set()
            cancel = Record(self._memory.rows(run_id)).cancel
            request = cancel and ("force" if cancel.detail.get("force") else "cancel")
            self.execution.notify(self.execution.notifications + 1, request or None)
        else:
            self._take_up(run_id)
            journal = self._memory.journals[run_id]
            self.execution.recorder.journal_bytes = sum(len(body.encode()) for body in journal)
            self._task = asyncio.create_task(execute_run(self.execution, run_agent, lambda: None))
            self._task.add_done_callback(lambda _: self._waits_changed.set())
        while not self._task.done():
            self._waits_changed.clear()
            try:
                async with asyncio.timeout(QUIET_SECONDS if self._deadlines else None):
                    await self._waits_changed.wait()
            except TimeoutError:
                if self._deadlines:
                    self.paused = True
                    return
        if self._crashed:
            await self._await_stragglers()
        else:
            self._task.result()

    async def _await_stragglers(self) -> None:
        calls = [step.call for step in self.execution.steps.values() if step.call]
        deadline = self.execution.loop.time() + STRAGGLER_SECONDS
        while not all(call.done for call in calls) and self.execution.loop.time() < deadline:
            await asyncio.sleep(0.001)
        for call in calls:
            call.interrupt()

    def now(self) -> int:
        return self._memory.now()

    async def sleep(self, seconds: float) -> None:
        self._memory.skip_to(self.now() + round(seconds * SECOND))

    def commit(self, change: Change) -> asyncio.Future[None]:
        stored: asyncio.Future[None] = self.execution.loop.create_future()
        if self._crashed:
            return stored
        row = e.decode_journal([change.checkpoint.decode()])[0] if change.checkpoint else None
        entries = row.entries if isinstance(row, e.Checkpoint) else []
        passed = self._trial.points.of(entries, self.execution.record)
        crash = next((point for point in passed if point in self._trial.crashes), None)
        if not crash or crash.stored:
            self._memory.apply(change)
            self._interrupt(change.run_id, entries)
            if change.move and getattr(change.move, "state", None) != "lingering":
                self._move = change.move
        if crash:
            self._trial.crashed.append(crash)
            self._crashed = True
            assert self._task
            self._task.cancel()
        else:
            stored.set_result(None)
        return stored

    def _interrupt(self, run_id: str, entries: list[e.Entry]) -> None:
        if (arrival := self._trial.arrival) and any(map(arrival.comes_with, entries)):
            self._trial.arrival, execution = None, self.execution
            if not arrival.may_restart(execution.record):
                return
            self._memory.note(run_id, "interrupted", run_id=arrival.run_id)
            request = f"restart {arrival.run_id} {self.now()}"
            execution.loop.call_soon(execution.notify, execution.notifications + 1, request)

    async def confirm_lease(self) -> None:
        """Every call passes here just before it starts."""
        if self._crashed:
            await asyncio.Future()
        task = asyncio.current_task()
        for step in self.execution.steps.values():
            if step.task is task and step.state.phase == "attempted":
                self.execution.loop.call_soon(self._record_call, step, step.call)

    def _record_call(self, step: Step, earlier: Call | None) -> None:
        if step.call and step.call is not earlier:
            self._trial.calls[step.state.effect_token] = step.call
            self._trial.contexts[step.state.effect_token] = (step.keywords or {}).get("context")

    async def decision(self, token: str) -> e.Decision | None:
        await asyncio.sleep(0.001)  # as with a database, other steps move on meanwhile
        return self._memory.decision(token)

    async def decisions(self, run_id: str, tokens: list[str]) -> dict[str, e.Decision]:
        await asyncio.sleep(0.001)
        return self._memory.decisions(run_id, tokens)

    async def approvals_of(self, call: str) -> list[Known]:
        await asyncio.sleep(0.001)
        return self._memory.approvals_of(call)

    async def tools_put_off(self, prefix: str) -> list[str]:
        waits = self._memory.waits.values()
        return list({it.name for it in waits if it.call and it.call.startswith(prefix)})

    async def journal(self, run_id: str) -> list[e.Row]:
        return self._memory.rows(run_id)

    async def child_id(self, id: str) -> str | None:
        return self._memory.children.run_id(id)

    async def child_links(self, prefix: str) -> list[str]:
        rows = self._memory.children.rows.values()
        return [row.id for row in rows if row.holder and row.id.startswith(prefix)]

    async def children_with_approvals(self, parent: str) -> list[str]:
        return [
            row.id
            for row in self._memory.children.awaited_by[parent].values()
            for wait in self._memory.undecided(row.holder or "")
            if wait.kind == "approval" and not wait.outlives
        ]

    async def await_children(self, news: asyncio.Event, until: int) -> None:
        self._deadlines[news] = until
        self._waits_changed.set()
        try:
            await news.wait()
        finally:
            del self._deadlines[news]
            self._waits_changed.set()

    async def child_answers(self, parent: str, after: int) -> list[Answer]:
        return self._memory.children.answers(parent, after)

    async def state(self, lane: str) -> StateRow:
        return self._memory.states.read(lane)

    async def inherit_emits(self, records: list[Emit]) -> list[Outgoing]:
        return []  # a sandbox's topics take each record at once

    async def agent_named(self, name: str) -> Agent | None:
        return self._environment.agents.get(name)

    async def definition(self, deployment: str, agent: str) -> Definition:
        names, plans = (agent, *self.names.others(agent)), self._environment.definitions
        return next(
            filter(None, (plans.get((deployment, name)) for name in names)), Definition({}, None)
        )
