"""What stands for each of a run's effects, waits or checks, in bounded space.

The greatest mark stands: the latest, then the least reassuring, then by its other fields. That
is a total order, so neither the order of arrival nor a duplicate matters.
"""

import hashlib
import struct
from bisect import bisect_left
from collections.abc import Iterable
from datetime import datetime
from operator import itemgetter
from typing import Generic, TypeVar

from msgspec import Struct

from keylane import clock

# How many marks keep their names and texts. The others keep what a verdict needs.
DETAILED = 8
_BARE = struct.Struct(">8sqq")  # digest, time, concern


class Mark(Struct, array_like=True, order=True, gc=False):
    """`concern` is higher when less reassuring, and above zero while the matter is open."""

    at: datetime
    concern: int


M = TypeVar("M", bound=Mark)


class Older(Struct, array_like=True, gc=False):
    """Bare marks, packed and sorted by a digest of the name, so that many cost little to load.

    A settled one is kept so that a late receipt cannot reopen the matter.
    """

    open: bytearray
    settled: bytearray
    overflowed: bool = False

    def yields_to(self, name: str, mark: Mark) -> bool:
        """Whether `mark` stands. The bare mark that it replaces is removed."""
        if found := self.find(name):
            side, offset = found
            if _BARE.unpack_from(side, offset)[1:] >= (clock.from_datetime(mark.at), mark.concern):
                return False
            del side[offset : offset + _BARE.size]
        return True

    def find(self, name: str) -> tuple[bytearray, int] | None:
        digest = _digest(name)
        for side in (self.open, self.settled):
            if side.startswith(digest, offset := _place(side, digest)):
                return side, offset
        return None

    def keep(self, name: str, mark: Mark) -> None:
        side = self.open if mark.concern > 0 else self.settled
        offset = _place(side, digest := _digest(name))
        side[offset:offset] = _BARE.pack(digest, clock.from_datetime(mark.at), mark.concern)

    def trim(self, limit: int) -> None:
        """Forget the oldest settled marks. If open ones must go too, remember that for good."""
        if len(self.open) + len(self.settled) <= limit * _BARE.size:
            return
        room = limit * 31 // 32  # Some to spare, so that the sorting is rare.
        if len(self.open) > limit * _BARE.size:
            self.open, self.overflowed = _latest(self.open, room), True
        self.settled = _latest(self.settled, max(0, room - len(self.open) // _BARE.size))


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
        older = self.older = self.older or Older(bytearray(), bytearray())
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

    def open(self) -> list[tuple[str | None, int]]:
        """The concern of each open mark, with its name if that is still known."""
        found: list[tuple[str | None, int]] = []
        for name, mark in self.detailed.items():
            if mark.concern > 0:
                found.append((name, mark.concern))
        if self.older:
            found += [(None, concern) for _, _, concern in _BARE.iter_unpack(self.older.open)]
        return found

    def least_concern(self) -> int:
        concerns = [mark.concern for mark in self.detailed.values()]
        return min(concerns + [concern for _, _, concern in self._bare()])

    def last_time(self, *concerns: int) -> datetime | None:
        """When the latest mark with one of these concerns was made."""
        times = [mark.at for mark in self.detailed.values() if mark.concern in concerns]
        if bare := [at for _, at, concern in self._bare() if concern in concerns]:
            times.append(clock.to_datetime(max(bare)))
        return max(times, default=None)

    def has(self, name: str) -> bool:
        return name in self.detailed or bool(self.older and self.older.find(name))

    def _bare(self) -> Iterable[tuple[bytes, int, int]]:
        return _BARE.iter_unpack(self.older.open + self.older.settled) if self.older else ()

    @property
    def overflowed(self) -> bool:
        """Whether more were once open than could be kept."""
        return self.older is not None and self.older.overflowed


def _digest(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=8).digest()


def _place(side: bytearray, digest: bytes) -> int:
    offsets = range(0, len(side), _BARE.size)
    return bisect_left(offsets, digest, key=lambda at: bytes(side[at : at + 8])) * _BARE.size


def _latest(side: bytearray, count: int) -> bytearray:
    kept = sorted(_BARE.iter_unpack(side), key=itemgetter(1), reverse=True)[:count]
    return bytearray().join(_BARE.pack(*bare) for bare in sorted(kept))
