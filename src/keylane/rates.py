"""A rate limit as users write it: `100/minute`."""

import re
from typing import NamedTuple

MAX_COUNT = 1_000_000
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_SHORT = {"s": "second", "sec": "second", "min": "minute", "h": "hour", "d": "day"}
_FORM = re.compile(r"([0-9]{1,9})\s*(?:/|\sper\s)\s*([0-9]{1,5})?\s*([a-z]+?)s?")


class Rate(NamedTuple):
    """No window of `seconds` has more than `limit`."""

    limit: int
    seconds: int

    def __str__(self) -> str:
        unit = next(name for name in reversed(_UNITS) if self.seconds % _UNITS[name] == 0)
        units = self.seconds // _UNITS[unit]
        return f"{self.limit}/{unit}" if units == 1 else f"{self.limit}/{units} {unit}s"


def parse_rate(text: object) -> Rate:
    found = _FORM.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    unit = found and _UNITS.get(_SHORT.get(found[3], found[3]))
    if not (found and unit and (units := int(found[2] or 1))):
        raise ValueError(
            f"{text!r} is not a rate: write a whole number for each second, minute, hour or day, "
            "such as 100/minute"
        )
    if not 1 <= int(found[1]) <= MAX_COUNT:
        raise ValueError(f"the count of {text!r} must be from 1 to {MAX_COUNT:,}")
    return Rate(int(found[1]), units * unit)
