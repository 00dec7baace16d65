"""From an event's bytes to its payload, or to the reason why it cannot have one."""

import codecs
import math
import re
import sys
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from keylane.jsonlines import JSON_STRING
from keylane.lanes.keys import PADDED, DotPath, decode_exactly, key_text
from keylane.messages.depth import deeper_than
from keylane.messages.events import Origin

MAX_DEPTH = 100

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode
_PADDED = re.compile(PADDED.pattern.encode())
_WHITESPACE = b" \t\r\n"
_STRING_OR_NAN = re.compile(rb"(%b)|NaN|-?Infinity" % JSON_STRING.pattern, re.DOTALL)


class BadEvent(Exception):
    """The event cannot become a run. The text says why, and quotes nothing from the event."""


def parse(event: bytes, limit: int) -> tuple[bytes, Any]:
    """Check an event. Returns its JSON text and its value."""
    if len(event) > limit:
        raise BadEvent(f"the event has {len(event):,} bytes, and the limit is {limit:,}")
    text = event.removeprefix(codecs.BOM_UTF8).strip(_WHITESPACE)
    if deeper_than(text, MAX_DEPTH):
        raise BadEvent(f"the event is nested more than {MAX_DEPTH} deep")
    try:
        return text, _decode(text)
    except msgspec.ValidationError:
        raise BadEvent("the event holds a number that is out of range") from None
    except ValueError as error:
        if (b"NaN" in text or b"Infinity" in text) and (mended := without_nan(text)) != text:
            return parse(mended, len(mended))
        raise BadEvent(_why_not_json(text, error)) from None


def without_nan(text: bytes) -> bytes:
    """Python writes NaN, Infinity and -Infinity, which JSON lacks. They are read as null."""
    return _STRING_OR_NAN.sub(lambda found: found[1] or b"null", text)


def _why_not_json(text: bytes, error: ValueError) -> str:
    if not text:
        return "the event is empty, which is not JSON"
    try:
        text.decode()
    except UnicodeDecodeError as undecodable:
        return f"the event is not JSON: it is not UTF-8 text (byte {undecodable.start})"
    try:
        _decode(text.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0"))
    except ValueError:
        return f"the event is not JSON: {str(error).removeprefix('JSON is malformed: ')}"
    return "the event holds a lone surrogate (\\ud800 to \\udfff), which is not Unicode text"


def kafka_key_text(key: bytes | None) -> str | None:
    """A message's key as `_kafka.key` shows it."""
    try:
        return None if key is None else key.decode()
    except UnicodeDecodeError:
        return f"base64:{b64encode(key or b'').decode()}"


def kafka_field(origin: Origin, headers: dict[str, str | None]) -> dict[str, Any]:
    return msgspec.structs.asdict(origin) | {"key": kafka_key_text(origin.key), "headers": headers}


class Payload:
    """An event with its `_kafka` field. `text` keeps every number as the producer spelled it.

    A format's decimals are text, with their scale. `trimmed` gives the payload without that, so
    that the decimal 42.00 is the key 42, while the text "42.00" is not.
    """

    __slots__ = ("text", "trimmed", "value")

    def __init__(self, event: bytes, kafka: dict[str, Any] | None, limit: int) -> None:
        """With no `kafka`, it was read from no topic, and keeps the fields that it has."""
        text, value = parse(event, limit)
        if not isinstance(value, dict):
            text, value = b'{"message":%b}' % text, {"message": value}
        elif kafka is not None and "_kafka" in value:
            fields = _decode_fields(text)
            del fields["_kafka"], value["_kafka"]
            text = _encode(fields)
        self.text = text
        if kafka is not None:
            self.text = b'%b%b"_kafka":%b}' % (text[:-1], b"," if value else b"", _encode(kafka))
            if type(key := kafka.get("key")) is msgspec.Raw:  # a format has read it
                kafka = kafka | {"key": _decode(key)}
            value["_kafka"] = kafka
        self.value: dict[str, Any] = value
        self.trimmed: Callable[[], Payload] | None = None

    def key_at(self, path: DotPath) -> str | None:
        """The text of the value at a path. None if it is missing or null."""
        found = path.find(self.value)
        if self.trimmed and _PADDED.search(_encode(found)):
            return self.trimmed().key_at(path)
        if found is None or type(found) is str:
            return found
        if type(found) is int:
            return str(found)
        return key_text(path.find(decode_exactly(self.text)))

    def number_at(self, path: DotPath) -> float | None:
        """The number at a path, which may be written as text. None if there is none.

        One that is too large for a float is the largest float of its sign.
        """
        found = path.find(self.value)
        try:
            number = float(found) if type(found) in (int, float, str) else math.nan
        except OverflowError:
            number = math.inf if found > 0 else -math.inf
        except ValueError:
            return None
        if math.isinf(number) and not (type(found) is str and "inf" in found.lower()):
            return math.copysign(sys.float_info.max, number)
        return number if math.isfinite(number) else None

    def decimals_but(self, paths: Mapping[str, DotPath]) -> tuple[str, ...] | None:
        """For `Event.decimals_but`: those of the paths that have text which looks like one."""
        if not (self.trimmed and _PADDED.search(self.text)):
            return None
        return tuple(
            name
            for name, path in paths.items()
            if _PADDED.search(_encode(found := path.find(self.value)))
            and path.find(self.trimmed().value) == found
        )

    def id_at(self, paths: Sequence[DotPath]) -> bytes:
        """The event id that these paths give together.

        Empty if one finds nothing, since the rest may be the same for events that differ.
        """
        if len(paths) == 1:
            return (self.key_at(paths[0]) or "").encode()
        parts = [self.key_at(path) for path in paths]
        lacking = {path.root for path, part in zip(paths, parts, strict=True) if not part}
        if lacking and not (any(parts) and lacking == {self._absent_side()}):
            return b""
        return _encode(parts)

    def _absent_side(self) -> str | None:
        """A change event's insert has no `before`, and its delete no `after`."""
        sides = [name for name in ("before", "after") if self.value.get(name, ...) is None]
        return sides[0] if len(sides) == 1 else None
