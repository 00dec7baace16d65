"""The connectors as an API node knows them. A page that only warns does not wait for Kafka."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka.admin import AdminClient

from keylane.errors import KeylaneError, Unreachable
from keylane.operations.connectors.listing import list_connectors, list_warnings
from keylane.operations.connectors.progress import Progress
from keylane.operations.connectors.shapes import ConnectorSummary, ConnectorWarning
from keylane.scrubbing import scrub
from keylane.settings import Settings
from keylane.streams import clients

FRESH_SECONDS, STALE_SECONDS = 1, 5
PATIENCE_SECONDS = 2  # for a look that replaces stale warnings


class Board:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._progress = Progress(settings)
        self._admin: AdminClient | None = None
        self._turn = threading.Lock()
        self._warnings: list[ConnectorWarning] = []
        self.trouble: str | None = None  # why the last look failed
        self._looked_at = float("-inf")
        self._looking = threading.Lock()

    def connectors(self) -> list[ConnectorSummary]:
        with self._caught_up() as admin:
            return list_connectors(self._settings, admin, self._progress)

    def warnings(self) -> list[ConnectorWarning]:
        """As they were last seen. Asking starts another look."""
        age = time.monotonic() - self._looked_at
        if age > FRESH_SECONDS and self._looking.acquire(blocking=False):
            look = threading.Thread(target=self._look, name="connectors", daemon=True)
            look.start()
            look.join(PATIENCE_SECONDS if age > STALE_SECONDS else 0)
        return self._warnings

    def _look(self) -> None:
        try:
            with self._caught_up():
                self.trouble = None
        except KeylaneError as failure:
            self.trouble = scrub(str(failure))
        finally:
            self._looked_at = time.monotonic()
            self._looking.release()

    @contextmanager
    def _caught_up(self) -> Iterator[AdminClient]:
        if not self._turn.acquire(timeout=clients.TIMEOUT):
            raise Unreachable("Kafka is not answering quickly enough. Try again.")
        try:
            admin, self._admin = self._admin, None  # one that fails may keep to a former leader
            admin = clients.admin(self._settings) if admin is None else admin
            with clients.reaching(self._settings):
                admin.poll(0)
                self._progress.catch_up(admin)
                self._warnings = list_warnings(self._progress)
                yield admin
            self._admin = admin
        finally:
            self._turn.release()
