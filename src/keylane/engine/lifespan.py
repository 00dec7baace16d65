"""Holds a project's lifespan open, in one task on the loop of its async tools."""

import asyncio
import contextlib
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import structlog

from keylane.calls.call import Order
from keylane.calls.executor import CallExecutor
from keylane.errors import KeylaneError
from keylane.printable import printable
from keylane.project.code import LifespanFunction
from keylane.scrubbing import scrub

EXIT_SECONDS = 10

log = structlog.get_logger()


class LifespanFailed(KeylaneError):
    """The project's lifespan raised before it was asked to exit."""


class Lifespan:
    """Made and used on the executor's own loop. It begins to enter at once."""

    def __init__(self, function: LifespanFunction, executor: CallExecutor) -> None:
        self._function = function
        self._entered: Future[None] = Future()
        self._leaving: Future[None] = Future()
        self._held = self._reported = False
        self._error: BaseException | None = None
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._call = executor.start(Order(self._hold, (), {}), lambda: self._ended.set_result(None))

    @property
    def ended(self) -> bool:
        return self._held or self._call.ended  # which it also has if it never began

    def on_end(self, callback: Callable[[], None]) -> None:
        """It may end by itself, as when a task of its `TaskGroup` raises."""
        self._ended.add_done_callback(lambda _: None if self._leaving.done() else callback())

    async def wait_entered(self, *unless: asyncio.Future[float]) -> None:
        any_of: list[asyncio.Future[Any]] = [asyncio.wrap_future(self._entered), self._ended]
        await asyncio.wait([*any_of, *unless], return_when=asyncio.FIRST_COMPLETED)
        self.check()

    def check(self) -> None:
        """Raise `LifespanFailed` if it has ended."""
        if self.ended:
            self._reported = True
            when = "ended while in use" if self._entered.done() else "failed to start"
            trace = f":\n{_traceback(self._error)}" if self._error is not None else "."
            raise LifespanFailed(f"lifespan() in lifespan.py {when}{trace}")

    async def exit(self) -> None:
        """Takes `EXIT_SECONDS` at most, and logs what goes wrong."""
        if self._reported:
            return
        self._leaving.set_result(None)
        if not self._entered.done():
            self._call.interrupt()
        await asyncio.wait([self._ended], timeout=EXIT_SECONDS)
        if not self.ended:
            self._call.interrupt()
            log.error("the lifespan did not exit in time", seconds=EXIT_SECONDS)
        elif self._error is not None and not self._was_cancelled():
            log.error("the lifespan failed to exit", exception=_traceback(self._error))

    def _was_cancelled(self) -> bool:
        return self._call.interrupted and isinstance(self._error, asyncio.CancelledError)

    async def _hold(self) -> None:
        try:
            async with self._function():
                self._entered.set_result(None)
                await asyncio.shield(asyncio.wrap_future(self._leaving))
        except BaseException as error:
            self._error = error
        self._held = True


def _traceback(error: BaseException) -> str:
    """From the user's first frame on."""
    frames, plumbing = error.__traceback__, (__name__, contextlib.__name__)
    while frames and frames.tb_frame.f_globals.get("__name__") in plumbing:
        frames = frames.tb_next
    text = scrub("".join(traceback.format_exception(type(error), error, frames)))
    return "\n".join(map(printable, text.splitlines()))
