"""Keeps an event's headers from a model, wherever code has passed the whole payload on.

However a mapping is printed, quoted or escaped, its words stay the same. So an event's headers are
known by them: `headers`, and then all the words of their names and values, in any order.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Raw

from keylane.journal.values import decode

_HAS_HEADERS = re.compile(rb'"headers"\s*+:\s*+\{\s*+"')
_ESCAPE = r"\\++(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0abefnrtvLNP])?"
_WORD = re.compile(rf"{_ESCAPE}|([A-Za-z0-9]+)")
_GAP = re.compile(rf"(?:{_ESCAPE}|[^A-Za-z0-9])*+")
_LABEL = re.compile(r"headers(?:(?<![A-Za-z0-9]headers)|(?<=\\[nrt]headers))(?![A-Za-z0-9])")
_BETWEEN = " \t\r\n\"':="
_MARK = re.compile(rf"[{_BETWEEN}]*+({_ESCAPE}|[^A-Za-z0-9])")
_QUOTE = re.compile(r"""\\*+["']""")

# A `_kafka` as JSON or as Python prints it. It may be that of an event which the run does not know.
_ORIGIN = re.compile(r"""["']_kafka["']\s*+:\s*+(?=\{)""")
_TEXT = r""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'"""
_TEXT_IN_JSON = r"""\\"(?:[^"\\]|\\\\\\?.|\\[^"])*+\\"|'(?:[^'"\\]|\\\\\\?.|\\.)*+'"""
_TOKEN = re.compile(
    r"""(?P<label>(?P<comma>,\s*+)?["']headers["']\s*+:\s*+\{)"""
    rf"""|\\.|{_TEXT}|(?P<open>\{{)|(?P<close>\}})"""
)
_PAIRS, _PAIRS_IN_JSON = (rf"(?:[\s:,]*+(?:{text}|null|None))*+" for text in (_TEXT, _TEXT_IN_JSON))
_REST = re.compile(
    rf"""(?:{_PAIRS}|{_PAIRS_IN_JSON})\s*+\}}|{_PAIRS}(?:[\s:,]*+["'][^"'\n]*+)?"""  # or cut short
)
_COMMA = re.compile(r",\s*+")


class _Mapping(NamedTuple):
    words: list[str]
    braces: int  # the closing ones in its names and values
    tails: dict[str, int]  # how many marks follow a word that is the last of its header


class HiddenHeaders:
    """Those of a run's event, and of the events within its payload."""

    def __init__(self, payload: bytes | Raw = b"{}") -> None:
        self._payload = payload

    def removed(self, text: str) -> str:
        """A header that code has picked out stays, and so does all other text."""
        if "headers" not in text:
            return text
        return _without_members(self._emptied(text) if self._mappings else text)

    @cached_property
    def _mappings(self) -> dict[int, _Mapping]:
        """By the sum of their words' hashes, which no order changes."""
        if not _HAS_HEADERS.search(payload := bytes(self._payload)):
            return {}
        found = map(_mapping_of, _headers_within(decode(payload)))
        return {sum(map(hash, each.words)): each for each in found if each.words}

    @cached_property
    def _known_words(self) -> set[str]:
        return {word for each in self._mappings.values() for word in each.words}

    def _emptied(self, text: str) -> str:
        kept, start, position = [], 0, 0
        most = max(len(each.words) for each in self._mappings.values())
        while label := _LABEL.search(text, position):
            total, position, span = 0, label.end(), None
            for word, end in islice(_words(text, position), most):
                if word not in self._known_words:
                    break
                total, position = total + hash(word), end
                if mapping := self._mappings.get(total):
                    span = mapping, word, end
            if span:
                first, last = _extent(text, label.end(), *span)
                kept += [text[start:first], "{}"]
                start, position = last, max(position, last)
        return "".join((*kept, text[start:]))


def _headers_within(payload: Any) -> Iterator[dict[str, Any]]:
    waiting = [payload]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
            origin = value.get("_kafka")
            if isinstance(origin, dict) and isinstance(origin.get("headers"), dict):
                yield origin["headers"]


def _mapping_of(headers: dict[str, Any]) -> _Mapping:
    words, braces, tails = list[str](), 0, dict[str, int]()
    for name, value in headers.items():
        pair = f"{name} {value}"
        braces += pair.count("}")
        if own := list(_words(pair)):
            words += [word for word, _ in own]
            last, end = own[-1]
            marks = _MARK.findall(pair[end:].rstrip(_BETWEEN))
            tails[last] = max(tails.get(last, 0), len(marks))
    return _Mapping(words, braces, tails)


def _words(text: str, start: int = 0) -> Iterator[tuple[str, int]]:
    """Each with its end. What is not ASCII has many spellings, and counts as punctuation."""
    for found in _WORD.finditer(text, start):
        if word := found[1]:
            yield "null" if word == "None" else word, found.end()


def _extent(text: str, start: int, mapping: _Mapping, last: str, end: int) -> tuple[int, int]:
    """Of a mapping whose label ends at `start`, and whose `last` word at `end`."""
    first, limit = (_gap_end(text, each) for each in (start, end))
    if (opening := text.find("{", start, first)) >= 0:
        closing = opening
        for _ in range(mapping.braces + 1):
            if (closing := text.find("}", closing + 1, limit)) < 0:
                break
        if closing >= end:
            return opening, closing + 1
    # It has no braces, as in YAML.
    first = start + 1 + len(text[start + 1 : first].rstrip("\\\"'"))
    for _ in range(mapping.tails.get(last, 0)):
        if not (mark := _MARK.match(text, end, limit)):
            break
        end = mark.end()
    quote = _QUOTE.match(text, end)
    return first, quote.end() if quote and quote[0] in text[first:end] else end


def _gap_end(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _without_members(text: str) -> str:
    """Each `_kafka` in it loses its `headers`."""
    kept, start, position = [], 0, 0
    while origin := _ORIGIN.search(text, position):
        cut, position = _member_in(text, origin.end())
        if cut:
            kept.append(text[start : cut[0]])
            start = cut[1]
    return "".join((*kept, text[start:]))


def _member_in(text: str, start: int) -> tuple[tuple[int, int] | None, int]:
    """Its span, in the object that begins at `start`, and where to read on."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token["label"] and depth == 1 and (rest := _REST.match(text, token.end())):
            comma = None if token["comma"] else _COMMA.match(text, rest.end())
            end = (comma or rest).end()
            return (token.start(), end), end
        depth += bool(token["label"] or token["open"]) - bool(token["close"])
        if depth == 0:
            return None, token.end()
    return None, len(text)
