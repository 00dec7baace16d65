"""One Avro schema, ready to read and write records."""

import json
import secrets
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

# Put behind a record and read as one more field, it shows whether the record ended where it should.
_END = secrets.token_bytes(8)
_START = frame(0)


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
        value = self._bare.schema(self.root)
        self._parsed = parse_schema(types.record("Value", {"value": value}))
        end = {"type": "fixed", "name": "End", "size": len(_END)}
        client: Any = _OneSchema(types.record("Ended", {"value": value, "end": end}))
        self._deserialize = AvroDeserializer(client)
        self._convert = reading.converter(self.root, {})
        self._needs_measuring = bounds.needs_measuring(self.root)

    def read(self, body: bytes) -> bytes:
        # Confluent's serializers write a schema of just `bytes` with no length.
        value = body if self.root.kind == "bytes" else self._deserialized(body)
        return encode(self._convert(value) if self._convert else value)

    def _deserialized(self, body: bytes) -> Any:
        try:
            if self._needs_measuring:
                bounds.Measure(body).skip(self.root)
            ended: Any = self._deserialize(_START + body + _END)
        except BadRecord:
            raise
        except Exception:  # the library's errors are of many types, and may quote the record
            raise BadRecord("it is cut short, or does not follow its schema") from None
        if ended["end"] != _END:
            raise BadRecord("it has bytes left over after its value")
        return ended["value"]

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
