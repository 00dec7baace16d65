"""Reading JSON Lines files as people save them."""

import codecs
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from keylane.errors import UsageError


def describe(path: Path | str) -> str:
    """What to call the file in a message."""
    return "standard input" if str(path) == "-" else str(path)


def read_lines(path: Path | str) -> Iterator[tuple[int, bytes]]:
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


def _is_utf8(line: bytes) -> bool:
    try:
        # JSON text holds no raw NUL, but UTF-16 without a mark does, and would decode.
        return "\0" not in line.decode()
    except UnicodeDecodeError:
        return False
