"""The fault that gives every agent a new name, with `renamed_from`, under load."""

import math
import time

GAP_SECONDS = 1  # of full load, with no node running
SHARE_BEFORE = 0.85  # however long the rename takes, the rest of the load comes after it


class Rename:
    def __init__(self, members, directory, losses, pace, seconds):
        self.directory = directory
        self._members, self._losses, self._pace = members, losses, pace
        pace.stop_at(seconds * SHARE_BEFORE)

    def make(self, rolling):
        try:
            self._rolling() if rolling else self._stop_then_start()
        finally:
            self._pace.stop_at(math.inf)

    def _rolling(self):
        """Routers of both names share the partitions meanwhile, and workers of both the runs."""
        for member in self._members:
            with member.lock:
                member.stop()
                member.directory = self.directory
                member.start()
                member.await_start(0)

    def _stop_then_start(self):
        with self._losses.whole_fleet() as running:
            with self._pace.at(1):
                time.sleep(0.5)  # so that there are open runs to take over
            for member in running:
                member.stop()
            with self._pace.at(1):
                time.sleep(GAP_SECONDS)
            for member in self._members:
                member.directory = self.directory
