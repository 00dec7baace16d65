"""A time or an age, as a person types it into a command, a query or a form."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from keylane.errors import UsageError

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_AGE = re.compile(r"(\d+\.?\d*|\.\d+) *([smhd])")


def parse_time(text: str, name: str) -> datetime:
    """An age counts back from now. `name` is the option or field, for the message."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        if age := _AGE.fullmatch(text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        # The pages show times as 2026-01-15 12:00:00 UTC.
        if (time := datetime.fromisoformat(re.sub(" *UTC$", "Z", text.upper()))).tzinfo:
            return time.astimezone(UTC)
    raise UsageError(
        f"{name} {text} is neither a time with its zone, such as 2026-01-15T12:00:00Z, "
        "nor an age such as 90m, 2h or 1d."
    )
