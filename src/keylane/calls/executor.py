"""Runs users' functions away from the worker's own event loop, so that blocking cannot stall it."""

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from types import FunctionType
from typing import Any

from keylane.calls.call import Call, Order
from keylane.calls.threads import Threads
from keylane.calls.tool_loop import ToolLoop
from keylane.calls.triggers import ask_run
from keylane.errors import TransientError
from keylane.evidence import progress_listener
from keylane.journal.logs import Speaker, speaker
from keylane.project.builtin import triggers


class _Bridge:
    """Carries work to another thread's loop, waking it once for all that is waiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._woken = False

    def post(self, action: Callable[..., None], *arguments: Any) -> None:
        self._work.append((action, arguments))
        if not self._woken and not self._loop.is_closed():
            self._woken = True
            self._loop.call_soon_threadsafe(self._drain)

    def waiting(self) -> deque[tuple[Callable[..., None], tuple[Any, ...]]]:
        return self._work.copy()

    def _drain(self) -> None:
        self._woken = False
        while self._work:
            action, arguments = self._work.popleft()
            action(*arguments)


class CallExecutor:
    """Sync functions get a thread each, and async ones share the `ToolLoop`."""

    enter_span: Callable[[Speaker], None] | None = None  # it is run in each call's context

    def __init__(self) -> None:
        self.threads = Threads()
        self.loop = ToolLoop(self.threads)
        self._workers_loop = asyncio.get_running_loop()
        self._to_worker = _Bridge(self._workers_loop)
        self._to_tools = _Bridge(self.loop)

    def start(self, order: Order, on_done: Callable[[], None]) -> Call:
        """`on_done` is called on this loop, and never before this returns."""
        call = Call(order, on_done, self._cancel)
        call.context = context = contextvars.Context()
        context.run(progress_listener.set, order.on_progress)
        context.run(speaker.set, order.who)
        if order.on_trigger:
            ask = partial(ask_run, self._workers_loop, order.on_trigger)
            context.run(triggers.listener.set, ask)
        if self.enter_span and order.who:
            context.run(self.enter_span, order.who)
        if is_async(order.function):
            self._to_tools.post(self.loop.start, call, None, self._ended)
            return call
        try:
            self.threads.submit(partial(self._run, call), call)
        except (RuntimeError, MemoryError):
            call.withdraw(TransientError("it was not called: the worker cannot start a thread"))
        return call

    async def answer(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float, who: Speaker
    ) -> Call:
        """Make a call that is no step, and wait until it is done. Raises `TimeoutError`."""
        call = self.start(Order(function, arguments, {}, who), lambda: None)
        try:
            async with asyncio.timeout(timeout):
                await call.wait()
        except TimeoutError:
            call.interrupt()
            raise
        return call

    def holds_up_others(self, blocker: Call | None) -> bool:
        """Whether any other run has an async call, begun or not."""
        unbegun = (arguments[0] for _, arguments in self._to_tools.waiting())
        speakers = (call.order.who for call in (*self.loop.calls.copy().values(), *unbegun))
        own = blocker and blocker.order.who and blocker.order.who.log
        return any(who and who.log is not own for who in speakers)

    def close(self) -> None:
        self.loop.end()

    def _cancel(self, call: Call) -> None:
        self._to_tools.post(self.loop.cancel, call)

    def _ended(self, call: Call) -> None:
        call.ended = True
        self._to_worker.post(call.finish)

    def _run(self, call: Call) -> None:
        if not call.begin():
            return
        order = call.order
        try:
            value = call.context.run(order.function, *order.arguments, **order.keywords)
            if isinstance(value, Awaitable):  # an async function behind a sync decorator
                self._to_tools.post(self.loop.start, call, value, self._ended)
                return
            call.value = value
        except BaseException as error:
            call.error = error
        self._ended(call)


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True  # far quicker than `inspect`, which looks through methods and partials
    return inspect.iscoroutinefunction(function)
