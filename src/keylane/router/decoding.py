"""From a connector's record to the payload that its agents get."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Message
from msgspec import Raw

from keylane.formats import custom
from keylane.formats.choice import reader_for
from keylane.formats.codec import BadRecord, Reader, Unavailable, Unequipped
from keylane.formats.custom_decimals import EventWithDecimals
from keylane.formats.debezium import TOMBSTONE
from keylane.formats.framing import hint
from keylane.formats.values import trimmed_decimals
from keylane.lanes.headers import shown, theirs
from keylane.lanes.keys import decode_exactly, key_text
from keylane.lanes.payloads import BadEvent, Payload, kafka_field, kafka_key_text, parse
from keylane.messages.events import DECODED_HEADER, DECODED_KEY_HEADER, Origin
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.model import Project
from keylane.settings import Settings
from keylane.streams.clients import MAX_RECORD_BYTES
from keylane.streams.handler import Headers
from keylane.streams.output import headers_of

_Answer = bytes | BadRecord | Unavailable | None
_WITH_DECIMALS = frozenset({"avro", "protobuf", "debezium"})


class Record(NamedTuple):
    value: bytes
    origin: Origin  # with the key's bytes
    headers: Headers


class Decoded(NamedTuple):
    """A record's value and key as JSON, where a format has made that of them."""

    value: bytes | None = None
    key: bytes | None = None
    fault: str | None = None
    by: "Decoding | None" = None


AS_IT_IS = Decoded()


class Tombstone(BadEvent):
    """The record has a value, and its format says that this stands for none."""


def origin_of(message: Message, key: bytes | None) -> Origin:
    kind, timestamp = message.timestamp()
    at = None if kind == TIMESTAMP_NOT_AVAILABLE else timestamp
    return Origin(message.topic(), message.partition(), message.offset(), at, key)  # type: ignore[arg-type]


def record_of(message: Message) -> Record:
    """Of a source topic. A tombstone is no event, so look for that first."""
    return Record(message.value() or b"", origin_of(message, message.key()), headers_of(message))


def payload_of(record: Record, decoded: Decoded, limit: int) -> Payload:
    """Raises `BadEvent`."""
    if decoded.value == TOMBSTONE and decoded.by and decoded.by.name == "debezium":
        raise Tombstone("the record is a tombstone")
    if decoded.fault:
        raise BadEvent(decoded.fault)
    kafka = kafka_field(record.origin, shown(record.headers) if record.headers else {})
    if decoded.key is not None:
        kafka["key"] = Raw(decoded.key)
    try:
        payload = Payload(record.value if decoded.value is None else decoded.value, kafka, limit)
    except BadEvent as fault:
        if decoded.value is not None:
            raise BadEvent(f"once decoded, {fault}") from None
        if advice := hint(record.value, record.headers):
            raise BadEvent(f"the event is not JSON: {advice}") from None
        raise
    if (by := decoded.by) and (by.has_decimals or isinstance(decoded.value, EventWithDecimals)):
        payload.trimmed = lambda: payload_of(record, by.trimmed(record, decoded, limit), limit)
    return payload


def carried(headers: Headers) -> Decoded:
    """What a dead letter, or its replay, has kept of its decoding. The value may be cut short."""
    found = dict(headers)
    key = found.get(DECODED_KEY_HEADER)
    try:
        key = parse(key, len(key))[0] if key else None
    except BadEvent:
        key = None
    return Decoded(found.get(DECODED_HEADER) or None, key)


def key_shown(key: bytes | None, headers: Headers) -> str | None:
    """The text of a dead letter's key."""
    decoded = carried(headers).key
    return kafka_key_text(key) if decoded is None else key_text(decode_exactly(decoded))


def carried_payload(record: Record) -> Payload:
    """For those who have no project. Raises `BadEvent`."""
    return payload_of(record, carried(record.headers), MAX_RECORD_BYTES)


