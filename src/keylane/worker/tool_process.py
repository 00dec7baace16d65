"""A process of the pool behind `isolation: process`, from the inside."""

import asyncio
import itertools
import pickle
from functools import partial
from typing import Any

import uvloop

from keylane.calls import frames, transport
from keylane.calls.call import Call, Order
from keylane.calls.executor import CallExecutor
from keylane.errors import StepFailed
from keylane.journal.entries import LogLine
from keylane.journal.logs import RunLog, Speaker
from keylane.journal.receipts import note_progress, plain_progress
from keylane.processes.channel import Message
from keylane.processes.metrics import own_metrics
from keylane.processes.parent import Parent
from keylane.project.builtin.triggers import CALL_IS_OVER, Answer
from keylane.worker import hosting

REPORT_SECONDS = 0.25
METRICS_SECONDS = 1
LEFTOVER_SECONDS = 10  # a thread that outlasts its call by this long is taken to be a permanent one


def main() -> None:
    Parent().serve(lambda parent: uvloop.run(_Caller(parent).serve()))


class _ForwardedLog(RunLog):
    """The last lines before a crash are the ones that matter."""

    parent: Parent

    def keep(self, line: LogLine) -> None:
        super().keep(line)
        for each in self.take():
            self.parent.send_now("said", each)


class _Caller:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        hosting.settings_of(parent.expect("start"))
        parent.send("loading")
        self._project = hosting.load(parent)
        self._call: Call | None = None
        self._reported: dict[str, object] = {}
        self._numbers = itertools.count()
        self._triggers: dict[int, asyncio.Future[Answer]] = {}
        self._metrics: asyncio.TimerHandle | None = None

    async def serve(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._executor = CallExecutor()
        self._stopped: asyncio.Future[None] = loop.create_future()
        self._parent.follow(lambda message: loop.call_soon_threadsafe(self._heard, message))
        async with hosting.lifespan_of(self._project, self._executor, self._stopped, self._stop):
            self._permanent = frames.threads_in_project()
            self._parent.send("ready")
            await self._stopped
            while self._call:  # its lifespan has ended by itself
                await asyncio.sleep(REPORT_SECONDS)

    def _stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    def _heard(self, message: Message) -> None:
        if message[0] == "call":
            self._start(*message[1:])
        elif message[0] == "interrupt" and self._call:
            self._call.interrupt()
        elif message[0] == "answer":
            self._answered(*message[1:])
        elif message[0] == "stop":
            self._stop()

    async def _trigger(self, call: int, name: str, arguments: bytes) -> Answer:
        if not (self._call and call == self._call_number):
            raise StepFailed(CALL_IS_OVER)
        number = next(self._numbers)
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._triggers[number] = answer
        self._parent.send_now("trigger", number, name, arguments)
        try:
            return await answer
        finally:
            if self._triggers.pop(number, None):
                self._parent.send_now("trigger_dropped", number)

    def _answered(self, number: int, answer: Answer, error: str | None) -> None:
        if (waiter := self._triggers.pop(number, None)) and not waiter.done():
            waiter.set_result(answer) if error is None else waiter.set_exception(StepFailed(error))

    def _start(
        self, packed: bytes, speaker: tuple[Any, ...], writes: bool, may_trigger: bool
    ) -> None:
        run_id, agent, secrets, trace, *step = speaker
        log = _ForwardedLog(run_id, agent, trace=trace)
        log.secrets, log.parent, self._reported = secrets, self._parent, {}
        try:
            what = pickle.loads(packed)
        except BaseException as error:
            what = _refuse, (transport.not_sent(error),), {}
        progress = partial(note_progress, self._reported)
        order = Order(*what)._replace(who=Speaker(log, *step), on_progress=progress, writes=writes)
        self._call_number = next(self._numbers)
        if may_trigger:
            order = order._replace(on_trigger=partial(self._trigger, self._call_number))
        self._call = self._executor.start(order, self._returned)
        self._reporting = self._loop.call_later(REPORT_SECONDS, self._keep_reporting)

    def _keep_reporting(self) -> None:
        self._report()
        self._reporting = self._loop.call_later(REPORT_SECONDS, self._keep_reporting)

    def _report(self) -> None:
        reported = self._reported
        if reports := [plain_progress(name, reported.pop(name)) for name in list(reported)]:
            self._parent.send_now("progress", reports)

    def _returned(self) -> None:
        call, self._call = self._call, None
        assert call
        self._reporting.cancel()
        self._report()
        outcome, abandons = transport.pack_outcome(call), bool(self._executor.threads.abandoned)
        free = not frames.threads_in_project() - self._permanent
        self._parent.send_now("returned", outcome, abandons, free)
        if not free:
            self._outlast_threads(self._loop.time() + LEFTOVER_SECONDS)
        self._metrics = self._metrics or self._loop.call_later(METRICS_SECONDS, self._send_metrics)

    def _outlast_threads(self, until: float) -> None:
        """If one that a call has left behind crashes, no other run's call is here."""
        if (threads := frames.threads_in_project()) - self._permanent and self._loop.time() < until:
            self._loop.call_later(REPORT_SECONDS, self._outlast_threads, until)
        else:
            self._permanent = threads
            self._parent.send("free")

    def _send_metrics(self) -> None:
        self._metrics = None
        self._parent.send("metrics", own_metrics())


def _refuse(error: Exception) -> None:
    raise error
