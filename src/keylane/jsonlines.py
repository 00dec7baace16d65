"""Reading files of JSON as people save them."""

import codecs
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path

from keylane.errors import UsageError

# It need not be closed, so that a search passes over any text once.
JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_TOKEN = re.compile(JSON_STRING.pattern + rb"|[][{},]")

_Lines = Iterator[tuple[int, bytes]]


def describe(path: Path | str) -> str:
    """What to call the file in a message."""
    return "standard input" if str(path) == "-" else str(path)


def read_lines(path: Path | str) -> _Lines:
    """Each line that is not blank, with its number, as UTF-8. The path `-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else open(path, "rb") as file:
            lines = (line for piece in file for line in piece.splitlines())  # also at a lone CR
            for number, line in enumerate(lines, 1):
                # On any line, because files that were joined with `cat` each bring their mark.
                line = line.removeprefix(codecs.BOM_UTF8).strip()
                if not _is_utf8(line):
                    raise UsageError(
                        f"{describe(path)}, line {number}: not UTF-8 text. Save the file as UTF-8."
                    )
                if line:
                    yield number, line
    except OSError as error:
        raise UsageError(f"cannot read {describe(path)}: {error.strerror}") from None


def read_values(path: Path | str, limit: int) -> _Lines:
    """The text of each value, unchecked, with the line on which it starts.

    A value may span lines, and is cut off soon after `limit` bytes. An array gives its items,
    unless it is one line among several, as in JSON Lines.
    """
    rest = read_lines(path)
    head = [*islice(rest, 2)]
    lines = chain(head, rest)
    for number, line in lines:
        depth = _depth(line)
        if line.startswith(b"[") and (depth > 0 or len(head) == 1):
            yield from _items(path, chain([(number, line[1:])], lines), limit)
            continue
        value = bytearray(line)
        while depth > 0 and len(value) <= limit and (more := next(lines, None)):
            value += b"\n" + more[1]
            depth += _depth(more[1])
        yield number, bytes(value)


def _depth(line: bytes) -> int:
    """How many more brackets it opens than it closes."""
    bare = JSON_STRING.sub(b"", line)
    return bare.count(b"{") + bare.count(b"[") - bare.count(b"}") - bare.count(b"]")


def _items(path: Path | str, lines: _Lines, limit: int) -> _Lines:
    """Reads from behind an array's opening bracket to the end of the line that closes it."""
    depth, first, item, is_first = 0, 0, bytearray(), True
    for number, line in lines:
        start = 0
        first = first if item else number
        for token in _TOKEN.finditer(line):
            mark = token[0]
            if depth or mark not in (b",", b"]"):
                depth += (mark in (b"[", b"{")) - (mark in (b"]", b"}"))
                continue
            item += line[start : token.start()]
            if item.strip() or mark == b"," or not is_first:
                yield first, bytes(item.strip())
            start, first, item, is_first = token.end(), number, bytearray(), False
            if mark == b"]":
                if line[start:]:
                    raise UsageError(f"{describe(path)}, line {number}: text follows the array.")
                return
        if rest := line[start:].strip():
            item += rest + b"\n"
        if len(item) > limit + 1:
            break
    if item:
        yield first, bytes(item.strip())
    raise UsageError(f"{describe(path)}, line {number}: the array is not closed.")


def _is_utf8(line: bytes) -> bool:
    try:
        # JSON text holds no raw NUL, but UTF-16 without a mark does, and would decode.
        return "\0" not in line.decode()
    except UnicodeDecodeError:
        return False
