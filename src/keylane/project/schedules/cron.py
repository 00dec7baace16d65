"""The times that a cron expression gives in a time zone.

cronsim is asked only for readings of a wall clock. Given a zone, it doubles and skips a daily job
that has six fields, and inside a repeated hour it answers with a time that has passed.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, available_timezones

from keylane.clock import SECOND, from_datetime, to_datetime
from keylane.project.problems import suggestion

if TYPE_CHECKING:
    from cronsim import CronSim

MAX_LENGTH = 1000

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {  # with how many values each has, and what they are
    "second": (60, "0-59"),
    "minute": (60, "0-59"),
    "hour": (24, "0-23"),
    "day-of-month": (31, "1-31, L or LW"),
    "month": (12, "1-12 or JAN-DEC"),
    "day-of-week": (7, "0-7 or SUN-SAT"),
}
_FORM = "minute, hour, day of month, month and day of week, as in '30 2 * * *'"
_ANY_TIME = datetime(2001, 1, 1)


@dataclass(frozen=True)
class Cron:
    """Its times are microseconds since the epoch."""

    expression: str
    timezone: str

    def local(self, at: int) -> datetime:
        return to_datetime(at).astimezone(ZoneInfo(self.timezone))

    def after(self, at: int) -> Iterator[int]:
        """Its ticks, in order. Each is later than the one before, wherever one starts."""
        for tick in self._candidates(at):
            if tick > at:
                yield (at := tick)

    def next_after(self, at: int) -> int:
        return next(self.after(at))

    def last_in(self, after: int, until: int) -> int | None:
        """The latest tick in this span, found without going through the others."""
        seconds = range(after // SECOND, until // SECOND + 1)
        passed = bisect_left(seconds, True, key=lambda it: self.next_after(it * SECOND) > until)
        return seconds[passed] * SECOND if passed else None

    def _candidates(self, at: int) -> Iterator[int]:
        zone, fields = ZoneInfo(self.timezone), _fields(self.expression)
        start, is_interval = self.local(at), _is_interval(fields)
        wall = start.replace(tzinfo=None, fold=0)
        if is_interval:  # the readings just before this one may come again
            first, second = _instants(wall, zone)
            wall -= to_datetime(second) - to_datetime(first)
        repeats: deque[int] = deque()
        for reading in _readings(fields, wall):
            first, second = _instants(reading, zone)
            if second < first:  # the clock jumps over this reading
                if is_interval:
                    continue
                first = _jump_between(second, first, zone)
            while repeats and repeats[0] < first:
                yield repeats.popleft()
            yield first
            if is_interval and second > first:
                repeats.append(second)


def _readings(fields: Sequence[str], after: datetime = _ANY_TIME) -> "CronSim":
    from cronsim import CronSim, CronSimError  # most projects have no schedule

    try:
        return CronSim(" ".join(fields), after)
    except (CronSimError, AssertionError, TypeError, RecursionError) as error:  # as for 5L/2
        raise ValueError(str(error)) from None


def _instants(wall: datetime, zone: ZoneInfo) -> tuple[int, int]:
    """By the offset before a change of the clock, and by the one after it."""
    first, second = (from_datetime(wall.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    return first, second


def _jump_between(early: int, late: int, zone: ZoneInfo) -> int:
    def has_jumped(at: int) -> bool:
        return to_datetime(at).astimezone(zone).utcoffset() == offset

    offset, times = to_datetime(late).astimezone(zone).utcoffset(), range(early, late + 1, SECOND)
    return times[bisect_left(times, True, key=has_jumped)]


def _fields(expression: str) -> tuple[str, ...]:
    fields = _ALIASES.get(expression.lower(), expression).split()
    return ("0", *fields) if len(fields) == 5 else tuple(fields)


@cache
def _is_interval(fields: tuple[str, ...]) -> bool:
    """Whether it means "every so often", and not "at this time of day"."""
    parsed = _readings(fields)
    return len(parsed.hours) == 24 or (fields[1].startswith("*") and len(parsed.minutes) > 1)


def checked_expression(text: str) -> str:
    """With single spaces. Raises `ValueError`, which says what to write."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
    text = " ".join(text.split())
    fields, shown = _fields(text), repr(text[:60])
    if text.startswith("@") and text.lower() not in _ALIASES:
        raise ValueError(f"{shown} is none of {', '.join(_ALIASES)}; or else write {_FORM}")
    if re.match("(CRON_)?TZ=", text):
        raise ValueError("give the zone in `config.timezone`, and only the fields here")
    if "?" in text:
        cause = "`?` is from Quartz, whose days of the week have other numbers"
        raise ValueError(f"{cause}; write `*` for it, name the days, and give no year")
    if len(fields) != len(_FIELDS):
        raise ValueError(f"{shown} does not have five fields: {_FORM}. Seconds may come first")
    for index, name in enumerate(_FIELDS):
        _check_field(name, index, fields[index])
    try:
        next(_readings(fields))
    except (ValueError, StopIteration):
        raise ValueError(f"{shown} never fires: no date has that day, month and weekday") from None
    return text


def _check_field(name: str, index: int, field: str) -> None:
    size, values = _FIELDS[name]
    try:
        _readings([field if each == index else "*" for each in range(6)])
    except ValueError:
        cause = f"the {name} field takes {values}, with * , - and /, and a range must go upwards"
        raise ValueError(f"{field[:60]!r} is not valid: {cause}") from None
    if any(int(step) > size for step in re.findall(r"/(\d+)", field)):
        cause = f"a step counts within its field, so the {name} field takes at most /{size}"
        raise ValueError(f"{field[:60]!r} does not do what it says: {cause}")


def checked_zone(text: str) -> str:
    """Its proper spelling. Raises `ValueError`."""
    if (name := text.strip().lower().replace(" ", "_")) == "utc":
        return "UTC"
    zones = _zones()
    if name in zones:
        return zones[name]
    cities = {each.rpartition("/")[2]: each for each in sorted(zones)}
    near = suggestion(cities.get(name, name), zones.values(), cutoff=0.7)
    raise ValueError(f"{text[:60]!r} is not the name of a time zone, such as Europe/Berlin{near}")


@cache
def _zones() -> dict[str, str]:
    """`localtime` would be another zone on each machine."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
