"""Keeps an event's headers from a model, wherever code has passed the whole payload on."""

import re

# As JSON or as Python prints it, at any depth of a text.
_ORIGIN = re.compile(r"""["']_kafka["']\s*+:\s*+(?=\{)""")
_TOKEN = re.compile(
    r"""(?P<label>(?P<comma>,\s*+)?["']headers["']\s*+:\s*+\{)"""
    r"""|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|(?P<open>\{)|(?P<close>\})""",
    re.DOTALL,
)
_COMMA = re.compile(r",\s*+")


def without_headers(text: str) -> str:
    """Each `_kafka` in it loses its `headers`. A header that code has picked out stays."""
    kept, start, position = [], 0, 0
    while origin := _ORIGIN.search(text, position):
        cut, position = _headers_in(text, origin.end())
        if cut:
            kept.append(text[start : cut[0]])
            start = cut[1]
    return "".join((*kept, text[start:]))


def _headers_in(text: str, start: int) -> tuple[tuple[int, int] | None, int]:
    """The span of that member, in the object that begins at `start`, and where to read on."""
    depth, label = 0, None
    for token in _TOKEN.finditer(text, start):
        if token["label"] and depth == 1:
            label = token
        depth += bool(token["label"] or token["open"]) - bool(token["close"])
        if label and depth == 1:
            comma = None if label["comma"] else _COMMA.match(text, token.end())
            end = comma.end() if comma else token.end()
            return (label.start(), end), end
        if depth == 0:
            return None, token.end()
    return label and (label.start(), len(text)), len(text)
