"""The types that Kafka Connect and Debezium name in a schema, as the values that Avro's become."""

from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

import msgspec

from keylane.formats import moments, values
from keylane.formats.avro.types import Type
from keylane.formats.codec import BadRecord
from keylane.formats.values import Misfit

_CONNECT = "org.apache.kafka.connect.data."
_DEBEZIUM = "io.debezium.time."
_UNITS = {"": 3, "Micro": 6, "Nano": 9}
_COUNTS: dict[str, Callable[[int], str | int]] = {
    f"{_CONNECT}Date": moments.date_text,
    f"{_CONNECT}Time": partial(moments.time_text, digits=3),
    f"{_CONNECT}Timestamp": partial(moments.timestamp_text, digits=3),
    f"{_DEBEZIUM}Date": moments.date_text,
    **{
        f"{_DEBEZIUM}{unit}Time": partial(moments.time_text, digits=n) for unit, n in _UNITS.items()
    },
    **{
        f"{_DEBEZIUM}{unit}Timestamp": partial(moments.timestamp_text, digits=n, zone="")
        for unit, n in _UNITS.items()
    },
}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class _Schema(msgspec.Struct):
    """As Connect's JSON converter writes one."""

    type: str
    name: str | None = None
    field: str = ""
    parameters: dict[str, Any] | None = None
    fields: list["_Schema"] = []
    items: "_Schema | None" = None
    keys: "_Schema | None" = None
    values: "_Schema | None" = None


@lru_cache(maxsize=64)
def type_of(schema: bytes) -> Type:
    """The schema in an envelope, as the Avro converters would declare it."""
    try:
        return _as_avro(msgspec.json.decode(schema, type=_Schema))
    except ValueError:
        raise BadRecord("its `schema` is not one of Kafka Connect's") from None


def _as_avro(schema: _Schema) -> Type:
    props = {"connect.name": schema.name, "connect.parameters": schema.parameters}
    if schema.type == "struct":
        return Type("record", props, fields={each.field: _as_avro(each) for each in schema.fields})
    if schema.keys and schema.values and schema.keys.type != "string":
        return Type("pairs", props, parts=[_as_avro(schema.keys), _as_avro(schema.values)])
    inner = schema.items or schema.values
    return Type(schema.type, props, parts=[_as_avro(inner)] if inner else [])


def convert(of: Type, value: Any) -> Any:
    """`value` is from `values.decode`, and is changed in place. Raises `Misfit`."""
    if value is None or "logicalType" in of.props:  # Avro's reader has seen to those
        return value
    name = str(of.props.get("connect.name"))
    if name in _COUNTS:
        return _COUNTS[name](value) if type(value) is int else value
    if name == f"{_CONNECT}Decimal":
        parameters = of.props.get("connect.parameters")
        return _decimal(value, parameters.get("scale") if type(parameters) is dict else None)
    if name == "io.debezium.data.VariableScaleDecimal" and type(value) is dict:
        return _decimal(value.get("value"), value.get("scale"))
    match of.kind, value, of.parts:
        case "union", _, parts if not of.is_choice:
            return convert(next(each for each in parts if each.kind != "null"), value)
        case "record", dict(), _:
            for field, each in value.items():
                if each is not None and field in of.fields:
                    value[field] = values.at(field, partial(convert, of.fields[field]), each)
        case "array", list(), [item]:
            return [convert(item, each) for each in value]
        case "map", dict(), [item]:
            return {key: convert(item, each) for key, each in value.items()}
        case "pairs", list(), [key, item]:
            return [_entry(key, item, pair) for pair in value]
        case "float" | "double", str(), _ if value in _NOT_FINITE:
            return None
    return value


def _entry(key: Type, item: Type, pair: Any) -> dict[str, Any]:
    if type(pair) is not list or len(pair) != 2:
        raise Misfit("must be a list of pairs")
    return {"key": convert(key, pair[0]), "value": convert(item, pair[1])}


def _decimal(value: Any, scale: Any) -> str:
    try:
        scale = int(str(scale))
    except ValueError:
        raise Misfit("is a decimal with no scale") from None
    if type(value) not in (int, Decimal):
        return values.decimal_text(values.to_bytes(value), scale)
    # With `decimal.format=NUMERIC`.
    unscaled = values.to_unscaled(values.to_decimal(value), scale)
    return values.decimal_text(values.twos_complement(unscaled), scale)
