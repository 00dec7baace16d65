"""A child's signs of life. They stop when its loop does, and then its parent has it look why."""

import asyncio
import signal
import sys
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
# While other threads compete for the GIL, code that runs is given this share of its limit as CPU.
FAIR_SHARE = 0.25
LEAST_WEIGHT = 0.1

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
        self._looking = False
        signal.signal(LOOK, self._signalled)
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

    def _signalled(self, _: int, frame: FrameType | None) -> None:
        if not self._looking:  # a handler can itself be interrupted
            try:
                self._looking = True
                self._look(frame)
            finally:
                self._looking = False

    def _look(self, frame: FrameType | None) -> None:
        weight = self._weight(frame)
        advances = self._overruns.advances(frame, weight)
        if advances or (weight < 1 and self._overruns.stalled < self._lease):
            self._speak()
        self._used = time.thread_time(), time.process_time()
        if not advances and (interruption := self._overruns.interruption(frame)):
            raise interruption

    def _weight(self, frame: FrameType | None) -> float:
        """A look counts for less if the code has moved since the last, but others had the GIL."""
        place, self._place = self._place, frame and (id(frame), frame.f_lasti)
        own = time.thread_time() - self._used[0]
        others = time.process_time() - self._used[1] - own
        if place == self._place or others < max(own, 2 * sys.getswitchinterval()):
            return 1
        return min(max(own / (FAIR_SHARE * self._overruns.interval), LEAST_WEIGHT), 1)
