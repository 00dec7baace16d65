"""From what the library reads with a bare schema, to values for JSON."""

from typing import Any

from keylane.formats.avro.logical import logical
from keylane.formats.avro.types import Type, label
from keylane.formats.typed import TYPE_FIELD
from keylane.formats.values import Convert, shortest_single


def converter(of: Type, records: dict[Type, Convert | None]) -> Convert | None:
    """None if nothing needs changing: the encoder makes base64 of bytes, and null of NaN."""
    if meaning := logical(of):
        return meaning.read
    if of.kind == "float":
        return shortest_single
    if of.kind == "record":
        return records[of] if of in records else _record(of, records)
    parts = [converter(each, records) for each in of.parts]
    if sum(each.kind in ("record", "map") for each in of.parts) > 1 and of.kind == "union":
        parts = [*map(_naming, of.parts, parts)]
    if of.is_choice:
        return _choice({label(index): each for index, each in enumerate(parts)})
    if not (inner := next(filter(None, parts), None)):
        return None
    if of.kind == "array":
        return lambda items: [inner(each) for each in items]
    if of.kind == "map":
        return lambda entries: {name: inner(each) for name, each in entries.items()}
    return lambda value: None if value is None else inner(value)


def _record(of: Type, records: dict[Type, Convert | None]) -> Convert | None:
    changes: list[tuple[str, Convert]] = []

    def convert(fields: dict[str, Any]) -> dict[str, Any]:
        for name, change in changes:
            fields[name] = change(fields[name])
        return fields

    records[of] = convert  # for the fields that lead back to it
    for name, each in of.fields.items():
        if change := converter(each, records):
            changes.append((name, change))
    records[of] = convert if changes else None
    return records[of]


def _naming(of: Type, change: Convert | None) -> Convert | None:
    if of.kind != "record":
        return change
    return lambda fields: {TYPE_FIELD: of.name} | (change(fields) if change else fields)


def _choice(branches: dict[str, Convert | None]) -> Convert:
    def convert(labelled: dict[str, Any] | None) -> Any:
        if labelled is None:
            return None
        name, value = labelled.popitem()
        change = branches[name]
        return change(value) if change else value

    return convert
