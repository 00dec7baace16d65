"""Dates and times, between counts since 1970 or midnight and RFC 3339 text.

`digits` is the count's unit: 3 for milliseconds. A count that no such text can show stays a number.
"""

import re
from datetime import date, datetime, timedelta
from typing import Any

from keylane.formats.values import Misfit, integer

_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)
_DAY = 86400
_CLOCK = r"([01][0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9])(?:\.([0-9]{1,18}))?)?"
_TIME = re.compile(_CLOCK)
_MOMENT = re.compile(rf"([0-9-]{{10}})[Tt ]{_CLOCK}([Zz]|[+-][0-9]{{2}}:?[0-9]{{2}})?")
_int, _long = integer(32), integer(64)


def date_text(days: int) -> str | int:
    try:
        return (_EPOCH + timedelta(days)).date().isoformat()
    except OverflowError:
        return days


def time_text(count: int, digits: int) -> str | int:
    seconds, fraction = divmod(count, 10**digits)
    if not 0 <= seconds < _DAY:
        return count
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:0{digits}}"


def timestamp_text(count: int, digits: int, zone: str = "Z") -> str | int:
    seconds, fraction = divmod(count, 10**digits)
    try:
        return f"{(_EPOCH + timedelta(0, seconds)).isoformat()}.{fraction:0{digits}}{zone}"
    except OverflowError:
        return count


def to_days(value: Any) -> int:
    if type(value) is not str:
        return _int(value)
    try:
        return (date.fromisoformat(value) - _EPOCH.date()).days
    except ValueError:
        raise Misfit("must be a date, as 2025-01-31") from None


def to_time(value: Any, digits: int) -> int:
    if type(value) is not str:
        return (_int if digits == 3 else _long)(value)
    if not (found := _TIME.fullmatch(value)):
        raise Misfit("must be a time of day with no zone, as 09:30:00")
    return _count(0, found.groups(), digits)


def to_timestamp(value: Any, digits: int, zoned: bool = True) -> int:
    if type(value) is not str:
        return _long(value)
    example = f"2025-01-31T09:30:00{'Z' if zoned else ''}"
    if not (found := _MOMENT.fullmatch(value)):
        raise Misfit(f"must be a date and time, as {example}")
    day, *clock, zone = found.groups()
    if bool(zone) != zoned:
        raise Misfit(f"must have {'a' if zoned else 'no'} time zone, as {example}")
    try:
        midnight = datetime.fromisoformat(f"{day}T00:00{(zone or '').upper()}")
    except ValueError:
        raise Misfit(f"must be a date and time, as {example}") from None
    since = midnight.replace(tzinfo=None) - _EPOCH - (midnight.utcoffset() or timedelta())
    return _count(since // _SECOND, clock, digits)


def _count(start: int, clock: Any, digits: int) -> int:
    """What is finer than the unit is cut off, as by a clock that counts in that unit."""
    hours, minutes, seconds, fraction = clock
    whole = start + int(hours) * 3600 + int(minutes) * 60 + int(seconds or 0)
    return int(whole * 10**digits + int((fraction or "").ljust(digits, "0")[:digits]))
