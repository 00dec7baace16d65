"""Keeps the index of dead letters up to date."""

import threading
import time
from contextlib import closing, suppress
from functools import partial

import structlog
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient

from keylane import metrics
from keylane.errors import Unreachable
from keylane.operations.letters.expiry import read_expiry
from keylane.operations.letters.index import count_letters
from keylane.operations.letters.indexing import Position, catch_up
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.store.reconnect import reconnecting
from keylane.streams import clients
from keylane.streams.stamps import is_identity

log = structlog.get_logger()

EVERY_SECONDS = 30  # nothing announces that letters have expired
GATHER_SECONDS = 0.25


class LetterIndexer:
    """No run depends on it, so it never keeps its node from being ready."""

    name = "letters"
    ready = True

    def __init__(self, settings: Settings, *, prompt: bool) -> None:
        """`prompt`: pages show the index, so each new letter and mark is copied at once."""
        self._settings = settings
        self._prompt = prompt
        self._checked_expiry = False

    def run(self, stop: threading.Event) -> None:
        reconnecting(self._settings, self.name, partial(self._serve, stop=stop), stop)

    def _serve(self, db: Database, stop: threading.Event) -> None:
        settings, admin = self._settings, clients.admin(self._settings)
        if not self._prompt:
            while not stop.wait(EVERY_SECONDS):
                self._catch_up(db, admin, stop)
            return
        with closing(clients.consumer(settings, settings.topic(self.name))) as reader:
            while not stop.wait(GATHER_SECONDS):
                self._await_news(reader, self._catch_up(db, admin, stop), stop)

    def _catch_up(self, db: Database, admin: AdminClient, stop: threading.Event) -> Position:
        admin.poll(0)
        position = catch_up(self._settings, db, admin=admin, stop=stop)
        metrics.OPEN_DEAD_LETTERS.set(count_letters(db))
        if not self._checked_expiry:
            with suppress(Unreachable):
                if read_expiry(self._settings, admin).retention is None:
                    log.warning("Dead letters never expire. See `keylane dead-letters expire`.")
                self._checked_expiry = True
        return position

    def _await_news(self, reader: Consumer, position: Position, stop: threading.Event) -> None:
        reader.assign(
            [
                TopicPartition(self._settings.topic(name), number, offset)
                for name, offsets in [
                    ("replays", position.marks),
                    ("dead-letters", position.letters),
                ]
                for number, offset in offsets.items()
            ]
        )
        deadline = time.monotonic() + EVERY_SECONDS
        while not stop.is_set() and time.monotonic() < deadline:
            if (message := reader.poll(0.5)) is not None and not (
                message.error() or is_identity(message)
            ):
                break
        reader.unassign()
