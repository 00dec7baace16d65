"""How deeply a value may be nested, and the room on the stack that such a value takes."""

import sys
from itertools import accumulate

# A replay passes on what 0.1.0 stored, which only Python's default recursion limit bounded.
MAX_DEPTH = 1000
# Copying a value takes up to three frames a level, on top of the caller's own.
RECURSION_LIMIT = 5 * MAX_DEPTH

_AS_PARENTHESES = bytes.maketrans(b"[{]}", b"(())")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_OPENING = ord("(")
_STRETCH = 256


def make_room() -> None:
    """Raise the recursion limit, so that whatever could be stored can be read, from any caller."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))


def deeper_than(text: bytes, limit: int) -> bool:
    """Measured on JSON's text, so before a decoder can run out of stack on it."""
    if len(text) <= limit or text.count(b"{") + text.count(b"[") <= limit:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    marks = unescaped.translate(_AS_PARENTHESES, _NOT_STRUCTURE).replace(b'""', b"")
    brackets, depth = b"".join(marks.split(b'"')[::2]), 0
    for start in range(0, len(brackets), _STRETCH):
        stretch = brackets[start : start + _STRETCH]
        opened = stretch.count(b"(")
        if depth + opened > limit:
            moves = (1 if mark == _OPENING else -1 for mark in stretch)
            if depth + max(accumulate(moves)) > limit:
                return True
        depth += 2 * opened - len(stretch)
    return False
