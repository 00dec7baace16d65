"""Carries the outbox to Kafka, at least once. The scheduler and the aggregator ignore repeats."""

import random
import threading
import time

import msgspec
import structlog
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from keylane.errors import KeylaneError
from keylane.settings import Settings
from keylane.store.changes import Outgoing, Parcel
from keylane.store.database import OUTAGE, Database, first_line, open_connection, scalar
from keylane.store.sql import SQL
from keylane.streams import clients

POLL_SECONDS = 0.5  # for parcels that other processes have left
# Each round costs the scheduler a transaction. So a round waits for a quick run's end to join its
# start, and under load the rounds of all relays together are further apart.
GATHER_SECONDS = 0.01
PACE_SECONDS = 0.1
PROBE_SECONDS = 3  # with nothing to send, this is how an outage of Kafka is noticed
DELIVERY_SECONDS = 4  # less than a transaction may stay idle

stirred = threading.Event()  # set by this process's worker after each commit

log = structlog.get_logger()
_parcels = msgspec.msgpack.Decoder(Parcel)


class Relay:
    name = "outbox"
    ready = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._topics = {name: settings.topic(name) for name in ("commands", "health")}
        self._failure: KafkaError | None = None

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            producer = clients.producer(
                self._settings,
                on_delivery=self._failed,
                delivery_report_only_error=True,
                queue_buffering_max_messages=0,
                linger_ms=20,  # a flush sends at once
            )
            try:
                with open_connection(self._settings) as db:
                    self._carry(db, producer, stop)
            except (*OUTAGE, KafkaException, BufferError) as error:
                self.ready = False
                clients.troubles.report("outbox", "the outbox waits", cause=first_line(error))
                producer.purge()
                stop.wait(POLL_SECONDS)

    def _carry(self, db: Database, producer: Producer, stop: threading.Event) -> None:
        self._failure = None
        heard = self._probe(producer)  # or the first round would wait for the metadata
        while True:
            stirred.clear()
            began, stopping = time.monotonic(), stop.is_set()
            rested = scalar(db, SQL["since_last_round"])
            if rested is not None and rested < PACE_SECONDS and not stopping:
                self.ready = True
                time.sleep(PACE_SECONDS - rested + random.random() * GATHER_SECONDS)
                continue
            carried = rested is not None and self._round(db, producer)
            self.ready = True
            if stopping and not (carried and stirred.is_set()):
                return
            if carried:
                heard = began
                time.sleep(max(0, began + PACE_SECONDS - time.monotonic()))
            elif began > heard + PROBE_SECONDS:
                heard = self._probe(producer)
            elif stirred.wait(POLL_SECONDS):
                time.sleep(GATHER_SECONDS)

    def _probe(self, producer: Producer) -> float:
        for topic in self._topics.values():
            producer.list_topics(topic, timeout=DELIVERY_SECONDS)
        return time.monotonic()

    def _round(self, db: Database, producer: Producer) -> bool:
        """The rows are deleted only if Kafka has taken every record in them."""
        with db.transaction():
            db.execute(SQL["lock_outbox"])
            rows = db.execute(SQL["take_parcels"], binary=True).fetchall()
            for _, parcel in sorted(rows):
                for topic, key, value in _records(parcel):
                    producer.produce(self._topics[topic], value, key)
            if producer.flush(DELIVERY_SECONDS) or self._failure:
                raise KafkaException(self._failure or KafkaError(KafkaError._TIMED_OUT))
        return bool(rows)

    def _failed(self, error: KafkaError | None, _: Message) -> None:
        self._failure = error or self._failure


def _records(parcel: bytes) -> list[Outgoing]:
    try:
        return _parcels.decode(parcel).records
    except msgspec.DecodeError as error:
        raise KeylaneError(
            f"A row of the outbox cannot be read: {error}. "
            "If a newer Keylane wrote it, upgrade this node."
        ) from None
