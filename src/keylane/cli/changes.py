"""Notices that a project's sources have changed, by reading them as the loader does.

File events would need a second rule for what counts, and miss edits on some shared folders.
"""

import time
from pathlib import Path

from keylane.project.sources import Snapshot, read_snapshot

PAUSE_SECONDS = 0.2
MAX_DUTY_CYCLE = 0.05  # a folder with very many files is read less often


class Changes:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._latest = self._settled = read_snapshot(directory)
        self._changed = False
        self._next = 0.0

    def pending(self) -> bool:
        """A change counts once two readings agree, so that a save in several steps is one."""
        if time.monotonic() >= self._next:
            began = time.thread_time()
            earlier, self._latest = self._latest, read_snapshot(self._directory)
            if self._latest == earlier != self._settled:
                self._settled, self._changed = self._latest, True
            pause = max(PAUSE_SECONDS, (time.thread_time() - began) / MAX_DUTY_CYCLE)
            self._next = time.monotonic() + pause
        return self._changed

    def take(self) -> Snapshot:
        self._changed = False
        return self._settled
