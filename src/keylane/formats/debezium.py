"""Debezium's change events and their keys, in JSON or Avro, with or without Connect's envelope."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from keylane.formats import connect_types, values
from keylane.formats.avro.types import Type
from keylane.formats.codec import BadRecord, Unavailable, Unequipped
from keylane.formats.framing import unframe
from keylane.formats.plain import JsonReader
from keylane.formats.registry import FAMILY, URL
from keylane.project.fields.extras import missing_extra
from keylane.settings import Settings
from keylane.streams.handler import Headers

if TYPE_CHECKING:
    from keylane.formats.avro.schema import AvroSchema
    from keylane.formats.registered import RegisteredReader

    AvroReader = RegisteredReader[AvroSchema]

# What an envelope with nothing in it is read as. Like a record with no value, it is no event.
TOMBSTONE = b"null"

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class DebeziumReader:
    def __init__(self, settings: Settings, avro: Callable[[], "AvroReader"], is_key: bool) -> None:
        self._has_registry = bool(settings.family(FAMILY).get("url"))
        self._make_avro = avro
        self._json = JsonReader(is_key)
        self._is_key = is_key

    def ready(self, data: bytes, headers: Headers) -> bool:
        if not (self._has_registry and self._is_framed(data, headers)):
            return True
        return self._avro is not None and self._avro.ready(data, headers)

    def read(self, data: bytes, headers: Headers) -> bytes:
        if self._is_framed(data, headers):
            schema, text = self._from_avro(data, headers)
        else:
            schema, text = _opened(self._json.read(data, headers))
        value = values.decode(text)
        try:
            value = connect_types.convert(schema, value) if schema else value
        except values.Misfit as misfit:
            raise BadRecord(str(misfit)) from None
        return values.encode(_key(value) if self._is_key else _event(value))

    def _is_framed(self, data: bytes, headers: Headers) -> bool:
        try:
            return bool(unframe(data, headers, self._is_key))
        except BadRecord:
            return False

    @cached_property
    def _avro(self) -> "AvroReader | None":
        return None if missing_extra("avro") else self._make_avro()

    def _from_avro(self, data: bytes, headers: Headers) -> tuple[Type | None, bytes]:
        # Waiting would let one stray record stop a topic of JSON for good.
        if not self._has_registry:
            raise Unequipped(f"it was written for a schema registry, and {URL} is not set")
        if self._avro is None:
            raise Unavailable(f"the record is in Avro, and {missing_extra('avro')}")
        return self._avro.schema(data, headers).root, self._avro.read(data, headers)


def _opened(text: bytes) -> tuple[Type | None, bytes]:
    """The schema and the payload of an envelope. A row's columns may have the same two names."""
    fields = _decode_fields(text) if text.startswith(b"{") else {}
    if fields.keys() == {"schema", "payload"}:
        schema, payload = bytes(fields["schema"]), bytes(fields["payload"])
        if schema.startswith(b"{") and "type" in _decode_fields(schema):
            return connect_types.type_of(schema), payload
        if schema == b"null" and payload.startswith((b"{", b"null")):
            return None, payload
    return None, text


def _key(key: Any) -> Any:
    """A key of one column is that column's value, as other producers would write it."""
    return next(iter(key.values())) if type(key) is dict and len(key) == 1 else key


def _event(event: Any) -> Any:
    """A change gains `row`, which a delete has too."""
    match event:
        case {"op": str(), "source": dict()}:
            after = event.get("after")
            event.setdefault("row", event.get("before") if after is None else after)
    return event
