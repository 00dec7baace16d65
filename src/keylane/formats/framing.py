"""How a record names its schema: by an id or a GUID, in its first bytes or in a header."""

from uuid import UUID

from keylane.formats.codec import BadRecord
from keylane.streams.handler import Headers

SchemaId = int | UUID

KEY_HEADER = "__key_schema_id"
VALUE_HEADER = "__value_schema_id"
_LARGEST_ID = 2**31 - 1


def unframe(data: bytes, headers: Headers, is_key: bool) -> tuple[SchemaId, bytes]:
    """The schema's id and the rest, which in Protobuf begins with the message's indexes."""
    wanted = KEY_HEADER if is_key else VALUE_HEADER
    for name, value in reversed(headers):
        if name == wanted and value is not None:
            if found := _split(value):
                return found[0], found[1] + data
            raise BadRecord(f"the header {wanted} names no schema")
    if found := _split(data):
        return found
    cause = "it does not begin with a schema registry's id"
    if data.lstrip()[:1] in (b"{", b"["):
        field = "key_format" if is_key else "format"
        raise BadRecord(f"{cause}. If it is plain JSON, set `{field}: json`")
    if data.startswith(b"Obj\x01"):
        raise BadRecord(f"{cause}: it is an Avro file, which needs a `decode` function")
    raise BadRecord(cause)


def _split(data: bytes) -> tuple[SchemaId, bytes] | None:
    if len(data) >= 5 and data[0] == 0:
        number = int.from_bytes(data[1:5])
        return (number, data[5:]) if number <= _LARGEST_ID else None
    if len(data) >= 17 and data[0] == 1:
        return UUID(bytes=data[1:17]), data[17:]
    return None


def frame(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def hint(data: bytes, headers: Headers | None = None, is_key: bool = False) -> str | None:
    """What to set, if bytes that are not JSON name a schema. The registry is not asked."""
    if data.decode("utf-16-be", "replace").isascii() and data[1:2] in (b"{", b"["):
        return None  # JSON in UTF-16 begins with a zero too
    try:
        _, rest = unframe(data, headers or [], is_key)
    except BadRecord:
        return None
    field = "key_format" if is_key else "format"
    if rest[:1] + rest[-1:] in (b"{}", b"[]"):
        choices = f"`{field}: json-schema`"
    else:
        choices = (
            f"`{field}: avro` or `{field}: protobuf`, whichever its schema is, or "
            f"`{field}: debezium` if Debezium wrote it"
        )
    return f"it was written for a schema registry, so give the connector {choices}"
