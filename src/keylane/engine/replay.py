"""Runs a run's code against its record: stored steps are handed back, new ones are performed."""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from keylane.engine import dropped_waits
from keylane.engine.emit_order import EmitOrder
from keylane.engine.ordered_loop import StepFuture
from keylane.engine.replay_loop import ReplayLoop
from keylane.engine.results import Results
from keylane.engine.signals import taking
from keylane.engine.state.run_state import RunState
from keylane.engine.step import Perform
from keylane.engine.values import Values
from keylane.errors import (
    AbortTool,
    Rejected,
    StepFailed,
    StopProcessing,
    WaitTimeout,
)
from keylane.journal import entries as e
from keylane.journal.logs import Speaker, speaker
from keylane.journal.recorder import Recorder
from keylane.journal.redactions import Redactions
from keylane.journal.requests import Request
from keylane.project.tools import Tool

_RAISES: dict[str, type[Exception]] = {"rejected": Rejected, "expired": WaitTimeout}
_TIMEOUTS = (WaitTimeout, TimeoutError)
CALLS = ("tool", "notify", "before_tool", "after_tool", "standing", e.EMIT, *e.CHILDREN)

Wanted = dict[int, tuple[Perform, bool]]


class Replay:
    divergence: str | None = None
    reworded: str | None = None  # no divergence, but only an operator can say that it is none
    stopped: e.Finished | None = None  # by StopProcessing in a step
    halted = False  # the run's outcome is known, so its code is handed nothing more
    reordering: e.Reordered | None = None  # once this is recorded, the code must be run again
    first_handler: int | None = None  # the number of its first step after a CancelledError
    cancelled_tasks: tuple[asyncio.Task[Any], ...] = ()
    cut_cleanup = False  # the CancelledError fell on one of its `cleanups`
    has_handlers = False  # known once it is closed: whether a cancel would have it do anything
    main: asyncio.Task[Any]
    # Given a stop's response, it may return code to go on with in place of `main`.
    on_stop: Callable[[Any], Coroutine[Any, Any, Any] | None] | None = None
    state: RunState | None = None  # of the run's key, if its agent has any
    chats = 0  # how many LLM agents have begun
    _waits: dropped_waits.DroppedWaits | None = None
    _emit_order: EmitOrder | None = None
    _raises_stops = False
    _raised_stop = False
    _closed = False
    _next = 0
    _dropped_taken = 0
    _handed = 0  # of the record's outcomes
    _asked_before = 0  # how many steps it had asked for before the latest of those

    def __init__(
        self,
        recorder: Recorder,
        values: Values,
        sleep: Callable[[float], asyncio.Future[Any]],
        *,
        silent: bool = False,
    ) -> None:
        self.recorder = recorder
        self._record = record = recorder.record
        self._values = values
        self._stored = len(record.steps)
        self._futures: dict[int, asyncio.Future[Any]] = {}
        self._typed: dict[int, Tool] = {}  # whose annotation says what a step's result is
        self._alike: dict[tuple[object, ...], int] = {}
        self._speaker = Speaker(recorder.log)
        self._muted_until = sys.maxsize if silent else record.followed
        self.wanted: Wanted = {}  # asked for, and not yet started
        self.cleanups: set[int] = set()  # the steps with which it undoes its work after a failure
        self.files: list[int] = []  # the steps that pin one
        self._dropped: list[int] = []  # the steps that it has stopped awaiting, in that order
        self.results = Results(record, values)
        self.redactions = Redactions()
        self.loop = ReplayLoop(record.plan_started_at, sleep)  # type: ignore[abstract]

    def begin(self, code: Coroutine[Any, Any, Any]) -> None:
        context = contextvars.copy_context()
        context.run(speaker.set, self._speaker)
        self.main = self.loop.create_task(code, context=context)

    @property
    def cancelled(self) -> bool:
        return self.first_handler is not None

    @property
    def over(self) -> bool:
        """After a cancel, each of its branches has handlers of its own to finish."""
        if self.divergence or self.stopped or self.loop.overrun:
            return True
        return self.main.done() and (self.first_handler is None or not self.loop.unfinished())

    @property
    def waits(self) -> dropped_waits.DroppedWaits:
        self._waits = self._waits or dropped_waits.DroppedWaits(self._record, self._dropped)
        return self._waits

    @property
    def withdrawing(self) -> Collection[int]:
        """The waits that it has dropped. Until they have finished, nothing else follows."""
        return self._waits.withdrawing if self._waits else []

    @property
    def open_cleanups(self) -> list[e.StepState]:
        awaited = (n for n, it in self._futures.items() if n in self.cleanups and not it.done())
        return [self._record.steps[number] for number in awaited]

    def ask(
        self,
        kind: str,
        name: str,
        perform: Perform,
        request: Request | str | None = None,
        *,
        reports: bool = False,
        typed_by: Tool | None = None,
        after: int = 0,
    ) -> asyncio.Future[Any]:
        """Ask for the next step. A replay must match the `request`, or its digest."""
        if self._closed or self.loop.overrun:
            self.has_handlers = True
            raise asyncio.CancelledError
        if self.state:
            self.state.sync()
        number, record = self._next, self._record
        self._next += 1
        if number >= self._stored:
            self.recorder.ask(kind, name, request, after)
        else:
            self._compare(record.steps[number].asked, kind, name, request)
        if not record.steps[number].finished:
            self.wanted[number] = perform, reports
        future = self._futures[number] = StepFuture(loop=self.loop)
        future.step, future.dropped = number, self._dropped
        if kind == "file":
            self.files.append(number)
        if typed_by and number < self._stored:
            self._typed[number] = typed_by
        if kind in dropped_waits.KINDS:
            self.waits.open[number] = future
        # A wait that follows a timeout, as for a reminder, undoes nothing.
        if handled := self.loop.handled():
            if kind in CALLS or isinstance(request, Request) or handled not in _TIMEOUTS:
                self.cleanups.add(number)
        elif typed_by and typed_by.undoes:
            self.cleanups.add(number)
        return future

    def ask_to_emit(
        self, topic: str, key: bytes | None, perform: Perform, content: str
    ) -> asyncio.Future[Any]:
        if key is None or not self._record.has_predecessor:
            return self.ask(e.EMIT, topic, perform, content, reports=True)
        order = self._emit_order = self._emit_order or EmitOrder()
        after = order.last_before(topic, key, place := self.loop.place())
        future = self.ask(e.EMIT, topic, perform, content, reports=True, after=after)
        order.add(topic, key, place, self._record.steps[self._next - 1].made_at)
        return future

    def nth(self, *call: object) -> tuple[object, ...]:
        """With how many such it has asked for: a name that every replay and retry gives it."""
        count = self._alike[call] = self._alike.get(call, 0) + 1
        return *call, count

    def take_wanted(self) -> Wanted:
        """The steps that may start now."""
        wanted, self.wanted = self.wanted, {}
        if self._waits and self._waits.withdrawing:
            self.wanted = {n: wanted.pop(n) for n in list(wanted) if n >= self._asked_before}
        elif self._record.cancelling and self._record.cancelling.stage == "deferred":
            self.wanted = {n: wanted.pop(n) for n in list(wanted) if n not in self.cleanups}
        return wanted

    def upcoming(self) -> e.StepState | None:
        """The stored step that the next `ask` will be matched with."""
        return self._record.steps[self._next] if self._next < self._stored else None

    @contextmanager
    def raising_stops(self) -> Iterator[None]:
        """For Keylane's own code, which has steps left to take and then raises the stop again."""
        self._raises_stops = True
        try:
            yield
        finally:
            self._raises_stops = False

    def _compare(
        self, stored: e.Asked, kind: str, name: str, request: Request | str | None
    ) -> None:
        migrated = self._record.migrated_at
        if isinstance(request, Request):
            named, fits = request.is_named(stored.name), request.fits(stored)
        else:
            named, fits = stored.name == name, stored.digest == request
        if stored.kind != kind or not named:
            self._diverge(stored, f"now asks for {kind} {name}".rstrip())
        elif stored.digest is not None and not fits:
            self._diverge(stored, "now asks for it with other arguments")
        elif isinstance(request, Request) and migrated and request.has_other_owner(stored):
            self._diverge(stored, f"now asks {request.owners[0]} for it, not {stored.owner}")

    def _diverge(self, stored: e.Asked, how: str) -> None:
        was = f"{stored.kind} {stored.name}".rstrip()
        self.divergence = self.divergence or f"step {stored.step} was {was}, but the code {how}"

    def advance(self) -> None:
        """Hand over the outcomes that are waiting, one at a time."""
        record = self._record
        if self.loop.ready:
            self._drain()
        while not (self._waits and self._held(self._waits)):
            if self.over:
                break
            if self._handed == record.cancelled_after and not self.cancelled:
                self._raise_cancel()
            elif self._handed < len(record.outcomes):
                outcome, self._asked_before = record.outcomes[self._handed], self._next
                self._handed += 1
                self._deliver(outcome)
                if outcome.step not in record.together or self._handed == len(record.outcomes):
                    self._drain()
            else:
                break
        else:
            return
        if self._next < self._stored:
            how = "now runs too long before it" if self.loop.overrun else "no longer reaches it"
            self._diverge(record.steps[self._next].asked, how)

    def _drain(self) -> None:
        self._speaker.after = place = self._handed + (self.first_handler is not None)
        self._speaker.muted = place <= self._muted_until
        self.loop.drain()

    def _held(self, waits: dropped_waits.DroppedWaits) -> bool:
        if self.divergence or self.stopped or self.cancelled or self.loop.overrun:
            return False
        place, keep = self._handed - 1, self._asked_before
        if (late := waits.look(self.main.done(), place, keep)) is not None:
            self.reordering = e.Reordered(self.recorder.stamp(), late, place, keep)
        return bool(self.reordering or waits.withdrawing)

    def _raise_cancel(self) -> None:
        """As `asyncio.run` does: first the workflow, then the tasks that this did not reach."""
        assert self._record.cancelling
        self.first_handler, self.cancelled_tasks = self._next, tuple(self.loop.unfinished())
        self.loop.now = max(self.loop.now, self._record.cancelling.at)
        open_steps, self.cut_cleanup = list(self._futures.values()), bool(self.open_cleanups)
        self.main.cancel()
        self._drain()
        unreached = [task for task in self.cancelled_tasks if not task.cancelling()]
        for each in (*unreached, *open_steps):
            each.cancel()
        self._drain()

    def halt(self) -> None:
        self.halted = True

    def take_dropped(self) -> list[int]:
        """The steps that may have become `unwanted` since the last time."""
        taken, self._dropped_taken = self._dropped_taken, len(self._dropped)
        return self._dropped[taken:]

    def unwanted(self, number: int) -> bool:
        if self._waits and self._waits.withdrawing:
            return number in self.withdrawing
        future = self._futures.get(number)
        return not future or future.cancelled()

    def _deliver(self, outcome: e.Finished) -> None:
        step = self._record.steps[outcome.step]
        if outcome.step >= self._next:
            self._diverge(step.asked, "no longer reaches it")
            return
        future = self._futures.pop(outcome.step)
        if self._waits:
            self._waits.handed(step)
        self.loop.now = max(self.loop.now, outcome.at)
        if (outcome.context or step.lost) and (misfit := self.results.add_context(step, outcome)):
            self._diverge(step.asked, f"cannot take its context: {misfit}")
        if self.state:
            self.state.take(outcome)
        if outcome.step < (self.first_handler or 0):
            pass  # it was cancelled with the run
        elif outcome.failure == "stopped" and self._raises_stops and not future.cancelled():
            future.set_exception(StopProcessing(self._values.load(outcome.result)))
            self._raised_stop = True
        elif outcome.failure == "stopped" and self._raised_stop:
            future.cancel()  # the first stop stands
        elif outcome.failure == "stopped":
            self._stop(outcome)
        elif future.cancelled():
            pass
        elif not outcome.failure:
            if outcome.result.signal:
                taking.note_taken(self.recorder, outcome.result.signal)
            future.set_result(self._result(step.asked, outcome))
        elif outcome.failure == "aborted":
            future.set_exception(AbortTool(self._result(step.asked, outcome)))
        else:
            future.set_exception(_RAISES.get(outcome.failure, StepFailed)(outcome.error))

    def _stop(self, outcome: e.Finished) -> None:
        """It is not raised, so that no `except Exception` can swallow it: the code is left."""
        on_stop = None if self.cancelled else self.on_stop
        if not (rest := on_stop and on_stop(self._values.load(outcome.result))):
            self.stopped = outcome
            return
        self._raised_stop, unwanted = True, self.loop.create_future()
        unwanted.cancel()
        self._futures = dict.fromkeys(self._futures, unwanted)
        self._dropped += self._futures
        self.begin(rest)

    def _result(self, asked: e.Asked, outcome: e.Finished) -> Any:
        if not (outcome.result.exact or self._record.migrated_at):
            return self._values.load(outcome.result)
        value, misfit = self.results.load(outcome, self._typed.pop(asked.step, None))
        if misfit:
            self._diverge(asked, f"cannot take its result: {misfit}")
        return value

    def close(self) -> None:
        """Drop the code. Nothing that it does from here on is recorded or performed."""
        if not self._closed:
            self._closed = self._speaker.muted = True
            tasks = self.loop.unfinished()
            self.has_handlers = bool(tasks and (self.open_cleanups or self.cancelled))
            self.loop.unwind()
            self.has_handlers |= bool([task for task in tasks if not task.cancelled()])
            self.wanted.clear()
            self.on_stop = None
