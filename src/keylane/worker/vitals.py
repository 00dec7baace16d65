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
BLOCKED_LEASES = 2  # for which an async call may keep other runs' calls waiting
MOST_STARVED = 10  # how many times as long code may take while other threads have the CPU

log = structlog.get_logger()


class Vitals:
    """For the loop of the main thread, where a signal interrupts a sleep, a socket or a regex."""

    def __init__(self, lease: float, executor: CallExecutor, speak: Callable[[], None]) -> None:
        """`speak` may be called from the signal's handler."""
        self._speak = speak
        self._loop = asyncio.get_running_loop()
        self._overruns = OverrunWatch(lease)
        self._lease, self._executor = lease, executor
        self._blocks = BlockWatch(executor.loop)
        self._collector = Collector()
        self._collect_at = 0.0
        self._used = 0.0, 0.0  # CPU seconds at the last look: this thread's, and all threads'
        self._place: object = None
        signal.signal(LOOK, self._look)
        self._beat()

    @property
    def holds_up_runs(self) -> bool:
        blocked = self._blocks.seconds > BLOCKED_LEASES * self._lease
        return blocked and self._executor.holds_up_others(self._blocks.blocker)

    def _beat(self) -> None:
        interval = self._overruns.interval
        self._loop.call_later(interval, self._beat)
        turns.count += 1
        self._blocks.look(interval)
        self._speak()
        if overrun := self._overruns.last:
            self._overruns.last = None
            log.warning(overrun.error, exception=overrun.stack)
        if (now := time.monotonic()) > self._collect_at:
            self._collect_at = now + COLLECT_SECONDS
            self._collector.collect_if_due()

    def _look(self, _: int, frame: FrameType | None) -> None:
        starved = self._is_starved(frame)
        advances = self._overruns.advances(frame, 1 / MOST_STARVED if starved else 1)
        if advances or (starved and self._overruns.stalled < self._lease):
            self._speak()
        self._used = time.thread_time(), time.process_time()
        if not advances and (interruption := self._overruns.interruption(frame)):
            raise interruption

    def _is_starved(self, frame: FrameType | None) -> bool:
        """Whether it has moved since the last look, but other threads had nearly all the GIL."""
        place, self._place = self._place, frame and (id(frame), frame.f_lasti)
        own, everyone = time.thread_time() - self._used[0], time.process_time() - self._used[1]
        busy = everyone > self._overruns.interval / 4
        return busy and own * MOST_STARVED < everyone and place != self._place
