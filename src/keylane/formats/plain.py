"""The formats that have no schema: json, text and bytes."""

from base64 import b64encode

import msgspec

from keylane.formats import values
from keylane.formats.codec import BadRecord
from keylane.formats.framing import hint
from keylane.journal.value_types import Notes
from keylane.lanes.payloads import BadEvent, parse
from keylane.streams.handler import Headers


class _PlainReader:
    def __init__(self, is_key: bool = False) -> None:
        self._is_key = is_key

    def ready(self, data: bytes, headers: Headers) -> bool:
        return True

    def _refusal(self, cause: str, data: bytes, headers: Headers) -> BadRecord:
        advice = hint(data, headers, self._is_key)
        return BadRecord(f"{cause}: {advice}" if advice else cause)


class JsonReader(_PlainReader):
    def read(self, data: bytes, headers: Headers) -> bytes:
        try:
            return parse(data, len(data))[0]
        except BadEvent as error:
            cause = str(error).replace("the event", "it", 1)
            raise self._refusal(cause, data, headers) from None


class TextReader(_PlainReader):
    def read(self, data: bytes, headers: Headers) -> bytes:
        try:
            return msgspec.json.encode(data.decode())
        except UnicodeDecodeError as error:
            cause = f"it is not UTF-8 text (byte {error.start})"
            raise self._refusal(cause, data, headers) from None


class BytesReader(_PlainReader):
    def read(self, data: bytes, headers: Headers) -> bytes:
        return b'"%b"' % b64encode(data)


class JsonWriter:
    def ready(self) -> bool:
        return True

    def write(self, value: bytes, types: Notes = None) -> bytes:
        return value


class TextWriter(JsonWriter):
    def write(self, value: bytes, types: Notes = None) -> bytes:
        text = values.decode(value)
        if text is None:
            raise BadRecord("the value is null, which is not text")
        return text.encode() if type(text) is str else value


class BytesWriter(JsonWriter):
    def write(self, value: bytes, types: Notes = None) -> bytes:
        try:
            return values.to_bytes(values.decode(value))
        except values.Misfit as misfit:
            raise BadRecord(str(misfit)) from None
