"""The text that is searched for, and where a payload has it."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from keylane.errors import UsageError
from keylane.operations.letters.salvage import fields_in, text_of
from keylane.project.annotations import ORIGIN

MAX_TEXT_LENGTH = 10_000

_NOT_TEXT = re.compile("[\ud800-\udfff]")
_ID_END = re.compile(r"(?:…|\.\.\.)? ?([0-9a-f]{10,32})")
_decode = msgspec.json.Decoder(float_hook=str).decode  # a number reads as it was written


def trimmed(text: str) -> str:
    """Without the spaces that copying leaves around it, those of no width too."""
    if len(text) > MAX_TEXT_LENGTH:
        raise UsageError(f"The text to search for is over {MAX_TEXT_LENGTH:,} characters long.")
    if _NOT_TEXT.search(text):
        raise UsageError("The text to search for holds a character that is not valid Unicode.")
    if not (text := text.strip().strip("\u200b\ufeff").strip()):
        raise UsageError("Give a text to search for.")
    return text


def id_end(text: str) -> str | None:
    """The digits, if it is a run's id or the short form that the pages show."""
    return found[1] if (found := _ID_END.fullmatch(text.lower())) else None


def plain_part(text: str) -> str:
    """Its longest stretch of ASCII letters and digits, in lower case."""
    return str(max(re.findall("[0-9A-Za-z]+", text), key=len, default="")).lower()


def folded(text: str) -> str:
    """In one case, in which ß is ss and İ is i."""
    return text.casefold().replace("i\u0307", "i")


def is_in_text(text: str, event: bytes) -> bool:
    """For an event that is not JSON, though a part of it may be."""
    whole, text = text_of(event), folded(text)
    return text in folded(whole) or any(text in folded(each.text) for each in fields_in(whole))


def path_to(text: str, payload: bytes) -> str | None:
    """The first value that has the text, whatever the case. Of `_kafka`, key and headers count."""
    fields = _decode(payload)
    if isinstance(origin := fields.get(ORIGIN), dict):
        fields[ORIGIN] = {name: origin.get(name) for name in ("key", "headers")}
    text = folded(text)
    return next((path for path, value in _values(fields) if text in folded(value)), None)


def _values(fields: dict[str, Any]) -> Iterator[tuple[str, str]]:
    waiting: list[tuple[str, Any]] = list(reversed(fields.items()))
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += reversed([(f"{path[-200:]}.{name}", each) for name, each in members])
        elif value is not None:
            yield path, str(value)
