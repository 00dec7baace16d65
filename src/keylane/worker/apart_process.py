"""A process in which runs go on apart, from the inside: the engine, on its worker's connections."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import uvloop

from keylane.agents.llm.models import Providers
from keylane.agents.mcp.addresses import require_servers
from keylane.artifacts.store import Artifacts
from keylane.calls import frames
from keylane.calls.executor import CallExecutor
from keylane.journal.changes import Change
from keylane.journal.entries import decode_journal
from keylane.processes.channel import Message
from keylane.processes.metrics import ChildMetrics
from keylane.processes.parent import Parent
from keylane.project.renames import Names
from keylane.store.arguments import SEPARATOR
from keylane.worker import hosting
from keylane.worker.executions import REPORT_SECONDS, Executions
from keylane.worker.host import DatabaseHost
from keylane.worker.late_results import LateResults
from keylane.worker.starter import Starter
from keylane.worker.tool_processes import ToolProcesses
from keylane.worker.vitals import Vitals


def main() -> None:
    Parent().serve(lambda parent: uvloop.run(_Runner(parent).serve()))


class _Requests:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Future[Any]] = {}

    def ask(self, name: str, *arguments: Any) -> asyncio.Future[Any]:
        number = next(self._numbers)
        self._parent.send(name, number, *arguments)
        answer = self._open[number] = asyncio.get_running_loop().create_future()
        return answer

    def answered(self, number: int, result: Any, error: Exception | None) -> None:
        if (answer := self._open.pop(number)).cancelled():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(result)

    async def query(self, name: str, **parameters: object) -> list[Any]:
        rows: list[Any] = await self.ask("query", name, parameters)
        return rows


@dataclass
class _Host(DatabaseHost):
    pool: _Requests
    clock_offset: int = 0

    def now(self) -> int:
        return time.time_ns() // 1000 + self.clock_offset

    def commit(self, change: Change) -> asyncio.Future[None]:
        return self.pool.ask("commit", change)

    async def confirm_lease(self) -> None:
        await self.pool.ask("confirm_lease")


class _Runner:
    """It has a method for each of the worker's messages."""

    def __init__(self, parent: Parent) -> None:
        self._parent, began = parent, time.monotonic()
        self._settings = hosting.settings_of(parent.expect("start"))
        _, self._worker = parent.expect("host")
        parent.send("loading")
        self._project = hosting.load(parent)
        self._metrics = ChildMetrics()
        took = time.monotonic() - began
        self._starter = Starter(parent.launch, self._settings, self._metrics, took)
        self._requests = _Requests(parent)
        self.on_answer = self._requests.answered
        self._late = LateResults(self._requests)

    async def serve(self) -> None:
        settings, project, loop = self._settings, self._project, asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = loop.create_future()
        require_servers(project, project.agents.values())
        executor, processes = CallExecutor(), ToolProcesses(self._starter)
        resources = Artifacts(settings), Providers(settings, project), executor, processes
        self._host = _Host(settings, project, Names(), *resources, self._requests, self._worker)
        self._engine = Executions(self._host)
        self._parent.follow(lambda message: loop.call_soon_threadsafe(self._heard, message))
        async with hosting.lifespan_of(project, executor, self._stopped, self.on_stop):
            self._threads_at_start = frames.threads_in_project()
            vitals = Vitals(settings.lease_seconds, executor, partial(self._parent.send, "alive"))
            self._parent.send("ready")
            while not (await asyncio.wait([self._stopped], timeout=REPORT_SECONDS))[0]:
                self._engine.report(self._host.now())
                if vitals.holds_up_runs:  # that share it. They hand over, or go on alone
                    self._parent.send("blocked")
            self._engine.drain()
            if self._engine.tasks:
                await asyncio.wait(self._engine.tasks)
            await self._late.wait(None)
            await self._starter.stop_all()

    def _heard(self, message: Message) -> None:
        getattr(self, f"on_{message[0]}")(*message[1:])

    def on_take(self, journal: str, claim: int, clock_offset: int, names: Names) -> None:
        self._host.know(names)
        self._host.clock_offset = clock_offset
        execution = self._engine.create(decode_journal(journal.split(SEPARATOR)))
        execution.recorder.journal_bytes = len(journal.encode())
        self._engine.start(execution, claim).add_done_callback(self._ended)

    def _ended(self, _: object) -> None:
        if not self._engine.tasks:
            self._parent.send("metrics", self._metrics.collect())
            self._parent.send("free", not self._has_leftovers())

    def _has_leftovers(self) -> bool:
        started = frames.threads_in_project() - self._threads_at_start
        return bool(started or self._host.executor.threads.abandoned)

    def on_notify(self, *notification: Any) -> None:
        self._engine.notify(*notification)

    def on_make_room(self) -> None:
        for execution, _ in self._engine.owned.values():
            execution.leave_when_cleared()

    def on_lease_regained(self) -> None:
        self._engine.report(self._host.now(), at_once=True)

    def on_drain(self) -> None:
        self._engine.drain()

    def on_lose_lease(self) -> None:
        self._late.offer(self._engine.lose_lease())
        self.on_stop()

    def on_signalled(self) -> None:
        """The worker decides when it stops."""

    def on_stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)
