"""Runs a run's code against its record: stored steps are handed back, new ones are performed."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from keylane.engine.replay_loop import ReplayLoop
from keylane.engine.step import Perform
from keylane.engine.values import Values
from keylane.errors import AbortTool, Rejected, StepFailed, StopProcessing, WaitTimeout
from keylane.journal import entries as e
from keylane.journal.recorder import Recorder

_RAISES: dict[str, type[Exception]] = {"rejected": Rejected, "expired": WaitTimeout}


class Replay:
    divergence: str | None = None
    stopped: e.Finished | None = None  # by StopProcessing in a step
    halted = False  # the run's outcome is known, so its code is handed nothing more
    main: asyncio.Task[Any]
    _raises_stops = False
    _raised_stop = False

    def __init__(
        self,
        recorder: Recorder,
        values: Values,
        sleep: Callable[[float], asyncio.Future[Any]],
    ) -> None:
        self.recorder = recorder
        self._record = record = recorder.record
        self._values = values
        self._stored = len(record.steps)
        self._next = 0
        self._futures: dict[int, asyncio.Future[Any]] = {}
        self._closed = False
        self.outcomes = deque(record.outcomes)  # not yet handed to the code
        self.wanted: dict[int, tuple[Perform, bool]] = {}  # asked for, and not yet started
        self.added: dict[str, Any] = {}  # what steps have set in the run's context
        self.loop = ReplayLoop(record.plan_started_at, sleep)  # type: ignore[abstract]

    def begin(self, code: Coroutine[Any, Any, Any]) -> None:
        self.main = self.loop.create_task(code)

    @property
    def over(self) -> bool:
        return bool(self.divergence or self.stopped) or self.main.done()

    def ask(
        self,
        kind: str,
        name: str,
        perform: Perform,
        request: str | None = None,
        *,
        reports: bool = False,
    ) -> asyncio.Future[Any]:
        """Ask for the next step. `request` is a digest that a replay must match."""
        if self._closed:
            raise asyncio.CancelledError
        number, record = self._next, self._record
        self._next += 1
        if number >= self._stored:
            self.recorder.ask(kind, name, request)
        else:
            self._compare(record.steps[number].asked, kind, name, request)
        if not record.steps[number].finished:
            self.wanted[number] = perform, reports
        future = self._futures[number] = self.loop.create_future()
        return future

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

    def _compare(self, stored: e.Asked, kind: str, name: str, request: str | None) -> None:
        if (stored.kind, stored.name) != (kind, name):
            self._diverge(stored, f"now asks for {kind} {name}".rstrip())
        elif stored.digest not in (None, request):
            self._diverge(stored, "now asks for it with other arguments")

    def _diverge(self, stored: e.Asked, how: str) -> None:
        was = f"{stored.kind} {stored.name}".rstrip()
        self.divergence = self.divergence or f"step {stored.step} was {was}, but the code {how}"

    def advance(self) -> None:
        """Hand over the outcomes that are waiting, one at a time."""
        self.loop.drain()
        while self.outcomes and not self.over:
            self._deliver(self.outcomes.popleft())
            self.loop.drain()
        if self._next < self._stored:
            self._diverge(self._record.steps[self._next].asked, "no longer reaches it")

    def halt(self) -> None:
        self.halted = True

    def unwanted(self, number: int) -> bool:
        future = self._futures.get(number)
        return not future or future.cancelled()

    def _deliver(self, outcome: e.Finished) -> None:
        if outcome.step >= self._next:
            self._diverge(self._record.steps[outcome.step].asked, "no longer reaches it")
            return
        future = self._futures.pop(outcome.step)
        self.loop.now = max(self.loop.now, outcome.at)
        if outcome.context:
            self.added.update(self._values.load(outcome.context))
        if outcome.failure == "stopped" and self._raises_stops and not future.cancelled():
            future.set_exception(StopProcessing(self._values.load(outcome.result)))
            self._raised_stop = True
        elif outcome.failure == "stopped" and self._raised_stop:
            future.cancel()  # the first stop stands
        elif outcome.failure == "stopped":
            self.stopped = outcome  # not raised, so that no `except Exception` can swallow it
        elif future.cancelled():
            pass
        elif not outcome.failure:
            future.set_result(self._values.load(outcome.result))
        elif outcome.failure == "aborted":
            future.set_exception(AbortTool(self._values.load(outcome.result)))
        else:
            future.set_exception(_RAISES.get(outcome.failure, StepFailed)(outcome.error))

    def close(self) -> None:
        """Drop the code. Nothing that it does from here on is recorded or performed."""
        if not self._closed:
            self._closed = True
            self.loop.unwind()
            self.wanted.clear()
