"""The loop in which every service that uses PostgreSQL waits out an outage."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from confluent_kafka import KafkaException

from keylane.settings import Settings
from keylane.store.database import OUTAGE, Database, first_line, open_connection
from keylane.streams.clients import problems

T = TypeVar("T")


def reconnecting(
    settings: Settings,
    name: str,
    work: Callable[[Database], T],
    stop: threading.Event,
    on_outage: Callable[[], None] = lambda: None,
    pause: float = 0.5,
) -> T | None:
    """Give `work` a connection, and a new one after each outage, until it returns or `stop`."""
    while not stop.is_set():
        try:
            with open_connection(settings) as db:
                return work(db)
        except (*OUTAGE, KafkaException) as error:
            on_outage()
            problems.report(name, f"the {name} service waits", cause=first_line(error))
            stop.wait(pause)
    return None


class DatabaseService:
    """A `Service` that lives on one connection. It sets `ready` itself, and an outage clears it."""

    name: str
    ready = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def serve(self, db: Database, stop: threading.Event) -> None:
        raise NotImplementedError

    def run(self, stop: threading.Event) -> None:
        outage = partial(setattr, self, "ready", False)
        reconnecting(self._settings, self.name, partial(self.serve, stop=stop), stop, outage)
