"""Runs users' functions away from the worker's own event loop, so that blocking cannot stall it.

Sync functions get a thread each. Async ones share one other loop, because the clients that they
keep in module globals belong to the loop that first used them.
"""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import FunctionType
from typing import Any, TypeVar

import uvloop

from keylane.evidence import progress_listener
from keylane.journal.logs import Speaker, speaker

IDLE_THREAD_SECONDS = 60
MAX_THREADS = 10_000  # the default, a handful, would let a few hung calls hold up all others

T = TypeVar("T")


class Call:
    """One call. Once `done`, it has a `value` or an `error`."""

    done = False
    value: Any = None
    error: BaseException | None = None
    interrupted = False
    jobs: Sequence[Future[Any]] = ()  # what an async call has handed to threads
    task: asyncio.Task[None] | None = None

    def __init__(self, function: Callable[[], Any], on_done: Callable[[], None]) -> None:
        self.function = function
        self.on_done = on_done
        self.context = contextvars.Context()

    @property
    def failed(self) -> bool:
        return self.error is not None  # an exception that has a length may be false


class _Bridge:
    """Carries work to another thread's loop, waking it once for all that is waiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: deque[tuple[Callable[[Call], None], Call]] = deque()
        self._woken = False

    def post(self, action: Callable[[Call], None], call: Call) -> None:
        self._work.append((action, call))
        if not self._woken and not self._loop.is_closed():
            self._woken = True
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._woken = False
        while self._work:
            action, call = self._work.popleft()
            action(call)


_current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


class _Threads(ThreadPoolExecutor):
    """Behind `asyncio.to_thread`. It notes whose each job is, since a cancel does not stop one."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job = super().submit(function, *args, **kwargs)
        if call := _current.get(None):
            call.jobs = [*(each for each in call.jobs if not each.done()), job]
        return job


class CallExecutor:
    def __init__(self) -> None:
        self._to_worker = _Bridge(asyncio.get_running_loop())
        self._loop = uvloop.new_event_loop()
        self._loop.set_default_executor(_Threads(MAX_THREADS, "tool"))
        self._to_tools = _Bridge(self._loop)
        self._jobs: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._tasks: set[asyncio.Task[None]] = set()
        threading.Thread(target=self._loop.run_forever, name="async-tools", daemon=True).start()

    def start(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        on_done: Callable[[], None],
        on_progress: Callable[[str, object], None],
        who: Speaker | None = None,
    ) -> Call:
        """Start a call. `on_done` is called on this loop."""
        call = Call(lambda: function(*arguments, **keywords), on_done)
        call.context.run(progress_listener.set, on_progress)
        call.context.run(speaker.set, who)
        if _is_async(function):
            self._to_tools.post(self._start_task, call)
        else:
            self._jobs.put(call)
            if not self._idle_threads.acquire(blocking=False):
                # Daemons, unlike an executor's threads, let the process exit past a hung tool.
                threading.Thread(target=self._work, name="tool", daemon=True).start()
        return call

    async def answer(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float, who: Speaker
    ) -> Call:
        """Make a call that is no step, and wait until it is done. Raises `TimeoutError`."""
        done = asyncio.Event()
        call = self.start(function, arguments, {}, done.set, lambda *_: None, who)
        try:
            async with asyncio.timeout(timeout):
                await done.wait()
        except TimeoutError:
            self.interrupt(call)
            raise
        return call

    def interrupt(self, call: Call) -> None:
        """Cancel an async call. A thread cannot be stopped, so a sync one goes on to its end."""
        if not call.interrupted:
            call.interrupted = True
            self._to_tools.post(self._cancel_task, call)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _start_task(self, call: Call) -> None:
        call.task = self._loop.create_task(self._await(call), context=call.context)
        self._tasks.add(call.task)

    def _cancel_task(self, call: Call) -> None:
        if call.task:
            # By then the task has begun, so it reports its own end.
            self._loop.call_soon(lambda task: call.failed or task.cancel(), call.task)

    async def _await(self, call: Call) -> None:
        mark = _current.set(call)
        try:
            call.value = await call.function()
        except BaseException as error:  # sys.exit() in a tool ends the call, not the worker
            call.error = error
        _current.reset(mark)
        if call.failed and call.jobs:  # its write may be going on in one of them
            await asyncio.gather(*map(asyncio.wrap_future, call.jobs), return_exceptions=True)
        self._tasks.discard(call.task)
        self._to_worker.post(_finish, call)

    def _work(self) -> None:
        while True:
            try:
                self._run(self._jobs.get(timeout=IDLE_THREAD_SECONDS))
            except queue.Empty:
                if self._idle_threads.acquire(blocking=False):
                    return
            else:
                self._idle_threads.release()

    def _run(self, call: Call) -> None:
        try:
            call.value = call.context.run(call.function)
        except BaseException as error:
            call.error = error
        if isinstance(call.value, Awaitable):  # an async function behind a sync decorator
            awaitable, call.value = call.value, None
            call.function = lambda: awaitable
            self._to_tools.post(self._start_task, call)
        else:
            self._to_worker.post(_finish, call)


def _is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True  # far quicker than `inspect`, which looks through methods and partials
    return inspect.iscoroutinefunction(function)


def _finish(call: Call) -> None:
    call.done = True
    # It refers to the call's step, and a cycle would keep an ended run's values in memory.
    on_done, call.on_done = call.on_done, _nothing
    on_done()


def _nothing() -> None:
    pass
