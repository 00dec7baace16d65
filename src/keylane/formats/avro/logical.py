"""Avro's logical types. One that is unknown or badly declared is its underlying type."""

import struct
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple
from uuid import UUID

from fastavro import parse_schema, schemaless_reader, schemaless_writer

from keylane.formats import moments, values
from keylane.formats.avro.types import Type, record
from keylane.formats.codec import BadRecord
from keylane.formats.values import Convert, Misfit

_DIGITS = {"millis": 3, "micros": 6, "nanos": 9}
_DURATION = struct.Struct("<III")
_DURATION_PARTS = ("months", "days", "milliseconds")
_BIG_DECIMAL = parse_schema(record("BigDecimal", {"unscaled": "bytes", "scale": "int"}))
_unsigned, _long = values.integer(32, signed=False), values.integer(64)


class Logical(NamedTuple):
    read: Convert
    write: Convert


def logical(of: Type) -> Logical | None:
    name = str(of.props.get("logicalType"))
    family, _, unit = name.rpartition("-")
    digits = _DIGITS.get(unit, 0)
    match name, of.kind:
        case "decimal", "bytes" | "fixed":
            return _decimal(of)
        case "big-decimal", "bytes":
            return Logical(_read_big_decimal, _write_big_decimal)
        case "uuid", "string":
            return Logical(str, lambda value: _uuid(value) and value)
        case "uuid", "fixed" if of.props["size"] == 16:
            return Logical(lambda data: str(UUID(bytes=data)), lambda value: _uuid(value).bytes)
        case "duration", "fixed" if of.props["size"] == 12:
            return Logical(_read_duration, _write_duration)
        case "date", "int":
            return Logical(moments.date_text, moments.to_days)
        case ("time-millis", "int") | ("time-micros", "long"):
            return Logical(
                partial(moments.time_text, digits=digits), partial(moments.to_time, digits=digits)
            )
        case _, "long" if digits and family in ("timestamp", "local-timestamp"):
            zone = "Z" if family == "timestamp" else ""
            return Logical(
                lambda count: moments.timestamp_text(count, digits, zone),
                lambda value: _long(moments.to_timestamp(value, digits, bool(zone))),
            )
    return None


def _decimal(of: Type) -> Logical | None:
    scale, precision = of.props.get("scale", 0), of.props.get("precision")
    if type(scale) is not int or not (precision is None or type(precision) is int):
        return None

    def write(value: Any) -> bytes:
        unscaled = values.to_unscaled(values.to_decimal(value), scale, precision)
        if of.kind == "bytes":
            return values.twos_complement(unscaled)
        try:
            return unscaled.to_bytes(of.props["size"], signed=True)
        except OverflowError:
            raise Misfit(f"is out of range for {of.props['size']} bytes") from None

    return Logical(lambda data: values.decimal_text(data, scale), write)


def _read_big_decimal(data: bytes) -> str:
    try:
        parts: Any = schemaless_reader(BytesIO(data), _BIG_DECIMAL, None)
    except (EOFError, ValueError, IndexError, OverflowError):
        raise BadRecord("it holds a big-decimal that is cut short") from None
    return values.decimal_text(parts["unscaled"], parts["scale"])


def _write_big_decimal(value: Any) -> bytes:
    number = values.to_decimal(value)
    scale, out = values.scale_of(number), BytesIO()
    unscaled = values.twos_complement(values.to_unscaled(number, scale))
    schemaless_writer(out, _BIG_DECIMAL, {"unscaled": unscaled, "scale": scale})
    return out.getvalue()


def _uuid(value: Any) -> UUID:
    try:
        if str(parsed := UUID(values.to_text(value))) == value.lower():
            return parsed
    except ValueError:
        pass
    raise Misfit("must be a UUID, with its hyphens")


def _read_duration(data: bytes) -> dict[str, int]:
    return dict(zip(_DURATION_PARTS, _DURATION.unpack(data), strict=True))


def _write_duration(value: Any) -> bytes:
    if type(value) is not dict or value.keys() != {*_DURATION_PARTS}:
        raise Misfit("must be an object of months, days and milliseconds")
    return _DURATION.pack(*(values.at(name, _unsigned, value[name]) for name in _DURATION_PARTS))
