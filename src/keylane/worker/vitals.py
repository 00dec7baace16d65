"""A child's signs of life. They stop when its loop does, and then its parent has it look why."""

import asyncio
import signal
import time
from collections.abc import Callable
from types import FrameType

import structlog

from keylane.calls.blocking import BlockWatch
from keylane.calls.executor import CallExecutor
from keylane.calls.overruns import OverrunWatch, turns
from keylane.garbage import Collector
from keylane.processes.launch import LOOK

COLLECT_SECONDS = 1

log = structlog.get_logger()


class Vitals:
    """For the loop of the main thread, where a signal interrupts a sleep, a socket or a regex."""

    def __init__(self, lease: float, executor: CallExecutor, speak: Callable[[], None]) -> None:
        """`speak` may be called from the signal's handler."""
        self._speak = speak
        self._loop = asyncio.get_running_loop()
        self._overruns = OverrunWatch(lease)
        self.blocks = BlockWatch(executor.loop)
        self._collector = Collector()
        self._collect_at = 0.0
        signal.signal(LOOK, self._look)
        self._beat()

    def _beat(self) -> None:
        interval = self._overruns.interval
        self._loop.call_later(interval, self._beat)
        turns.count += 1
        self.blocks.look(interval)
        self._speak()
        if overrun := self._overruns.last:
            self._overruns.last = None
            log.warning(overrun.error, exception=overrun.stack)
        if (now := time.monotonic()) > self._collect_at:
            self._collect_at = now + COLLECT_SECONDS
            self._collector.collect_if_due()

    def _look(self, _: int, frame: FrameType | None) -> None:
        if self._overruns.advances(frame):
            self._speak()
        elif interruption := self._overruns.interruption(frame):
            raise interruption
