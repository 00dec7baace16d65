"""A page's own address, and the links that differ from it in one parameter.

A list's cursor is repeated, once for each page that led here. The last one counts, and the one
before it is the previous page's.
"""

from typing import NamedTuple
from urllib.parse import urlencode

MAX_TRAIL_LENGTH = 3000  # proxies refuse a long address
_CUT = "-"  # stands for the cursors that no longer fit


class Address(NamedTuple):
    path: str
    query: list[tuple[str, str]]

    def trail(self, name: str) -> list[str]:
        return [value for each, value in self.query if each == name]

    def following(self, name: str, cursor: str) -> str:
        trail = [*self.trail(name), cursor]
        while len(trail) > 2 and len(urlencode({name: trail}, doseq=True)) > MAX_TRAIL_LENGTH:
            trail[:2] = [_CUT]
        return self._with(name, trail)

    def previous(self, name: str) -> str | None:
        trail = self.trail(name)
        return self._with(name, trail[:-1]) if trail and trail[-2:-1] != [_CUT] else None

    def without(self, *names: str) -> str:
        return self._link([pair for pair in self.query if pair[0] not in names])

    def _with(self, name: str, values: list[str]) -> str:
        others = [pair for pair in self.query if pair[0] != name]
        return self._link(others + [(name, value) for value in values])

    def _link(self, query: list[tuple[str, str]]) -> str:
        return f"{self.path}?{urlencode(query)}" if query else self.path
