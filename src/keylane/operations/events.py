"""Sending events to an agent."""

import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from keylane.errors import UsageError
from keylane.ids import new_run_id
from keylane.jsonlines import describe, read_values
from keylane.lanes.payloads import BadEvent, parse
from keylane.messages.events import ENVELOPE_HEADER, Address, Envelope
from keylane.settings import Settings
from keylane.streams import clients, topics

MAX_EVENT_ID_LENGTH = 10_000
_DELIVERY_MS = 20_000
_BATCH_BYTES = 1 << 20


def check_agent(agent: str, known: Collection[str]) -> None:
    """Refuse a name that is not among `known`. If nothing is known, the router will judge."""
    if agent in known or (not known and re.fullmatch(r"[a-z0-9-]{1,255}", agent)):
        return
    if nearest := get_close_matches(agent[:100].lower(), list(known), n=1):
        hint = f"Did you mean {nearest[0]!r}?"
    elif known:
        hint = "`keylane agents list` shows those that exist."
    else:
        hint = "A name has lower-case letters, digits and hyphens."
    raise UsageError(f"There is no agent named {agent[:100]!r}. {hint}")


def produce(producer: Producer, *arguments: Any, **options: Any) -> None:
    """Waits while the producer's queue is full. Each record in it is sent or times out."""
    while True:
        try:
            return producer.produce(*arguments, **options)
        except BufferError:
            producer.poll(0.05)


class Sender:
    """Writes events for the router. Making one waits on Kafka; threads may then share it."""

    def __init__(self, settings: Settings) -> None:
        # First, so that it connects while the topics are checked.
        self._producer = clients.producer(settings, message_timeout_ms=_DELIVERY_MS)
        topics.ensure_topics(settings)
        self.event_limit = topics.event_limit(settings)
        self._settings = settings

    def check(self, event: bytes) -> None:
        """Raise `UsageError` if the event could not become a run."""
        try:
            parse(event, self.event_limit)
        except BadEvent as fault:
            raise UsageError(str(fault)) from None

    def send(
        self,
        agent: str,
        event: bytes,
        event_id: str | None = None,
        headers: Mapping[str, bytes] | None = None,
        run_id: str | None = None,
        sent_by: str | None = None,
    ) -> str:
        """Send one event, as JSON text. Returns its run id once Kafka has stored it.

        If `event_id` turns out to be a duplicate, that id will stand for the first run's.
        """
        self.check(event)
        return self._deliver(agent, [event], event_id, headers, run_id, sent_by)[0]

    def signal(self, agent: str, address: Address, value: bytes, event_id: str | None) -> str:
        """Send a signal to a key. Returns its id once Kafka has stored it."""
        self.check(value)
        return self._deliver(agent, [value], event_id, signal=address)[0]

    def send_file(
        self,
        agent: str,
        path: Path,
        event_id: str | None = None,
        headers: Mapping[str, bytes] | None = None,
    ) -> Iterator[list[str]]:
        """Send a file's events, or nothing if one is bad. Yields batches of run ids."""
        # A copy, because standard input cannot be read twice and a file may change.
        with tempfile.TemporaryFile() as checked:
            count = 0
            for number, event in read_values(path, self.event_limit):
                try:
                    self.check(event)
                except UsageError as fault:
                    raise UsageError(
                        f"{describe(path)}, line {number}: {fault}. Nothing was sent. "
                        "Commas go only between the items of an array."
                    ) from None
                checked.write(event.replace(b"\n", b" ") + b"\n")
                count += 1
            if event_id is not None and count > 1:
                raise UsageError(f"An event id names one event, and {describe(path)} has {count}.")
            checked.seek(0)
            while lines := checked.readlines(_BATCH_BYTES):
                yield self._deliver(agent, [line[:-1] for line in lines], event_id, headers)

    def _deliver(
        self,
        agent: str,
        events: Sequence[bytes],
        event_id: str | None,
        headers: Mapping[str, bytes] | None = None,
        only_id: str | None = None,
        sent_by: str | None = None,
        signal: Address | None = None,
    ) -> list[str]:
        check_agent(agent, ())
        if event_id is not None and not 0 < len(event_id) <= MAX_EVENT_ID_LENGTH:
            raise UsageError(f"An event id has from 1 to {MAX_EVENT_ID_LENGTH:,} characters.")
        encoded_id = event_id.encode(errors="surrogatepass") if event_id else None
        topic = self._settings.topic("events")
        run_ids = [only_id] if only_id else [new_run_id() for _ in events]
        reports: list[KafkaError | None] = []
        try:
            for run_id, event in zip(run_ids, events, strict=True):
                envelope = Envelope(
                    v=2 if signal else 1,
                    agent=agent,
                    run_id=run_id,
                    event_id=encoded_id,
                    sent_by=sent_by,
                    signal=signal,
                )
                produce(
                    self._producer,
                    topic,
                    event,
                    agent.encode(),
                    headers={**(headers or {}), ENVELOPE_HEADER: msgspec.json.encode(envelope)},
                    on_delivery=lambda error, _: reports.append(error),
                )
            while len(reports) < len(events):
                self._producer.flush(0.1)
        except KafkaException as failure:
            reports.append(failure.args[0])
        if error := next(filter(None, reports), None):
            raise clients.unreachable(self._settings, f"sending was not confirmed ({error.str()})")
        return run_ids
