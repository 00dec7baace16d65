"""The event loop that a run's code lives on. It has no I/O and no clock of its own.

The code advances only when it is handed a step's outcome, and then as far as it can. So the order
of outcomes alone decides what it does, and handing them back in that order repeats it exactly.
"""

# It implements only the part of the loop's interface that futures and tasks use.
# mypy: disable-error-code="override, assignment"

import asyncio
import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from keylane.calls.overruns import Interrupted, Overrun, turns
from keylane.clock import SECOND
from keylane.engine.emit_order import Branch, Place
from keylane.engine.ordered_loop import OrderedLoop


@contextlib.contextmanager
def _outside_any_task() -> Iterator[None]:
    """From Python 3.14 a thread is in one task at a time, whichever loop that is on."""
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    if task:
        asyncio._leave_task(task.get_loop(), task)
    try:
        yield
    finally:
        if task:
            asyncio._enter_task(task.get_loop(), task)


class ReplayLoop(OrderedLoop):
    overrun: Overrun | None = None  # its code held the worker's loop for too long
    _stopped = False

    def __init__(self, now: int, sleep: Callable[[float], asyncio.Future[Any]]) -> None:
        super().__init__(now)
        self.now = now  # when the latest outcome was stored
        self._sleep = sleep
        self._outer_error: BaseException | None = None  # that the loop's own caller is handling
        self._started_by: dict[object, type[BaseException]] = {}
        self._lineages: dict[object, Branch] = {}
        self.ready: deque[asyncio.Handle] = deque()
        self._timers: dict[int, asyncio.Future[Any]] = {}

    def handled(self) -> type[BaseException] | None:
        """What the running code is handling, in an `except` block or a task that one started."""
        if (error := sys.exception()) is not self._outer_error:
            return type(error) if error is not None else None
        return self._started_by.get(asyncio.current_task(self)) if self._started_by else None

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if not self._tasks:
            return super().create_task(coro, **options)
        task = super().create_task(coro, **options)
        if handled := self.handled():
            self._started_by[task] = handled
        self._lineages[task] = (*self.place().branch, (self._branches, self.now))
        return task

    def place(self) -> Place:
        return Place(self._lineages.get(asyncio.current_task(self), ()), self.now)

    def drain(self) -> None:
        """Run the code until all of it waits. Call this from a callback, never from a task."""
        outer, self._outer_error = asyncio._get_running_loop(), sys.exception()
        asyncio._set_running_loop(self)
        replaying, turns.replaying = turns.replaying, self
        turns.count += 1
        try:
            while self.ready and not self._stopped:
                handle = self.ready.popleft()
                if not handle.cancelled():
                    # The task that raised one of these keeps it as its exception.
                    with contextlib.suppress(SystemExit, KeyboardInterrupt, Interrupted):
                        handle._run()
        finally:
            turns.replaying = replaying
            asyncio._set_running_loop(outer)
            self._outer_error = None

    def stop_for(self, overrun: Overrun) -> None:
        self.overrun, self._stopped = self.overrun or overrun, True

    def unwind(self) -> None:
        """Cancel the code that still waits, so that its `finally` blocks run now."""
        tasks, self._tasks, self._stopped = self._tasks, [], False
        if sum(task.cancel() for task in tasks):
            with _outside_any_task():
                self.drain()
            for task in tasks:
                # Asking makes a task drop its CancelledError, whose traceback is a cycle.
                with contextlib.suppress(asyncio.CancelledError, asyncio.InvalidStateError):
                    task.exception()
        self._started_by.clear()
        self._lineages.clear()
        del self._sleep

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        owner = getattr(callback, "__self__", None)
        if isinstance(owner, asyncio.Task) and not hasattr(owner, "_replay_known"):
            self._adopt(owner)
        handle = asyncio.Handle(callback, args, self, context)
        self.ready.append(handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        """`asyncio.sleep`, `wait_for` and `timeout` all come here, and become durable sleeps."""
        handle = asyncio.TimerHandle(self.time() + delay, callback, args, self, context)
        timer = self._timers[id(handle)] = self._sleep(max(delay, 0))

        def fire(_: object) -> None:
            self._timers.pop(id(handle), None)
            if not timer.cancelled():
                self.ready.append(handle)

        timer.add_done_callback(fire)
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if timer := self._timers.get(id(handle)):
            timer.cancel()

    def time(self) -> float:
        return self.now / SECOND

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """A branch's exception that nobody awaited is in the journal, as its step's outcome."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise RuntimeError(
            "a workflow is replayed, so it cannot do I/O or use threads itself. "
            "Move that into a function, and call it with `await run.call(function)`"
        )

    run_in_executor = getaddrinfo = create_connection = create_unix_connection = _refuse
    sock_connect = subprocess_exec = subprocess_shell = add_reader = add_writer = _refuse
