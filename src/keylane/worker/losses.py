"""What a node does to the lease of a worker's process that is silent, or has died."""

import threading
import time
from contextlib import suppress

import psycopg

from keylane.clock import SECOND
from keylane.errors import KeylaneError
from keylane.journal.changes import as_text
from keylane.processes.deaths import Death
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.reconnect import reconnecting
from keylane.store.sql import SQL

LAST_WAIT_SECONDS = 5


class Losses:
    """Each statement has a thread and a connection of its own, so an outage holds nothing up."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._releases: list[threading.Thread] = []
        self._renew_at: dict[int, float] = {}

    def keep_lease(self, worker: int, seconds: float) -> None:
        """A frozen process cannot. Were its lease to expire, nobody would know why it had."""
        if (now := time.monotonic()) >= self._renew_at.get(worker, 0):
            self._renew_at[worker] = now + self._settings.lease_seconds / 4
            self._execute("renew_lease", False, worker=worker, lease=int(seconds * SECOND))

    def release(self, worker: int, death: Death) -> None:
        """Its runs go on at once, as suspects."""
        self._renew_at.pop(worker, None)
        detail = as_text({"cause": death.cause, "functions": death.functions})
        self._releases = [thread for thread in self._releases if thread.is_alive()]
        self._releases.append(self._execute("lose_worker", True, worker=worker, detail=detail))

    def wait(self) -> None:
        for thread in self._releases:
            thread.join(LAST_WAIT_SECONDS)

    def _execute(self, name: str, insist: bool, **parameters: object) -> threading.Thread:
        def execute(db: Database) -> None:
            db.execute(SQL[name], parameters)

        def keep_trying() -> None:
            with suppress(psycopg.Error, KeylaneError):  # the next worker meets it, and says it
                reconnecting(self._settings, "worker", execute, give_up, outage, 0.1)

        give_up = threading.Event()
        outage = (lambda: None) if insist else give_up.set
        thread = threading.Thread(target=keep_trying, name="losses", daemon=True)
        thread.start()
        return thread