class Decoding:
    """How one connector reads its records. Threads may share it."""

    def __init__(
        self, settings: Settings, project: Project, spec: ConnectorSpec, *, previews: bool = False
    ) -> None:
        """One that `previews` a router's work raises `Unequipped`, and blames no record."""
        self._previews = previews
        self.name = spec.decode or spec.format
        self._value: Reader | None = None
        if spec.decode:
            self._value = custom.Decoder(project, spec.decode, settings.hash_seed)
        elif spec.format != "json":
            self._value = reader_for(settings, spec.format)
        self._key_format = spec.key_format or ("debezium" if spec.format == "debezium" else None)
        self._key = self._key_format and reader_for(settings, self._key_format, is_key=True)
        self.has_decimals = not _WITH_DECIMALS.isdisjoint((self.name, self._key_format))
        self._key_may_be_text = spec.key_format is None

    def payload(self, record: Record, limit: int) -> Payload:
        """It may block. Raises `BadEvent` or `Unavailable`."""
        return payload_of(record, self.decode([record], limit)[0], limit)

    def ready(self, record: Record) -> bool:
        """Whether `decode` would need no I/O."""
        key, headers = record.origin.key, record.headers
        if self._value and not self._value.ready(record.value, headers):
            return False
        return not (self._key and key) or self._key.ready(key, headers)

    def decode(self, records: Sequence[Record], limit: int) -> list[Decoded]:
        """As many of the first as can be read now. Raises `Unavailable` if that is none."""
        decoded: list[Decoded] = []
        for record, value in zip(records, self._values(records), strict=False):
            if self._previews and isinstance(value, Unequipped):
                raise value
            key = self._key_of(record, limit) if not isinstance(value, Unavailable) else value
            if isinstance(key, Unavailable):
                if decoded:
                    break
                raise key
            fault = None
            if isinstance(value, BadRecord):
                fault = f"the event cannot be read by `{self.name}`: {value}"
            elif isinstance(key, BadRecord):
                fault = f"the key cannot be read by `{self._key_format}`: {key}"
            decoded.append(Decoded(_json(value), _json(key), fault, self))
        return decoded

    def trimmed(self, record: Record, decoded: Decoded, limit: int) -> Decoded:
        """A record that was just decoded, read again with its decimals as a key spells them."""
        with trimmed_decimals():
            value: _Answer = None
            if isinstance(decoded.value, EventWithDecimals):
                value = decoded.value.trimmed
            elif not isinstance(self._value, custom.Decoder):
                value = next(self._values([record]))
            key = self._key_of(record, limit)
        return Decoded(_json(value) or decoded.value, _json(key) or decoded.key)

    def _values(self, records: Sequence[Record]) -> Iterator[_Answer]:
        if isinstance(self._value, custom.Decoder):
            calls = [(each.value, theirs(each.headers)) for each in records]
            return iter(self._value.read_many(calls))
        reader = self._value
        return (_read(reader, it.value, it.headers) if reader else None for it in records)

    def _key_of(self, record: Record, limit: int) -> _Answer:
        key = record.origin.key
        if not (self._key and key):
            return None
        read = _read(self._key, key, record.headers)
        if self._previews and isinstance(read, Unequipped):
            raise read
        if isinstance(read, bytes):
            try:
                return parse(read, limit)[0]
            except BadEvent as fault:
                read = BadRecord(str(fault).replace("the event", "it", 1))
        # Connect may write the key with another converter than the value.
        return None if isinstance(read, BadRecord) and self._key_may_be_text else read


def _read(reader: Reader, data: bytes, headers: Headers) -> _Answer:
    try:
        return reader.read(data, headers)
    except (BadRecord, Unavailable) as error:
        return error.with_traceback(None)
    except Exception as error:  # or this record would stop every router in turn
        return BadRecord(f"its reader raised {type(error).__name__}")


def _json(answer: _Answer) -> bytes | None:
    return answer if isinstance(answer, bytes) else None
