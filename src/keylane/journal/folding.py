"""Text as a reader sees it: without escapes, invisible characters or odd digits and dashes."""

import re
import unicodedata
from bisect import bisect_right
from functools import lru_cache

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "/": "/", '"': '"'}
# JSON within JSON has more backslashes.
_ESCAPE = r'\\{1,4}(?:u([0-9a-fA-F]{4})|([nrt/"]))|%(40|2[bB0])'
# The commonest letters that stay as they are, so that most text is passed over at speed.
_ODD = re.compile(_ESCAPE + r"|[^\x00-\x7f\xc0-\u017e\u0386-\u04ff\u3041-\u309f\u30a1-\ud7a3]")


@lru_cache(maxsize=4096)
def _plain(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":
        return ""
    if category == "Nd":
        return str(unicodedata.digit(character))
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    if category == "Cs":  # half of a pair, which nothing could store
        return "?"
    usual = unicodedata.normalize("NFKC", character)
    return usual if len(usual) == 1 and usual.isascii() and not usual.isdigit() else character


class Folded:
    def __init__(self, original: str) -> None:
        # From each of these places in `text` on, the original is ahead by so much.
        self._places, self._ahead = [0], [0]
        self.text = _ODD.sub(self._fold, original)

    def _fold(self, found: re.Match[str]) -> str:
        if code := found[1] or found[3]:
            plain = _plain(chr(int(code, 16)))
        else:
            plain = _ESCAPES[found[2]] if found[2] else _plain(found[0])
        if lost := len(found[0]) - len(plain):
            self._ahead.append(self._ahead[-1] + lost)
            self._places.append(found.end() - self._ahead[-1])
        return plain

    def origin(self, place: int) -> int:
        """Where a place in `text` is in the original."""
        return place + self._ahead[bisect_right(self._places, place) - 1]
