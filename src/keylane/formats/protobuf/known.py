"""The well-known messages that are one value in JSON.

Each function takes or gives the message's own fields. One that is out of range keeps them.
"""

import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

from keylane.formats import moments, values
from keylane.formats.values import Misfit

Fields = dict[str, Any]

_NANOS = 10**9
_PART = r"([0-9]{1,18}(?:\.[0-9]{1,9})?)"
_DURATION = re.compile(
    rf"(-?)P(?=.*[0-9])(?:{_PART}Y)?(?:{_PART}D)?(?:T(?:{_PART}H)?(?:{_PART}M)?(?:{_PART}S)?)?"
)
_SECONDS = (365 * 86400, 86400, 3600, 60, 1)  # pydantic writes 365 days as a year


class Known(NamedTuple):
    read: Callable[[Fields], Any]
    write: Callable[[Any], Fields]


def _coarsest(seconds: int, nanos: int) -> tuple[int, int]:
    """As a count of milli-, micro- or nanoseconds, with its unit's digits."""
    digits = 3 if nanos % 10**6 == 0 else 6 if nanos % 10**3 == 0 else 9
    return (seconds * _NANOS + nanos) // 10 ** (9 - digits), digits


def _read_timestamp(fields: Fields) -> Any:
    text = moments.timestamp_text(*_coarsest(fields["seconds"], fields["nanos"]))
    return text if type(text) is str and 0 <= fields["nanos"] < _NANOS else fields


def _write_timestamp(value: Any) -> Fields:
    seconds, nanos = divmod(moments.to_timestamp(values.to_text(value), 9), _NANOS)
    return {"seconds": seconds, "nanos": nanos}


def _read_duration(fields: Fields) -> Any:
    seconds, nanos = fields["seconds"], fields["nanos"]
    if abs(nanos) >= _NANOS or seconds * nanos < 0 or abs(seconds) >= 10**18:
        return fields
    fraction = f".{abs(nanos):09}".rstrip(".0")
    return f"{'-' if min(seconds, nanos) < 0 else ''}PT{abs(seconds)}{fraction}S"


def _write_duration(value: Any) -> Fields:
    if not (found := _DURATION.fullmatch(values.to_text(value))):
        raise Misfit("must be a duration, as PT1.5S")
    minus, *parts = found.groups()
    counts = (values.to_unscaled(Decimal(part or 0), 9) for part in parts)
    seconds, nanos = divmod(sum(a * b for a, b in zip(counts, _SECONDS, strict=True)), _NANOS)
    sign = -1 if minus else 1
    return {"seconds": sign * seconds, "nanos": sign * nanos}


def _read_date(fields: Fields) -> Any:
    try:
        return date(fields["year"], fields["month"], fields["day"]).isoformat()
    except ValueError:  # such as a birthday with no year
        return fields


def _write_date(value: Any) -> Fields:
    day = date.fromisoformat(str(moments.date_text(moments.to_days(values.to_text(value)))))
    return {"year": day.year, "month": day.month, "day": day.day}


def _read_time(fields: Fields) -> Any:
    limits = {"hours": 24, "minutes": 60, "seconds": 60, "nanos": _NANOS}
    if not all(0 <= fields[name] < limit for name, limit in limits.items()):
        return fields
    seconds = fields["hours"] * 3600 + fields["minutes"] * 60 + fields["seconds"]
    return moments.time_text(*_coarsest(seconds, fields["nanos"]))


def _write_time(value: Any) -> Fields:
    whole, nanos = divmod(moments.to_time(values.to_text(value), 9), _NANOS)
    hours, minutes = divmod(whole // 60, 60)
    return {"hours": hours, "minutes": minutes, "seconds": whole % 60, "nanos": nanos}


def _write_decimal(value: Any) -> Fields:
    scale = values.scale_of(number := values.to_decimal(value))
    unscaled = values.to_unscaled(number, scale)
    digits = values.encode(values.twos_complement(unscaled)).decode().strip('"')
    return {"value": digits, "precision": len(str(abs(unscaled))), "scale": scale}


def _read_value(fields: Fields) -> Any:
    found = (each for name, each in fields.items() if each is not None and name != "null_value")
    value = next(found, None)
    whole = type(value) is float and value.is_integer() and abs(value) <= 2**53
    return int(value or 0) if whole else value


def _write_value(value: Any) -> Fields:
    if value is None:
        return {"null_value": 0}
    kinds = {bool: "bool_value", str: "string_value", dict: "struct_value", list: "list_value"}
    return {kinds.get(type(value), "number_value"): value}


def _wrapper(field: str) -> Known:
    return Known(lambda fields: fields[field], lambda value: {field: value})


def _or_fields(read: Callable[[Fields], Any], write: Callable[[Any], Fields]) -> Known:
    return Known(read, lambda value: value if type(value) is dict else write(value))


_WRAPPED = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
WRAPPERS = {f"google.protobuf.{name}Value": _wrapper("value") for name in _WRAPPED}
KNOWN = {
    **WRAPPERS,
    "google.protobuf.Struct": _wrapper("fields"),
    "google.protobuf.ListValue": _wrapper("values"),
    "google.protobuf.Value": Known(_read_value, _write_value),
    "google.protobuf.Timestamp": _or_fields(_read_timestamp, _write_timestamp),
    "google.protobuf.Duration": _or_fields(_read_duration, _write_duration),
    "google.type.Date": _or_fields(_read_date, _write_date),
    "google.type.TimeOfDay": _or_fields(_read_time, _write_time),
    "confluent.type.Decimal": Known(
        lambda fields: values.decimal_text(fields["value"], fields["scale"]), _write_decimal
    ),
}
