"""From the registry's descriptors to messages' types, and what their fields are."""

import binascii
from typing import Any

# For its imports, which put the files that the registry has built in into the default pool.
import confluent_kafka.schema_registry.protobuf  # noqa: F401
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from keylane.formats.codec import Unavailable
from keylane.formats.registry import Fetched

Indexes = tuple[int, ...]

_ROOT = "default"


def message_types(fetched: Fetched) -> dict[Indexes, Any]:
    """Each message of a schema, by the indexes with which a record names it."""
    pool = descriptor_pool.DescriptorPool()
    given = fetched.references | {_ROOT: fetched.text}
    added: dict[str, FileDescriptorProto] = {}

    def add(name: str) -> None:
        if name not in added:
            file = added[name] = _parsed(given[name]) if name in given else _built_in(name)
            file.name = name  # the registry calls every file the same
            for each in file.dependency:
                add(each)
            pool.AddSerializedFile(file.SerializeToString())

    add(_ROOT)
    found: dict[Indexes, Any] = {}

    def collect(messages: Any, scope: str, indexes: Indexes) -> None:
        for index, message in enumerate(messages):
            name = f"{scope}.{message.name}".lstrip(".")
            found[*indexes, index] = pool.FindMessageTypeByName(name)
            collect(message.nested_type, name, (*indexes, index))

    collect(added[_ROOT].message_type, added[_ROOT].package, ())
    return found


def _parsed(text: str) -> FileDescriptorProto:
    try:
        return FileDescriptorProto.FromString(binascii.a2b_base64(text, strict_mode=True))
    except (ValueError, DecodeError):
        raise Unavailable(
            "the schema registry gave a .proto as text: it must support `format=serialized`"
        ) from None


def _built_in(name: str) -> FileDescriptorProto:
    # Some releases of the client have Confluent's Decimal only under the second name.
    for each in (name, name.replace("confluent/type/", "confluent/types/")):
        try:
            file = descriptor_pool.Default().FindFileByName(each)
        except KeyError:
            continue
        return FileDescriptorProto.FromString(file.serialized_pb)
    raise ValueError(f"it imports {name}, which is not among its references")


def is_repeated(field: Any) -> bool:
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


def map_entry(field: Any) -> tuple[Any, Any] | None:
    """The fields of a map's key and value."""
    entry = field.message_type
    if entry is None or not entry.GetOptions().map_entry:
        return None
    return entry.fields_by_number[1], entry.fields_by_number[2]
