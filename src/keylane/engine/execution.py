"""One stay of a run on a worker: from its claim until it ends, is suspended or is handed over."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any

from keylane.clock import SECOND
from keylane.engine.host import Host
from keylane.engine.replay import Replay
from keylane.engine.step import Abandoned, Begun, CutOff, Perform, Step
from keylane.engine.timers import DueTimers
from keylane.engine.values import Values
from keylane.engine.waits import sleep_step
from keylane.errors import AbortTool, Rejected, StepFailed, StopProcessing, WaitTimeout
from keylane.journal import entries as e
from keylane.journal.changes import End, Move
from keylane.journal.failures import describe
from keylane.journal.receipts import step_mark
from keylane.journal.recorder import Recorder
from keylane.project.model import Agent

_FAILURES: dict[type[Exception], e.Failure] = {
    Rejected: "rejected",
    WaitTimeout: "expired",
    Abandoned: "abandoned",
}


class Execution:
    claim = 0  # the number of the commit that claimed it
    mail = 0  # how many of the decisions and requests since the claim it has been told of
    leaving = False  # start nothing new here: the worker is stopping, or the slot is given up
    cancelled = False
    lingering = False
    begun: Begun | None = None  # the first step's attempt, until that step takes it over
    replay: Replay
    _closing = False  # the code's outcome is known, and only its calls remain to be settled
    _advancing = False
    _saved: asyncio.Future[None] | None = None
    _settled: asyncio.Future[None] | None = None

    def __init__(self, host: Host, agent: Agent, recorder: Recorder) -> None:
        self.host = host
        self.agent = agent
        self.recorder = recorder
        self.record = recorder.record
        self.values = Values(self.record.event.run_id, host.artifacts)
        self.loop = asyncio.get_running_loop()
        self.steps: dict[int, Step] = {}
        # Finished steps that wrote: those not yet in a commit, and those in each recent one.
        self._wrote: tuple[Step, ...] = ()
        self._writes: list[tuple[asyncio.Future[None], tuple[Step, ...]]] = []
        self._since = host.now()

    @property
    def has_saved(self) -> bool:
        """Until then, a failed check can still discard what this stay has added."""
        return self._saved is not None

    @cached_property
    def due_timers(self) -> DueTimers:
        return DueTimers(self.steps)

    def spent(self) -> int:
        return self.record.spent + self.host.now() - self._since

    def time_left(self) -> float | None:
        timeout = self.agent.spec.timeout
        return None if timeout is None else timeout - self.spent() / SECOND

    def limit_store_waits(self) -> None:
        """A moment past the timeout, so that the run knows of that first."""
        if (left := self.time_left()) is not None:
            self.values.deadline = self.loop.time() + left + 0.01

    def save(self, move: Move | End | None = None) -> asyncio.Future[None]:
        """Store everything so far."""
        if type(move) is End:
            writes = (step.write for step in self.steps.values())
            assert all(call.done for call in writes if call), "the key is held while a write runs"
        if move or self.recorder.pending or not self._saved:
            self._saved = self.host.commit(self.recorder.take(self.spent(), move))
            if self._wrote:
                self._writes = [each for each in self._writes if not each[0].done()]
                self._writes.append((self._saved, self._wrote))
                self._wrote = ()
        return self._saved

    async def drive(self, code: Callable[["Execution"], Coroutine[Any, Any, Any]]) -> None:
        """Return when no step needs this worker: they are all finished, or all parked."""
        assert self._settled is None, "a stay is driven once"
        self._settled = self.loop.create_future()
        self.replay = Replay(self.recorder, self.values, lambda delay: sleep_step(self, delay))
        self.replay.begin(code(self))
        left = self.time_left()
        timer = None if left is None else self.loop.call_later(max(left, 0), self._time_out)
        self.limit_store_waits()
        self._advance_soon()
        try:
            await self._settled
        finally:
            if timer:
                timer.cancel()
            for step in self.steps.values():
                step.task.cancel()

    def _advance_soon(self) -> None:
        if not self._advancing:
            self._advancing = True
            self.loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._advancing = False
        assert self._settled
        if self._settled.done():
            return
        replay = self.replay
        if not self._closing:
            try:
                replay.advance()
            except Exception as error:
                self._settled.set_exception(error)
                return
            if replay.divergence:
                self._settled.set_result(None)
                return
            wanted, replay.wanted = replay.wanted, {}
            for number, (perform, reports) in wanted.items():
                step = self.steps[number] = Step(self, self.record.steps[number], reports)
                step.task = self.loop.create_task(self._perform(step, perform))
            if replay.over or self.record.timed_out or self.cancelled:
                self._close("the run was cancelled" if self.cancelled else None)
            for number, step in self.steps.items():
                if not step.abandoned and replay.unwanted(number):
                    step.abandon()
            if wanted and len(wanted) == len(self.steps):
                return  # each of them stores or parks, so the last outcome shares its commit
        self.review()

    async def _perform(self, step: Step, perform: Perform) -> None:
        try:
            try:
                result, failure, error = await self._outcome(step, perform)
            except (StepFailed, Rejected, WaitTimeout, Abandoned, CutOff) as problem:
                failure = _FAILURES.get(type(problem), "failed")
                result, error = e.NOTHING, describe(problem)
                self.recorder.give_up(step.state, error)
            self._finish(step, result, failure, error)
        except asyncio.CancelledError:
            pass  # nobody awaits this task, and the traceback would keep a suspended run in memory
        except Exception as fault:
            assert self._settled
            if not self._settled.done():
                self._settled.set_exception(fault)

    async def _outcome(
        self, step: Step, perform: Perform
    ) -> tuple[e.Stored, e.Failure | None, str | None]:
        failure: e.Failure | None = None
        if step.journal_is_full and not self.begun:  # a sleep has no boundary of its own
            await step.boundary()
        try:
            value = await perform(step)
        except StopProcessing as stop:
            value, failure = stop.response, "stopped"
        except AbortTool as abort:
            value, failure = abort.result, "aborted"
        if type(value) is not e.Stored:
            value = await self.values.store(value, f"the result of {step.state.asked.name}")
        return value, failure, None

    def _finish(
        self, step: Step, result: e.Stored, failure: e.Failure | None, error: str | None
    ) -> None:
        asked, reporter = step.state.asked, self.recorder.reporter
        reporter.send_progress()
        mark = None
        if step.reports and failure != "abandoned":
            content = result.artifact or result.file
            answer = content.sha256.encode() if content else bytes(result.json)
            mark = step_mark(self.record.seed, asked.name, asked.digest, failure, answer)
        at = self.recorder.stamp()
        outcome = e.Finished(at, asked.step, result, failure, error, step.context, mark, step.usage)
        self.recorder.add(outcome)
        if mark:
            reporter.step_finished(asked.name, outcome)
        del self.steps[asked.step]
        if step.write:
            self._wrote += (step,)
        self.replay.outcomes.append(outcome)
        self._advance_soon()

    def review(self) -> None:
        """Give up the slot, and if possible the worker, as soon as no step needs them."""
        assert self._settled
        assert self.leaving or not self.lingering, "a run without a slot starts nothing"
        if self._advancing or self._settled.done():
            return
        modes = {step.mode for step in self.steps.values()}
        if "busy" in modes or (self.lingering and "lingering" in modes):
            self.save()
        elif "lingering" in modes:
            self.leaving = self.lingering = True
            self.save(Move(self.record.event.run_id, "lingering"))
        else:
            self._settled.set_result(None)

    def _close(self, interruption: str | None = None) -> None:
        self._closing = True
        for step in self.steps.values():
            step.abandon(interruption)

    def _time_out(self) -> None:
        if not self.record.timed_out and not (self.replay.over and not self.steps):
            self.recorder.add(e.TimedOut(self.recorder.stamp(), self.agent.spec.timeout or 0))
            self._interrupt("the run timed out")

    def _interrupt(self, why: str) -> None:
        if self.steps:
            self._close(why)

    def deliver_mail(self, count: int, request: str | None) -> None:
        self.values.cancelled |= request == "cancel"  # it may yet have to store its output
        if count <= self.mail or (self._settled and self._settled.done()):
            return  # a run that is about to be suspended is woken by the mail it has not seen
        self.mail = count
        if request == "cancel" and not self.cancelled:
            self.cancelled = True
            self._interrupt("the run was cancelled")
        recover = request == "recover" and not self.leaving
        self.leaving |= recover
        for step in self.steps.values():
            if recover and step.call and not step.call.done:
                step.interruption = "an operator asked for a recovery"
            step.wake()

    def lose_lease(self) -> list[Step]:
        """Another worker has the run. Returns the steps whose calls' results may still matter."""
        unstored = [step for saved, steps in self._writes if not saved.done() for step in steps]
        if self.begun:
            unstored.append(first := Step(self, self.record.steps[0], False))
            first.call = self.begun.call
            first.write = first.call if first.state.effect == "attempted" else None
        steps = [*unstored, *self._wrote, *self.steps.values()]
        for step in steps:
            if step.call and step.call is not step.write:
                self.host.caller.interrupt(step.call)
        return steps

    def forget_steps(self) -> None:
        """They refer back to the execution, and the cycle would keep its values in memory."""
        self.steps.clear()
        self._writes = []
