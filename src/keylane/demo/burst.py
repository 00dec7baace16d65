"""Sends the demo's events, and gathers what became of them from the public topics."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from confluent_kafka.admin import NewTopic  # type: ignore[attr-defined]

from keylane.errors import KeylaneError
from keylane.messages.results import ENDED
from keylane.settings import Settings
from keylane.streams import clients

TOPIC = "orders"
EVENTS = [
    {"order": order, "status": status}
    for order, status in [
        ("A-17", "placed"),
        ("B-42", "placed"),
        ("A-17", "paid"),
        ("A-17", "packed"),
        ("B-42", "paid"),
        ("A-17", "shipped"),
        ("B-42", "refunded"),
    ]
]
TIMEOUT = 60

Record = dict[str, Any]


class Outcome(NamedTuple):
    event: dict[str, str]
    result: Record
    verdict: Record


def create_topic(settings: Settings) -> None:
    admin = clients.admin(settings)
    admin.create_topics([NewTopic(TOPIC, 1)])[TOPIC].result()


def send(settings: Settings) -> None:
    producer = clients.producer(settings, linger_ms=500)  # one batch, as a burst is
    for event in EVENTS:
        producer.produce(TOPIC, json.dumps(event).encode())
    if producer.flush(TIMEOUT):
        raise KeylaneError("Kafka did not take the demo's events.")


def outcomes(settings: Settings, count: int, watch: Callable[[float], None]) -> list[Outcome]:
    """`watch` waits that long, and raises if the node has failed."""
    stop = threading.Event()

    def records(topic: str) -> Iterator[Record]:
        for message in clients.follow(settings, settings.topic(topic), stop):
            yield json.loads(message.value() or b"")

    def by_run(found: Iterator[Record]) -> dict[str, Record]:
        latest = {}
        for record in found:
            latest[record["run_id"]] = record
            if len(latest) == count:
                break
        return latest

    final = (each for each in records("verdicts") if each["evidence"]["status"] in ENDED)
    deadline = time.monotonic() + TIMEOUT
    with ThreadPoolExecutor() as pool:
        results, verdicts = pool.submit(by_run, records("results")), pool.submit(by_run, final)
        try:
            while not (results.done() and verdicts.done()):
                if time.monotonic() > deadline:
                    raise KeylaneError(f"The demo's runs did not end within {TIMEOUT} s.")
                watch(0.05)
        finally:
            stop.set()
    return [
        Outcome(EVENTS[result["source"]["offset"]], result, verdicts.result()[run_id])
        for run_id, result in results.result().items()
    ]
