"""The clock of a seed's load and faults. It runs slowly while every node is down.

So events still arrive during a recovery, but most of the load and the faults meet working nodes.
"""

import time
from contextlib import contextmanager

SLOW = 0.05


class Pace:
    def __init__(self):
        self._mark = time.monotonic(), 0.0, 1.0  # a moment, its reading, and the speed since

    def now(self):
        moment, reading, speed = self._mark
        return reading + (time.monotonic() - moment) * speed

    def sleep_until(self, reading):
        while (left := reading - self.now()) > 0:
            time.sleep(min(left, 0.25))

    @contextmanager
    def slowed(self):
        self._mark = time.monotonic(), self.now(), SLOW
        try:
            yield
        finally:
            self._mark = time.monotonic(), self.now(), 1.0
