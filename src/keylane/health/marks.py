"""What stands for each of a run's effects, waits or checks, in bounded space.

The greatest mark stands: the latest, then the least reassuring, then by its other fields. That
is a total order, so neither the order of arrival nor a duplicate matters.
"""

import hashlib
from collections.abc import Iterator
from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Struct

# How many marks keep their names and texts. The others keep what a verdict needs.
DETAILED = 8


class Mark(Struct, array_like=True, order=True, gc=False):
    """`concern` is higher when less reassuring, and above zero while the matter is open."""

    at: datetime
    concern: int


M = TypeVar("M", bound=Mark)


class Older(Struct, array_like=True, gc=False):
    """Bare marks, by a digest of the name. A settled one keeps a late receipt from reopening it."""

    open: dict[int, Mark]
    settled: dict[int, Mark]
    overflowed: bool = False

    def yields_to(self, name: str, mark: Mark) -> bool:
        """Whether `mark` stands. The bare mark that it replaces is removed."""
        digest = _digest(name)
        side = self.open if digest in self.open else self.settled
        old = side.get(digest)
        if old is not None and (old.at, old.concern) >= (mark.at, mark.concern):
            return False
        side.pop(digest, None)
        return True

    def keep(self, name: str, mark: Mark) -> None:
        side = self.open if mark.concern > 0 else self.settled
        side[_digest(name)] = Mark(mark.at, mark.concern)

    def trim(self, limit: int) -> None:
        """Forget the oldest settled marks. If open ones must go too, remember that for good."""
        if len(self.open) + len(self.settled) <= limit:
            return
        if len(self.open) > limit:
            self.open = _latest(self.open, limit * 15 // 16)
            self.overflowed = True
        # With room to spare, so that the sorting is rare.
        self.settled = _latest(self.settled, max(0, limit * 15 // 16 - len(self.open)))


class Marks(Struct, Generic[M], array_like=True, gc=False):
    detailed: dict[str, M]
    older: Older | None = None

    def add(self, name: str, mark: M) -> None:
        old = self.detailed.get(name)
        if old is not None:
            if mark > old:
                self.detailed[name] = mark
        elif self.older is None or self.older.yields_to(name, mark):
            self.detailed[name] = mark

    def trim(self, limit: int) -> None:
        """Keep the detail of the latest mark and of those that a reason may name."""
        if len(self.detailed) <= DETAILED:
            return
        older = self.older = self.older or Older({}, {})
        latest, _ = self.latest()
        others = sorted(
            (max(mark.concern, 0), mark.concern != 0, mark.at, name)
            for name, mark in self.detailed.items()
            if name != latest
        )
        for *_, name in others[: 1 - DETAILED]:
            older.keep(name, self.detailed.pop(name))
        older.trim(limit)

    def latest(self) -> tuple[str, M]:
        if len(self.detailed) == 1:
            [only] = self.detailed.items()
            return only
        mark, name = max((mark, name) for name, mark in self.detailed.items())
        return name, mark

    def open(self) -> list[tuple[str | None, Mark]]:
        """The open marks, each with its name if that is still known."""
        found: list[tuple[str | None, Mark]] = []
        for name, mark in self.detailed.items():
            if mark.concern > 0:
                found.append((name, mark))
        if self.older:
            found.extend((None, mark) for mark in self.older.open.values())
        return found

    def every(self) -> Iterator[Mark]:
        yield from self.detailed.values()
        if self.older:
            yield from self.older.open.values()
            yield from self.older.settled.values()

    def has(self, name: str) -> bool:
        if name in self.detailed:
            return True
        digest = _digest(name)
        return bool(self.older and (digest in self.older.open or digest in self.older.settled))

    @property
    def overflowed(self) -> bool:
        """Whether more were once open than could be kept."""
        return self.older is not None and self.older.overflowed


def _digest(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def _latest(marks: dict[int, Mark], count: int) -> dict[int, Mark]:
    return dict(sorted(marks.items(), key=lambda item: item[1], reverse=True)[:count])
