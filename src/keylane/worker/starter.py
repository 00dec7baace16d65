"""Starts a worker's own children, each with the project loaded and its lifespan entered."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from keylane.engine.lifespan import EXIT_SECONDS
from keylane.processes.channel import Message
from keylane.processes.child import CANNOT_START, Child
from keylane.processes.deaths import Death
from keylane.processes.launch import Launch
from keylane.processes.metrics import ChildMetrics
from keylane.settings import Settings

OWN_START_SECONDS = 300  # for Python and Keylane, which are only ever slow on a busy machine
START_SECONDS = 30  # for the project, which may wait for a lock. On top of twice the worker's time


class Starter:
    def __init__(self, launch: Launch, settings: Settings, metrics: ChildMetrics, took: float):
        self.launch, self.settings, self.metrics = launch, settings, metrics
        self.start_limit = START_SECONDS + 2 * took
        self.living: set[Helper] = set()

    async def stop_all(self) -> None:
        """The grace is over, so a call that still goes on is cut off."""
        for helper in list(self.living):
            if helper.busy:
                helper.kill()
            else:
                helper.stop()
        if self.living:
            await asyncio.wait([helper.gone for helper in self.living])


class Helper:
    """A child, as the worker's loop sees it. A subclass has a method for each of its messages."""

    module: str  # whose `main` it runs
    kind: str  # its `KEYLANE_PROCESS`
    ready = False
    timed_out = False
    stopping = False
    failure: str | None = None  # as it gave it. Then it was not lost, and nobody is to blame
    child: Child | None = None

    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self.loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self.loop.create_future()
        self._limit = self.loop.call_later(OWN_START_SECONDS, self._too_slow, OWN_START_SECONDS)
        starter.living.add(self)
        heard, ended = self._on_loop(self._heard), self._on_loop(self._ended)
        try:
            self.child = Child(self.module, self.kind, starter.launch, heard, ended)
        except CANNOT_START as error:
            self.loop.call_soon(self._ended, Death(f"could not be started: {error}"))
        self.send("start", starter.settings)

    @property
    def busy(self) -> bool:
        raise NotImplementedError

    def send(self, *message: Any) -> None:
        if self.child:
            self.child.send(*message)

    def stop(self) -> None:
        """It has the time that its lifespan has to exit."""
        if not self.gone.done():
            self.stopping = True
            self.send("stop")
            self._limit.cancel()
            self._limit = self.loop.call_later(EXIT_SECONDS + 1 if self.ready else 0, self.kill)

    def kill(self) -> None:
        self.stopping = True
        if self.child:
            self.child.kill()

    def on_loading(self) -> None:
        if not self.stopping:
            self._limit.cancel()
            limit = self._starter.start_limit
            self._limit = self.loop.call_later(limit, self._too_slow, limit)

    def on_ready(self) -> None:
        self.ready = True
        if not self.stopping:
            self._limit.cancel()

    def on_alive(self) -> None:
        pass

    def on_metrics(self, families: Any) -> None:
        self._starter.metrics.update(self, families)

    def on_failed(self, kind: str, text: str, exit_status: int) -> None:
        self.failure, self.stopping = text, True

    def on_end(self, death: Death) -> None:
        raise NotImplementedError

    def _too_slow(self, limit: float) -> None:
        self.timed_out = True
        self.failure = f"it was not ready after {limit:.0f} s"
        self.kill()

    def _heard(self, message: Message) -> None:
        getattr(self, f"on_{message[0]}")(*message[1:])

    def _ended(self, death: Death) -> None:
        self._limit.cancel()
        self._starter.living.discard(self)
        self._starter.metrics.forget(self)
        self.gone.set_result(None)
        self.on_end(death)

    def _on_loop(self, method: Callable[[Any], None]) -> Callable[[Any], None]:
        def post(argument: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(method, argument)

        return post
