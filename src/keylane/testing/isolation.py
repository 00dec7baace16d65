"""What a worker does to contain users' code, as far as a test's own process allows."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keylane.calls import frames, transport
from keylane.calls.call import Call, Order, Process
from keylane.calls.executor import CallExecutor
from keylane.calls.overruns import OverrunWatch, turns
from keylane.errors import PermanentError

_watched: dict[int, OverrunWatch] = {}  # by thread


class InThisProcess:
    """For `isolation: process`. A call is refused as on a node, but the test's patches apply."""

    def __init__(self, executor: CallExecutor) -> None:
        self._executor = executor

    def reserve(self) -> asyncio.Future[Process]:
        reserved: asyncio.Future[Process] = asyncio.get_running_loop().create_future()
        reserved.set_result(self)
        return reserved

    def start(self, order: Order, on_done: Callable[[], None]) -> Call:
        try:
            transport.pack_order(order)
        except PermanentError as refusal:
            call = Call(order, on_done, lambda _: None)
            call.withdraw(refusal)
            return call
        return self._executor.start(order, on_done)

    def release(self) -> None:
        pass


@contextmanager
def interrupting_overruns(lease: float) -> Iterator[None]:
    """A workflow that spins fails. One that is inside a blocking call fails when that returns."""
    _start_watching()
    _watched[thread := threading.get_ident()] = OverrunWatch(lease)
    try:
        yield
    finally:
        _watched.pop(thread, None)


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="overruns", daemon=True).start()


def _watch() -> None:
    interval = 0.25
    while True:
        time.sleep(interval)
        for thread, watch in list(_watched.items()):
            interval, frame = watch.interval, frames.current().get(thread)
            stalled = turns.replaying and not watch.advances(frame)
            if stalled and (interruption := watch.interruption(frame)):
                frames.raise_in(thread, type(interruption))
            del frame
