"""How values read on a page."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec
from markupsafe import Markup

from keylane.journal.values import decode
from keylane.messages.depth import deeper_than
from keylane.printable import printable

HEIGHT, MIN_HEIGHT = 100, 1.5
MAX_INDENTED_DEPTH = 30  # a deeper value would be mostly spaces
MAX_PARSED_LENGTH = 5000
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))
_ID = re.compile(r"\b[0-9a-f]{22}([0-9a-f]{10})\b")
_UNUSUAL = re.compile(r"[^\n -~]")


def visible(value: object) -> object:
    """Every value passes here, so that no invisible character hides or reorders text."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return "\n".join(map(printable, value.split("\n")))
    return "" if value is None else value


def as_json(value: Any, indent: int = 2) -> str:
    """Invisible characters become JSON's own escapes, so the text still means the same value."""
    data = msgspec.json.encode(value)
    indent = 0 if deeper_than(data, MAX_INDENTED_DEPTH) else indent
    text = msgspec.json.format(data, indent=indent).decode()
    return _UNUSUAL.sub(lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], text)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def short_ids(text: str) -> str:
    """In a sentence, the end of an id is enough to know it again."""
    return _ID.sub(r"…\1", text)


def label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def number(value: int) -> str:
    return f"{value:,}"


def span(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds // size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def short_span(seconds: float) -> str:
    """For what takes seconds, where the tenths matter."""
    return f"{seconds:.1f} s" if 1 <= seconds < 120 else span(seconds)


def stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def age(moment: datetime) -> Markup:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    words = f"{span(seconds)} ago" if seconds > 0 else f"in {span(-seconds)}"
    return Markup('<time datetime="{}" title="{}">{}</time>').format(
        moment.isoformat(), stamp(moment), "just now" if abs(seconds) < 1 else words
    )


def link(path: str, *segments: str, **query: object) -> str:
    address = "/".join([path, *(quote(segment, safe="") for segment in segments)])
    given = {name: value for name, value in query.items() if value is not None}
    return f"{address}?{urlencode(given)}" if given else address


class Chart(NamedTuple):
    """Bars in a box that is one unit wide for each and HEIGHT high."""

    top: int  # the value at the upper edge
    heights: list[float]


def chart(values: Sequence[int]) -> Chart:
    top = _round_up(max(values, default=0))
    return Chart(top, [max(MIN_HEIGHT, round(HEIGHT * v / top, 1)) if v > 0 else 0 for v in values])


def _round_up(value: int) -> int:
    """To an even figure with one significant digit, so that the middle line is round too."""
    scale: int = 10 ** (len(str(max(value, 1))) - 1)
    return next(step * scale for step in (2, 4, 6, 8, 10) if step * scale >= value)


def parsed(text: Any) -> Any:
    """The object or list that a message's text is the JSON of. Any other text stays as it is."""
    if isinstance(text, str) and len(text) <= MAX_PARSED_LENGTH and text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return decode(text)
    return text
