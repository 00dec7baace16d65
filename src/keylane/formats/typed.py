"""An output's values that are more than their JSON says, for the writers of Avro and Protobuf."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from keylane.formats import values
from keylane.formats.values import Convert, Misfit
from keylane.journal.value_types import Notes

TYPE_FIELD = "-type"  # names an object's record, as in fastavro. No field of a schema can


@dataclass(frozen=True, slots=True)
class Typed:
    value: Any
    kind: str
    name: str


def with_types(value: Any, notes: Notes) -> Any:
    if type(notes) is str:
        kind, _, name = notes.partition(" ")
        return Typed(value, kind, name)
    if type(notes) is dict and type(value) is dict:
        return {name: with_types(each, notes.get(name)) for name, each in value.items()}
    if type(notes) is list and type(value) is list and len(notes) == len(value):
        return [*map(with_types, value, notes)]
    return value


def plain(value: Any) -> Any:
    """For a type that has no use for the note."""
    if type(value) is not Typed:
        return value
    if value.kind == "bytes":
        raise Misfit("is bytes, and its type is not: decode them, or encode them as text")
    if value.kind == "float":
        raise Misfit("is NaN or infinite, which its type cannot hold")
    return value.value


def plainly(convert: Convert) -> Convert:
    return lambda value: convert(plain(value))


def floating(convert: Convert) -> Convert:
    def to_float(value: Any) -> Any:
        is_special = type(value) is Typed and value.kind == "float"
        return float(value.name) if is_special else convert(plain(value))

    return to_float


def to_bytes(value: Any) -> bytes:
    if type(value) is not Typed:
        return values.to_bytes(value)
    if value.kind == "bytes":  # pydantic has other spellings of base64
        return values.to_bytes(values.to_text(value.value).translate({45: "+", 95: "/", 10: None}))
    if value.kind == "unencoded":
        # A model that was given a payload holds base64 text there, and any other the bytes.
        raise Misfit(
            "is a model's plain `bytes`, which may or may not be base64 text: give the field "
            "the type `Base64Bytes`, or return the model's `model_dump()`"
        )
    raise Misfit("must be bytes, or base64 text")


def symbol_of(value: Any, symbols: Container[str]) -> str | None:
    """An enum's member is known by its name or its text. Its number may mean another symbol."""
    is_member = type(value) is Typed and value.kind == "enum"
    spellings = [value.name, value.value] if is_member else [plain(value)]
    found = {each for each in spellings if type(each) is str and each in symbols}
    if len(found) > 1:
        raise Misfit("is an enum whose name and value are two symbols: return the one you mean")
    return found.pop() if found else None


def short(name: str) -> str:
    return name.rpartition(".")[2]


def fields_of(value: Any, name: str) -> dict[str, Any]:
    """Of the record or message of this name."""
    given = values.to_object(plain(value))
    if TYPE_FIELD not in given:
        return given
    if type(said := plain(given[TYPE_FIELD])) is not str or short(said) != short(name):
        raise Misfit(f"must be {name}", TYPE_FIELD)
    return {key: each for key, each in given.items() if key != TYPE_FIELD}
