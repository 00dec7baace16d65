"""From JSON's values to a message."""

from functools import partial
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from keylane.formats import typed, values
from keylane.formats.protobuf.descriptors import is_repeated, map_entry
from keylane.formats.protobuf.known import KNOWN, WRAPPERS
from keylane.formats.typed import floating, plain, plainly
from keylane.formats.values import Convert, Misfit, at

_int32 = values.integer(32)
_SCALARS: dict[int, Convert] = {
    FieldDescriptor.CPPTYPE_INT32: plainly(_int32),
    FieldDescriptor.CPPTYPE_INT64: plainly(values.integer(64)),
    FieldDescriptor.CPPTYPE_UINT32: plainly(values.integer(32, signed=False)),
    FieldDescriptor.CPPTYPE_UINT64: plainly(values.integer(64, signed=False)),
    FieldDescriptor.CPPTYPE_DOUBLE: floating(values.to_double),
    FieldDescriptor.CPPTYPE_FLOAT: floating(values.to_single),
    FieldDescriptor.CPPTYPE_BOOL: plainly(values.to_boolean),
    FieldDescriptor.CPPTYPE_STRING: plainly(values.to_text),
}


def converter(message_type: Any, made: dict[str, Convert]) -> Convert:
    if message_type.full_name in made:
        return made[message_type.full_name]
    known, message_class = KNOWN.get(message_type.full_name), GetMessageClass(message_type)
    optional = {field.name for field in message_type.fields if field.has_presence}
    groups = [[field.name for field in oneof.fields] for oneof in message_type.oneofs]
    fits: dict[str, Convert] = {}

    def convert(value: Any) -> Any:
        if known:
            given = known.write(value if message_type.full_name in WRAPPERS else plain(value))
        else:
            given = typed.fields_of(value, message_type.full_name)
        if unknown := given.keys() - fits.keys():
            raise values.unknown_field(unknown)
        fields = {
            name: fits[name](each) if known else at(name, fits[name], each)
            for name, each in given.items()
            if each is not None or name not in optional
        }
        for group in groups:
            if len(chosen := [name for name in group if name in fields]) > 1:
                raise Misfit(f"is in one `oneof` with `{chosen[0]}`, which is set too", chosen[1])
        message: Any = message_class(**fields)
        if not message.IsInitialized():
            raise Misfit("is missing", message.FindInitializationErrors()[0])
        return message

    made[message_type.full_name] = convert  # for the fields that lead back to it
    fits.update((field.name, _field(field, made)) for field in message_type.fields)
    return convert


def _field(field: Any, made: dict[str, Convert]) -> Convert:
    if entry := map_entry(field):
        key, item = entry
        fit_key = _boolean_key if key.type == key.TYPE_BOOL else _single(key, made)
        return plainly(partial(_map, fit_key, _single(item, made)))
    single = _single(field, made)
    return plainly(partial(values.to_list, single)) if is_repeated(field) else single


def _single(field: Any, made: dict[str, Convert]) -> Convert:
    if field.message_type:
        return converter(field.message_type, made)
    if field.enum_type:
        return partial(_enum, field.enum_type)
    return typed.to_bytes if field.type == field.TYPE_BYTES else _SCALARS[field.cpp_type]


def _map(fit_key: Convert, fit_item: Convert, value: Any) -> dict[Any, Any]:
    given = values.to_object(value)
    entries = {at("*", fit_key, key): at("*", fit_item, each) for key, each in given.items()}
    if len(entries) < len(given):
        raise Misfit("has one key in two spellings")
    return entries


def _boolean_key(text: str) -> bool:
    return values.to_boolean({"true": True, "false": False}.get(text, text))


def _enum(enum_type: Any, value: Any) -> int:
    if symbol := typed.symbol_of(value, enum_type.values_by_name):
        return int(enum_type.values_by_name[symbol].number)
    if type(value) is int and value in enum_type.values_by_number:
        if enum_type.full_name == "google.protobuf.NullValue":
            return value
        # It may be what is left of a Python enum that numbers its members in another way.
        raise Misfit("must be its symbol's name or an enum's member, and is a number")
    if type(value) is int and not enum_type.is_closed:
        return _int32(value)
    raise Misfit("is no value of its enum")
