"""Speaks for the started runs of agents that have no live worker, since nobody else does."""

import threading

from keylane.settings import Settings


class NoWorkerWatch:
    """A `Service`."""

    name = "no-worker-watch"
    ready = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def run(self, stop: threading.Event) -> None:
        stop.wait()
