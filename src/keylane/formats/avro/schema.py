"""One Avro schema, ready to read and write records."""

import json
from functools import cached_property
from io import BytesIO
from typing import Any

from confluent_kafka.schema_registry import Schema
from confluent_kafka.schema_registry.avro import AvroDeserializer
from fastavro import parse_schema, schemaless_writer

from keylane.formats.avro import bounds, reading, types
from keylane.formats.avro.writing import Fitting
from keylane.formats.codec import BadRecord
from keylane.formats.framing import frame
from keylane.formats.registry import Fetched
from keylane.formats.values import Convert, encode

_START = frame(0)
_PADDING = b"\0"  # the deserializer refuses a value that takes no bytes


class _OneSchema:
    """Stands in for the registry's client, so that the deserializer does no I/O."""

    def __init__(self, schema: Any) -> None:
        self._schema = Schema(json.dumps(schema), "AVRO")

    def get_schema(self, *_: object, **__: object) -> Schema:
        return self._schema

    def config(self) -> dict[str, Any]:
        return {}


class AvroSchema:
    def __init__(self, fetched: Fetched) -> None:
        self.root = types.parse(fetched)
        self._bare = types.Bare()
        wrapped = types.record("Value", {"value": self._bare.schema(self.root)})
        self._parsed = parse_schema(wrapped)
        client: Any = _OneSchema(wrapped)
        self._deserialize = AvroDeserializer(client)
        self._convert = reading.converter(self.root, {})

    def read(self, body: bytes) -> bytes:
        # Confluent's serializers write a schema of just `bytes` with no length.
        value = body if self.root.kind == "bytes" else self._deserialized(body)
        return encode(self._convert(value) if self._convert else value)

    def _deserialized(self, body: bytes) -> Any:
        bounds.check(self.root, body)
        try:
            wrapped: Any = self._deserialize(_START + body + _PADDING)
        except Exception:  # the library's errors are of many types, and may quote the record
            raise BadRecord(bounds.MALFORMED) from None
        return wrapped["value"]

    @cached_property
    def _fit(self) -> Convert:
        return Fitting(self._bare).converter(self.root)

    def write(self, value: Any) -> bytes:
        fitted = self._fit(value)
        if self.root.kind == "bytes":
            return bytes(fitted)
        out = BytesIO()
        schemaless_writer(out, self._parsed, {"value": fitted})
        return out.getvalue()
