"""The clock of a seed's load and faults, which a recovery slows down."""

import math
import time
from contextlib import contextmanager


class Pace:
    def __init__(self):
        self._mark = time.monotonic(), 0.0, 1.0  # a moment, its reading, and the speed since
        self._limit = math.inf

    def now(self):
        moment, reading, speed = self._mark
        return min(reading + (time.monotonic() - moment) * speed, self._limit)

    def stop_at(self, reading):
        """Until another is given."""
        self._mark, self._limit = (time.monotonic(), self.now(), self._mark[2]), reading

    def sleep_until(self, reading):
        while (left := reading - self.now()) > 0:
            time.sleep(min(left, 0.25))

    @contextmanager
    def at(self, speed):
        before = self._mark[2]
        self._mark = time.monotonic(), self.now(), speed
        try:
            yield
        finally:
            self._mark = time.monotonic(), self.now(), before
