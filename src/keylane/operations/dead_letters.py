"""A dead letter's record, as an operator sees it. This needs Kafka alone."""

from typing import NamedTuple

import msgspec
from confluent_kafka import Message, TopicPartition
from msgspec import structs

from keylane.clock import to_datetime
from keylane.lanes.payloads import BadEvent, Payload, kafka_key_text
from keylane.messages.dead_letters import Letter
from keylane.messages.events import DECODED_HEADER, ENVELOPE_HEADER, Envelope, Origin
from keylane.router.decoding import Record, carried, carried_payload, key_shown
from keylane.router.outbound import outbound_key
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.handler import Headers
from keylane.streams.output import headers_of

PREVIEW_BYTES = 200


class Stored(NamedTuple):
    """A letter, and its record on the topic."""

    letter: Letter
    message: Message
    origin: Origin  # of the event itself, however often it was replayed
    envelope: Envelope | None  # if the event was sent or replayed
    added: tuple[tuple[str, bytes], ...] = ()  # headers that it lacks on the topic

    @property
    def key(self) -> bytes | None:
        return self.origin.key

    @property
    def value(self) -> bytes:
        return self.message.value() or b""

    @property
    def headers(self) -> Headers:
        return [*headers_of(self.message), *self.added]

    @property
    def key_text(self) -> str | None:
        """As a lane would have it, if its connector has a `key_format`."""
        return key_shown(self.key, self.headers)

    @property
    def readable(self) -> bytes:
        """Its value as JSON, perhaps cut short, if its format could read it. Else its bytes."""
        return carried(self.headers).value or self.value

    def origin_only(self) -> Payload:
        """A payload with `_kafka` alone, which even an unreadable event has."""
        headers = [each for each in self.headers if each[0] != DECODED_HEADER]
        return carried_payload(Record(b"{}", self.origin, headers))

    def payload(self) -> Payload | None:
        """As an agent would get it. None unless it is JSON, or its format could read it."""
        try:
            return carried_payload(Record(self.value, self.origin, self.headers))
        except BadEvent:
            return None


class NewLetters:
    """The letters that come after this is made, without reading the earlier ones."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._by_run_id: dict[str, Letter] = {}
        with clients.reaching(settings):
            admin = clients.admin(settings)
            partitions = clients.partitions_of(admin, settings.topic("dead-letters"))
            ends = clients.end_offsets(admin, partitions)
        self._reader = clients.consumer(settings, settings.topic("reader"), fetch_wait_max_ms=100)
        self._reader.assign([TopicPartition(*partition, end) for partition, end in ends.items()])

    def close(self) -> None:
        self._reader.close()

    def find(self, run_id: str) -> Letter | None:
        for message in self._reader.consume(1000, 0):
            if not message.error() and (stored := read_letter(self._settings, message)).envelope:
                self._by_run_id[stored.envelope.run_id] = stored.letter
        return self._by_run_id.get(run_id)


def read_letter(settings: Settings, message: Message) -> Stored:
    """As an open letter. Its mark, if it has one, says otherwise."""
    fields = letter_fields(message)
    timestamp = _number(fields, "timestamp")
    place = fields.get("topic", ""), _number(fields, "partition"), _number(fields, "offset")
    origin = Origin(*place, timestamp if timestamp >= 0 else None, message.key())
    run_id = None
    envelope = _envelope_of(message) if origin.topic == settings.topic("events") else None
    if envelope:
        # It has an origin if it was set aside again after a replay.
        origin, run_id = envelope.origin or structs.replace(origin, key=None), envelope.run_id
    elif origin.topic == settings.topic("results"):
        run_id = _shown(kafka_key_text(origin.key))
        origin = structs.replace(origin, key=outbound_key(message))
    elif origin.topic == settings.topic("emits"):
        run_id = fields.get("run-id")
    value, headers = message.value() or b"", headers_of(message)
    address = envelope.signal if envelope else None
    letter = Letter(
        letter_id=f"{message.partition()}-{message.offset()}",
        at=to_datetime(message.timestamp()[1] * 1000),
        role=fields.get("role", ""),
        reason=fields.get("reason", ""),
        topic=origin.topic,
        partition=origin.partition,
        offset=origin.offset,
        agents=[name for name in fields.get("agent", "").split(",") if name],
        connector=fields.get("connector") or None,
        key=_shown(address.key if address else key_shown(origin.key, headers)),
        preview=(carried(headers).value or value)[:PREVIEW_BYTES].decode(errors="backslashreplace"),
        size=len(value),
        run_id=run_id,
    )
    return Stored(letter, message, origin, envelope)


def _shown(text: str | None) -> str | None:
    return text and text[:PREVIEW_BYTES]


def why_no_run(letter: Letter) -> str:
    sequel = "It has no run unless that letter is replayed."
    return (
        f"The event {letter.run_id} became the dead letter {letter.letter_id}: {letter.reason}. "
        + ("That letter was dismissed." if letter.state == "dismissed" else sequel)
    )


def _envelope_of(message: Message) -> Envelope | None:
    try:
        header = dict(headers_of(message)).get(ENVELOPE_HEADER)
        return msgspec.json.decode(header or b"", type=Envelope)
    except (ValueError, RecursionError):
        return None


def letter_fields(message: Message) -> dict[str, str]:
    """The `keylane-` headers, without that prefix."""
    return {
        name.removeprefix("keylane-"): value.decode(errors="replace")
        for name, value in headers_of(message)
        if name.startswith("keylane-") and value is not None
    }


def _number(fields: dict[str, str], name: str) -> int:
    try:
        return int(fields[name])
    except (KeyError, ValueError):
        return -1
