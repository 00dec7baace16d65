"""One call of users' code, wherever it is made."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from keylane.calls.triggers import OnTrigger
from keylane.journal.logs import Speaker


class NotMade(Exception):
    """The call was withdrawn before it began, and never will begin."""


class Order(NamedTuple):
    """What to call, and for whom."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    who: Speaker | None = None
    on_progress: Callable[[str, object], None] | None = None
    writes: bool = False
    on_trigger: OnTrigger | None = None


class Call:
    """Once `done`, it has a `value` or an `error`, and none of its tasks is left."""

    done = False
    ended = False  # it is done, though the worker's loop may not have heard yet
    value: Any = None
    error: BaseException | None = None
    interrupted = False
    began_at: float | None = None  # by `time.monotonic`
    context: contextvars.Context
    # Of an async call: its task, the others that it has started, and its work elsewhere.
    task: asyncio.Task[None] | None = None
    branches: Collection[asyncio.Task[Any]] = ()
    jobs: Sequence[Future[Any]] = ()
    programs: Sequence[asyncio.SubprocessTransport] = ()

    def __init__(
        self, order: Order, on_done: Callable[[], None], stop: Callable[["Call"], None]
    ) -> None:
        self.order = order
        self.on_done = on_done
        self._stop = stop
        self._turn = [True]  # whoever pops it decides whether the call begins

    @property
    def failed(self) -> bool:
        return self.error is not None  # an exception that has a length may be false

    def begin(self) -> bool:
        """From any thread. False if it has begun or was withdrawn."""
        try:
            self._turn.pop()
        except IndexError:
            return False
        self.began_at = time.monotonic()
        return True

    def withdraw(self, why: Exception | None = None) -> bool:
        """See to it that it never begins, unless it has."""
        if not self.begin():
            return False
        self.error, self.ended = why or NotMade("it was withdrawn before it began"), True
        asyncio.get_running_loop().call_soon(self.finish)
        return True

    def interrupt(self) -> None:
        """Cancel an async call, or end a call's own process. A thread cannot be stopped."""
        if not (self.interrupted or self.ended):
            self.interrupted = True
            if not self.withdraw():
                self._stop(self)

    def finish(self) -> None:
        """On the worker's loop."""
        self.done = self.ended = True
        # It refers to the call's step, and a cycle would keep an ended run's values in memory.
        on_done, self.on_done = self.on_done, _nothing
        on_done()

    async def wait(self) -> None:
        """In place of whoever `on_done` was to tell."""
        if not self.done:
            done = asyncio.Event()
            self.on_done = done.set
            await done.wait()


class Process(Protocol):
    """One that is reserved for a call under `isolation: process`."""

    def start(self, order: Order, on_done: Callable[[], None]) -> Call:
        """It is given back when the call is done."""

    def release(self) -> None:
        """Give it back unused."""


class Processes(Protocol):
    def reserve(self) -> asyncio.Future[Process]:
        """Cancel the future to stop waiting."""


def _nothing() -> None:
    pass
