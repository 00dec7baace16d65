"""The reader and the writer of each format. A format's libraries are imported when it is chosen."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import structlog

from keylane.errors import UsageError
from keylane.formats import plain
from keylane.formats.codec import Reader, Unavailable, Writer
from keylane.formats.debezium import DebeziumReader
from keylane.formats.registered import RegisteredReader, RegisteredWriter, Schema
from keylane.formats.registry import FORMATS, Fetched, registry_of
from keylane.project.fields.connectors import ConnectorSpec
from keylane.project.fields.extras import missing_extra
from keylane.settings import Settings

if TYPE_CHECKING:
    from keylane.formats.avro.schema import AvroSchema

log = structlog.get_logger()

_READERS: dict[str, Callable[[bool], Reader]] = {
    "json": plain.JsonReader,
    "text": plain.TextReader,
    "bytes": plain.BytesReader,
}
_WRITERS = {"json": plain.JsonWriter, "text": plain.TextWriter, "bytes": plain.BytesWriter}


def needs_registry(format: str | None) -> bool:
    return format in FORMATS.values()


def report_registry(settings: Settings, specs: Iterable[ConnectorSpec]) -> None:
    """Logs the connectors that will wait because the registry's settings are missing or wrong."""
    for spec in specs:
        if needs_registry(spec.format) or needs_registry(spec.key_format):
            try:
                registry_of(settings).check()
            except Unavailable as error:
                log.error(
                    "a connector needs a schema registry", connector=spec.name, cause=str(error)
                )


def reader_for(settings: Settings, format: str, is_key: bool = False) -> Reader:
    if format in _READERS:
        return _READERS[format](is_key)
    if format == "debezium":
        return DebeziumReader(settings, lambda: avro_reader(settings, is_key), is_key)
    return RegisteredReader(registry_of(settings), format, _schema_kind(format), is_key)


def writer_for(
    settings: Settings, format: str, subject: str, is_key: bool = False, message: str | None = None
) -> Writer:
    if format in _WRITERS:
        return _WRITERS[format]()
    kind = _schema_kind(format, message)
    return RegisteredWriter(registry_of(settings), format, kind, subject, is_key)


def _schema_kind(format: str, message: str | None = None) -> Callable[[Fetched], Schema]:
    if cause := missing_extra(format):
        raise UsageError(cause)
    if format == "avro":
        from keylane.formats.avro.schema import AvroSchema

        return AvroSchema
    if format == "protobuf":
        from keylane.formats.protobuf.schema import ProtobufSchema

        return partial(ProtobufSchema, written=message)
    if format == "json-schema":
        from keylane.formats.json_schema import JsonSchema

        return JsonSchema
    raise UsageError(f"the format `{format}` cannot be used here")


def avro_reader(settings: Settings, is_key: bool = False) -> "RegisteredReader[AvroSchema]":
    """For those who need each record's schema too."""
    from keylane.formats.avro.schema import AvroSchema

    return RegisteredReader(registry_of(settings), "avro", AvroSchema, is_key)
