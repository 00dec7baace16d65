"""One Protobuf schema, ready to read and write records."""

from collections.abc import Callable
from functools import cached_property
from io import BytesIO
from typing import Any

from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import SerializationError
from google.protobuf.message import DecodeError, EncodeError
from google.protobuf.message_factory import GetMessageClass

from keylane.formats.codec import BadRecord, Unavailable
from keylane.formats.protobuf import reading, writing
from keylane.formats.protobuf.descriptors import Indexes, message_types
from keylane.formats.registry import Fetched
from keylane.formats.values import Convert, Misfit, encode

_FIRST: Indexes = (0,)
_MAX_INDEXES = 100
# By the time that the deserializer is called, the id and the indexes have been taken off.
_UNFRAMED = {"schema.id.deserializer": lambda data, *_: BytesIO(data)}


class ProtobufSchema:
    def __init__(self, fetched: Fetched, written: str | None = None) -> None:
        """`written` names the message to write, if that is not the first."""
        self._types = message_types(fetched)
        self._written = _named(written, self._types) if written else _FIRST
        self._readers: dict[Indexes, tuple[Callable[[bytes], Any], reading.Convert]] = {}

    def read(self, body: bytes) -> bytes:
        indexes, data = _split(body)
        deserialize, convert = self._readers.get(indexes) or self._reader(indexes)
        try:
            message = deserialize(data)
        except SerializationError:
            raise BadRecord("it is cut short, too deep, or does not follow its schema") from None
        if not message.IsInitialized():
            raise BadRecord("it lacks a required field")
        return encode(convert(message, reading.Room()))

    def _reader(self, indexes: Indexes) -> tuple[Callable[[bytes], Any], reading.Convert]:
        if not (message_type := self._types.get(indexes)):
            raise BadRecord("it names a message that is not in its schema")
        deserializer = ProtobufDeserializer(GetMessageClass(message_type), _UNFRAMED)
        self._readers[indexes] = deserializer, reading.converter(message_type, {})
        return self._readers[indexes]

    @cached_property
    def _fit(self) -> Convert:
        return writing.converter(self._types[self._written], {})

    def write(self, value: Any) -> bytes:
        if self._written not in self._types:
            raise Misfit("cannot be written with a schema that has no message")
        try:
            data: bytes = self._fit(value).SerializeToString(deterministic=True)
            return _joined(self._written) + data
        except (DecodeError, EncodeError):
            raise Misfit("is nested too deep") from None


def _named(name: str, types: dict[Indexes, Any]) -> Indexes:
    """By its full name, or by the end of it that only one message has."""
    names = {f".{each.full_name}": indexes for indexes, each in types.items()}
    wanted = f".{name.lstrip('.')}"
    found = [wanted] if wanted in names else [each for each in names if each.endswith(wanted)]
    if len(found) != 1:
        choices = ", ".join(each[1:] for each in (found or list(names))[:20])
        raise Unavailable(f"the connector's `message` must be one of its schema's: {choices}")
    return names[found[0]]


def _joined(indexes: Indexes) -> bytes:
    if indexes == _FIRST:
        return b"\0"
    joined = bytearray()
    for number in (len(indexes), *indexes):
        number <<= 1
        while number > 127:
            joined.append(number & 127 | 128)
            number >>= 7
        joined.append(number)
    return bytes(joined)


def _split(body: bytes) -> tuple[Indexes, bytes]:
    """A record begins with a count and that many indexes, each a zigzag varint."""
    if body[:1] == b"\0":
        return _FIRST, body[1:]
    numbers: list[int] = []
    number = shift = 0
    for position, byte in enumerate(body[: 3 * _MAX_INDEXES], 1):
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            numbers.append((number >> 1) ^ -(number & 1))
            number = shift = 0
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:]), body[position:]
    raise BadRecord("it does not say which message of its schema it is")
