"""From a message to values for JSON."""

from collections.abc import Callable
from typing import Any

from keylane.formats.codec import BadRecord
from keylane.formats.protobuf.descriptors import is_repeated, map_entry
from keylane.formats.protobuf.known import KNOWN
from keylane.formats.values import MAX_VALUES, TOO_MANY, shortest_single


class Room:
    """How many more fields a record may have. An empty message has all of its type's."""

    fields = MAX_VALUES


Convert = Callable[[Any, Room], Any]


def converter(message_type: Any, made: dict[str, Convert]) -> Convert:
    if message_type.full_name in made:
        return made[message_type.full_name]
    known = KNOWN.get(message_type.full_name)
    declared = sorted(message_type.fields, key=lambda field: field.number)
    empty = {field.name: _unset(field) for field in declared}
    changes: dict[Any, tuple[str, Convert | None]] = {}

    def convert(message: Any, room: Room) -> Any:
        room.fields -= len(empty)
        if room.fields < 0:
            raise BadRecord(TOO_MANY)
        fields = empty.copy()
        for field, value in message.ListFields():
            name, change = changes.get(field) or (f"[{field.full_name}]", _field(field, made))
            fields[name] = change(value, room) if change else value
        return known.read(fields) if known else fields

    made[message_type.full_name] = convert  # for the fields that lead back to it
    changes.update((field, (field.name, _field(field, made))) for field in declared)
    return convert


def _unset(field: Any) -> Any:
    if is_repeated(field):
        return {} if map_entry(field) else []
    if field.has_presence:
        return None
    return field.enum_type.values[0].name if field.enum_type else field.default_value


def _field(field: Any, made: dict[str, Convert]) -> Convert | None:
    if entry := map_entry(field):
        inner = _single(entry[1], made) or (lambda value, room: value)
        return lambda entries, room: {
            _key_text(key): inner(entries[key], room) for key in sorted(entries)
        }
    single = _single(field, made)
    if not is_repeated(field):
        return single
    if single is None:
        return lambda items, room: list(items)
    return lambda items, room: [single(each, room) for each in items]


def _single(field: Any, made: dict[str, Convert]) -> Convert | None:
    if field.message_type:
        return converter(field.message_type, made)
    if field.enum_type:
        names = {each.number: each.name for each in reversed(list(field.enum_type.values))}
        return lambda number, room: names.get(number, number)
    if field.type == field.TYPE_FLOAT:
        return lambda number, room: shortest_single(number)
    return None


def _key_text(key: str | int | bool) -> str:
    return key if isinstance(key, str) else str(key).lower()
