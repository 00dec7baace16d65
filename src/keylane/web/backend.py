"""What requests reach PostgreSQL, Kafka and the artifact store through. Every method blocks."""

import selectors
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

from keylane.artifacts.store import Artifacts
from keylane.errors import KeylaneError, Unreachable
from keylane.messages.dead_letters import Letter
from keylane.operations.connectors.board import Board
from keylane.operations.events import Sender
from keylane.operations.letters.index import letter_of_event
from keylane.settings import Settings
from keylane.store.database import OUTAGE, Database, explained, open_connection, reported_read_only

MAX_CONNECTIONS = 8
TIMEOUT = 2  # seconds for a free connection, for its answer, and for a new one


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.artifacts = Artifacts(settings)
        self.connectors = Board(settings)
        self._sender: Sender | None = None
        self._idle: list[Database] = []
        self._room = threading.Semaphore(MAX_CONNECTIONS)

    def find_letter(self, run_id: str) -> Letter | None:
        """The dead letter that explains why this id names no run, if there is one."""
        with self.database() as db:
            return letter_of_event(db, run_id)

    def sender(self) -> Sender:
        try:
            self._sender = self._sender or Sender(self.settings)
        except KeylaneError as failure:  # such as a refused login, which is not the caller's fault
            raise Unreachable(str(failure)) from None
        return self._sender

    @contextmanager
    def database(self) -> Iterator[Database]:
        """A pool would wait an outage out. This reports it at once, with its cause."""
        if not self._room.acquire(timeout=TIMEOUT):
            raise Unreachable("PostgreSQL is not answering quickly enough. Try again.")
        try:
            with explained(self.settings):
                db = self._connection()
                try:
                    yield db
                finally:
                    self._idle.append(db)
        finally:
            self._room.release()

    def _connection(self) -> Database:
        with suppress(IndexError):
            # A read-only server can be read, but the address may lead to a new primary by now.
            if _answers(db := self._idle.pop()) and not reported_read_only(db):
                return db
            db.close()
            while True:  # the others are no better
                self._idle.pop().close()
        return open_connection(self.settings, writable=False, connect_timeout=str(TIMEOUT))


def _answers(db: Database) -> bool:
    """An empty query with a time limit, which a frozen server would not enforce itself."""
    try:
        db.pgconn.send_query(b"")
        with selectors.DefaultSelector() as selector:
            selector.register(db.pgconn.socket, selectors.EVENT_READ)
            if not selector.select(TIMEOUT):
                return False
        results = [result.status for result in iter(db.pgconn.get_result, None)]
    except OUTAGE:
        return False
    return results == [psycopg.pq.ExecStatus.EMPTY_QUERY]
