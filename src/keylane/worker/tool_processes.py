"""The pool behind `isolation: process`. Each of its processes makes one call at a time."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from keylane import metrics
from keylane.calls import transport
from keylane.calls.call import Call, Order, Process
from keylane.calls.executor import is_async
from keylane.errors import PermanentError, TransientError
from keylane.journal.entries import LogLine
from keylane.processes.deaths import Death
from keylane.project.builtin.triggers import Answer
from keylane.worker.starter import Helper, Starter

IDLE_SECONDS = 300
UNWINDING_SECONDS = 1  # for an async call that is cancelled, before its process is killed

log = structlog.get_logger()


class ToolProcesses:
    def __init__(self, starter: Starter) -> None:
        self.starter = starter
        self._all: set[ToolProcess] = set()
        self._idle: dict[ToolProcess, asyncio.TimerHandle] = {}
        self._waiting: deque[asyncio.Future[Process]] = deque()

    def reserve(self) -> asyncio.Future[Process]:
        reserved: asyncio.Future[Process] = asyncio.get_running_loop().create_future()
        self._waiting.append(reserved)
        self.share_out()
        return reserved

    def free(self, process: "ToolProcess") -> None:
        self._idle[process] = process.loop.call_later(IDLE_SECONDS, self._expire, process)
        self.share_out()

    def forget(self, process: "ToolProcess") -> None:
        self._all.discard(process)
        if timer := self._idle.pop(process, None):
            timer.cancel()
        if not process.ready and (waiter := self._next_waiter()):
            waiter.set_result(process)  # its call fails, with the cause
        self.share_out()

    def _expire(self, process: "ToolProcess") -> None:
        del self._idle[process]
        process.stop()

    def _next_waiter(self) -> asyncio.Future[Process] | None:
        while self._waiting and self._waiting[0].done():
            self._waiting.popleft()
        return self._waiting.popleft() if self._waiting else None

    def share_out(self) -> None:
        while self._idle and (waiter := self._next_waiter()):
            process, timer = self._idle.popitem()
            timer.cancel()
            waiter.set_result(process)
        if not self._waiting:
            return
        # Their number doubles, so a burst of quick calls does not start the whole pool.
        ready = sum(process.ready for process in self._all)
        wanted = min(ready + len(self._waiting), 2 * ready or 1)
        # If they all wait for children, those may need a process too.
        most = max(self.starter.settings.max_processes, 1 + sum(it.waits for it in self._all))
        for _ in range(min(wanted, most) - len(self._all)):
            self._all.add(ToolProcess(self))


class ToolProcess(Helper):
    module = "keylane.worker.tool_process"
    kind = "tool"
    _call: Call | None = None
    _death: Death | None = None

    def __init__(self, pool: ToolProcesses) -> None:
        self._pool = pool
        self._triggers: dict[int, asyncio.Task[None]] = {}
        super().__init__(pool.starter)

    @property
    def busy(self) -> bool:
        return self._call is not None

    @property
    def waits(self) -> bool:
        return bool(self._triggers)

    def start(self, order: Order, on_done: Callable[[], None]) -> Call:
        call = Call(order, on_done, self._interrupt)
        if not self.ready:
            why = self.failure or (self._death and f"it {self._death.cause}")
            call.withdraw(TransientError(f"it was not called, as its process did not start: {why}"))
        elif self._death or self.stopping:
            call.withdraw()
        else:
            self._send(call)
        return call

    def _send(self, call: Call) -> None:
        try:
            packed = transport.pack_order(call.order)
        except PermanentError as refusal:
            call.withdraw(refusal)
            self.release()
            return
        call.begin()
        self._call, who = call, call.order.who
        assert who
        speaker = who.log.run_id, who.log.agent, who.log.secrets, who.log.trace
        terms = call.order.writes, call.order.on_trigger is not None
        self.send("call", packed, (*speaker, who.step, who.name, who.asked_at), *terms)

    def release(self) -> None:
        if self.ready and not (self._death or self.stopping):
            self._pool.free(self)

    def _interrupt(self, call: Call) -> None:
        if is_async(call.order.function):
            self.send("interrupt")
            self.loop.call_later(UNWINDING_SECONDS, self._kill_in, call)
        else:
            self._kill_in(call)

    def _kill_in(self, call: Call) -> None:
        if call is self._call:
            self.kill()

    def on_ready(self) -> None:
        super().on_ready()
        self.release()

    def on_said(self, line: LogLine) -> None:
        if self._call and self._call.order.who:
            self._call.order.who.log.keep(line)

    def on_progress(self, reports: list[tuple[str, object]]) -> None:
        if self._call and (report := self._call.order.on_progress):
            for milestone, value in reports:
                report(milestone, value)

    def on_trigger(self, number: int, name: str, arguments: bytes) -> None:
        assert self._call and self._call.order.on_trigger
        asked = self._call.order.on_trigger
        task = self.loop.create_task(self._answer(number, partial(asked, name, arguments)))
        task.add_done_callback(lambda _: self._triggers.pop(number))
        self._triggers[number] = task
        self._pool.share_out()

    async def _answer(self, number: int, ask: Callable[[], Awaitable[Answer]]) -> None:
        try:
            answer, error = await ask(), None
        except Exception as refusal:
            answer, error = {}, str(refusal)
        if not self._death:
            self.send("answer", number, answer, error)

    def on_trigger_dropped(self, number: int) -> None:
        if task := self._triggers.get(number):
            task.cancel()

    def on_returned(self, outcome: transport.Outcome, abandons_threads: bool, free: bool) -> None:
        call, self._call = self._call, None
        assert call
        transport.unpack_outcome(outcome, call)
        if abandons_threads:
            self.kill()
        elif free:
            self.release()
        call.finish()

    def on_free(self) -> None:
        self.release()

    def on_end(self, death: Death) -> None:
        self._death, call = death, self._call
        if not self.ready and (self.failure or not self.stopping):
            log.error("a tool's process did not start", cause=self.failure or death.cause)
        elif not self.stopping:
            metrics.LOST_PROCESSES.labels("tool").inc()
            run = call.order.who.log.ids if call and call.order.who else {}
            log.error("a tool's process was lost", **run, cause=death.cause)
        self._pool.forget(self)
        if call:
            self._call = None
            lost = transport.ProcessLost(f"its process {death.cause}", death.stack)
            call.error = asyncio.CancelledError() if call.interrupted else lost
            call.finish()
