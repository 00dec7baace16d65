"""What a value's JSON does not say of its types, for a connector that writes with a schema.

The notes have the value's shape, with None or nothing where JSON says it all. A note is a kind,
such as "bytes", and perhaps a space and a name: "enum USD". Packed, they are a stored format.
"""

import math
import zlib
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections import deque
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec
from pydantic import BaseModel, RootModel

from keylane.journal.objects import has_fields
from keylane.journal.values import as_json, decode

Notes = Any

MAX_PACKED_BYTES = 32 * 1024  # they share a record with the largest result
TOO_MANY = "too-many"
# Without its note such a value is text, which a writer refuses if it could be two things.
_TEXTS = {Decimal: "decimal", datetime: "timestamp", date: "date", time: "time", UUID: "uuid"}
_PLAIN = frozenset((str, int, bool, type(None)))


def notes_of(value: Any, shown: Any) -> Notes:
    """`shown` is its decoded JSON. What a serializer has made into something else has no note."""
    if type(value) in _PLAIN:
        return None
    if isinstance(value, RootModel):
        return notes_of(value.root, shown)
    if isinstance(value, Enum):
        return f"enum {value.name}" if as_json(value.value) == shown else None
    if type(shown) is dict:
        parts = _parts(value, shown)
        return _object({name: notes_of(parts.get(name), each) for name, each in shown.items()})
    if type(shown) is list:
        same = isinstance(value, list | tuple | set | frozenset | deque) and len(value) == len(
            shown
        )
        return _list([*map(notes_of, value, shown)]) if same else None
    if isinstance(value, float):
        return f"float {float(value)}" if shown is None and not math.isfinite(value) else None
    if type(shown) is not str:
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        spellings = b64encode(value), urlsafe_b64encode(value)
        return "bytes" if shown.replace("\n", "").encode() in spellings else "unencoded"
    return next((kind for base, kind in _TEXTS.items() if isinstance(value, base)), None)


def _parts(value: Any, shown: dict[str, Any]) -> dict[str, Any]:
    """By the names that they have in JSON."""
    if isinstance(value, dict):
        if len(value) == len(shown) and not all(type(name) is str for name in value):
            return dict(zip(shown, value.values(), strict=True))
        return value
    if isinstance(value, BaseModel):
        model = type(value)
        parts = vars(value) | (value.model_extra or {})
        aliases = {name: it.serialization_alias for name, it in model.model_fields.items()}
        for name, computed in model.model_computed_fields.items():
            if name in shown or computed.alias in shown:
                parts[name], aliases[name] = getattr(value, name), computed.alias
        if model.model_config.get("serialize_by_alias"):
            return {aliases.get(name) or name: each for name, each in parts.items()}
        return parts
    if isinstance(value, msgspec.Struct):
        return dict(
            zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        )
    return {name: getattr(value, name, None) for name in shown} if has_fields(type(value)) else {}


def _object(notes: dict[str, Notes]) -> Notes:
    return {name: each for name, each in notes.items() if each} or None


def _list(notes: list[Notes]) -> Notes:
    return notes if any(notes) else None


def carried(notes: Notes, shown: Any, old_notes: Notes, old: Any) -> Notes:
    """Adds the notes of an earlier value, for the parts that are still as they were."""
    if old_notes == TOO_MANY or notes == TOO_MANY:
        return TOO_MANY
    if type(old_notes) is str:
        return notes or (old_notes if type(old) is type(shown) and old == shown else None)
    if type(old_notes) is dict and type(shown) is dict and type(notes) is not str:
        merged = dict(notes or {})
        for name in old_notes.keys() & shown.keys() & old.keys():
            merged[name] = carried(merged.get(name), shown[name], old_notes[name], old[name])
        return _object(merged)
    if type(old_notes) is list and type(shown) is list and type(notes) is not str:
        own = notes or [None] * len(shown)
        return _list([*map(carried, own, shown, old_notes, old), *own[len(old) :]])
    return notes


def packed(notes: Notes) -> str | None:
    if notes and len(text := _pack(notes)) > MAX_PACKED_BYTES:
        notes = _needed(notes)
        if len(text := _pack(notes)) > MAX_PACKED_BYTES:
            return _pack(TOO_MANY)
    return text if notes else None


def _pack(notes: Notes) -> str:
    return b64encode(zlib.compress(msgspec.json.encode(notes))).decode()


def _needed(notes: Notes) -> Notes:
    if type(notes) is dict:
        return _object({name: _needed(each) for name, each in notes.items()})
    if type(notes) is list:
        return _list([*map(_needed, notes)])
    return None if notes in _TEXTS.values() else notes


def unpacked(text: str | bytes | None) -> Notes:
    """Raises `ValueError`."""
    try:
        return decode(zlib.decompress(b64decode(text))) if text else None
    except zlib.error as error:
        raise ValueError(str(error)) from None


def types_of(value: Any, json: bytes) -> str | None:
    return packed(notes_of(value, decode(json)))
