"""What can be made out of an event that is not valid JSON."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from keylane.lanes.keys import decode_exactly, key_text
from keylane.lanes.payloads import MAX_DEPTH

_TOKEN = re.compile(
    r"""(?P<word>"(?:[^"\\]|\\.)*+(?P<closed>")?|'[^'\n]*+'|[^\s,;&\[\]{}"':=]++)"""
    r"(?P<label>\s*+[:=])?|[\[\]{},;&]",
    re.DOTALL,
)


class Field(NamedTuple):
    path: tuple[str, ...]  # without the places in lists
    text: str
    cut: bool  # the event ends in it, so it may be the start of a longer one


def text_of(event: bytes) -> str:
    return event.decode(json.detect_encoding(event), errors="replace")


def fields_in(text: str) -> Iterator[Field]:
    """The values that follow a name, as in JSON, a Python dict or a form."""
    names: list[str | None] = [None]  # of the member being read, at each depth
    for token in _TOKEN.finditer(text):
        if token[0] in ("{", "["):
            names.append(None)
        elif token[0] in ("}", "]"):
            names[-1:] = [] if len(names) > 1 else [None]
        elif not (word := token["word"]):
            names[-1] = None
        elif token["label"] and names[-1] is None:
            names[-1] = _value(word)
        elif len(names) <= MAX_DEPTH and (path := tuple(filter(None, names))):
            ended = token["closed"] or word[0] == "'" or token.end() < len(text)
            yield Field(path, _value(word), cut=not ended)
            names[-1] = None


def _value(written: str) -> str:
    try:
        return key_text(decode_exactly(written.encode()))
    except ValueError:
        return written.strip("'\"")
