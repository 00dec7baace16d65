"""What is known of a run's effects, waits, checks and progress, in bounded space.

The greatest fact wins: the latest, then the least reassuring, then by its other fields. That
is a total order, so neither the order of arrival nor a duplicate matters.
"""

import hashlib
import struct
import sys
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from datetime import datetime
from operator import itemgetter
from typing import Any, Generic, TypeVar

from msgspec import Struct

from keylane import clock

# How many facts keep their names and texts. The others keep what a verdict needs.
MAX_DETAILED = 8
_PACKED = struct.Struct(">8sqq")  # digest, time, concern
_TIME = itemgetter(1)
MAX_PAIRS = 256
# A pair's first few reports and its last. The last says when to forget the pair, and the first
# one since the horizon when it was new.
_TIMES_KEPT = 4


class Fact(Struct, array_like=True, order=True, gc=False):
    """`concern` is higher when less reassuring, and above zero while it is unsettled."""

    at: datetime
    concern: int


F = TypeVar("F", bound=Fact)


class PackedFacts(Struct, array_like=True, gc=False):
    """Facts without their texts, sorted by a digest of the name, so that many cost little to load.

    A settled one is kept so that a late receipt cannot reopen it.
    """

    open: bytearray
    settled: bytearray
    overflowed: bool = False

    def is_outdated_by(self, name: str, fact: Fact) -> bool:
        """Whether `fact` wins. The packed fact that it replaces is removed."""
        if found := self.find(name):
            side, offset = found
            _, at, concern = _PACKED.unpack_from(side, offset)
            if (at, concern) >= (clock.from_datetime(fact.at), fact.concern):
                return False
            del side[offset : offset + _PACKED.size]
        return True

    def find(self, name: str) -> tuple[bytearray, int] | None:
        digest = _digest(name)
        for side in (self.open, self.settled):
            if side.startswith(digest, offset := _offset(side, digest)):
                return side, offset
        return None

    def least_concerns(self) -> list[int]:
        """Of each side that has facts. Every verdict on a waiting run asks, so it unpacks none."""
        sides = [array("q", side)[2::3] for side in (self.open, self.settled) if side]
        for concerns in sides if sys.byteorder == "little" else ():
            concerns.byteswap()
        return list(map(min, sides))

    def keep(self, name: str, fact: Fact) -> None:
        side = self.open if fact.concern > 0 else self.settled
        offset = _offset(side, digest := _digest(name))
        side[offset:offset] = _PACKED.pack(digest, clock.from_datetime(fact.at), fact.concern)

    def trim(self, limit: int, valid_last: bool) -> None:
        """Forget the oldest settled facts. If open ones must go too, remember that for good."""
        if len(self.open) + len(self.settled) <= limit * _PACKED.size:
            return
        room = limit * 31 // 32  # Some to spare, so that the sorting is rare.
        if len(self.open) > limit * _PACKED.size:
            self.open, self.overflowed = _latest(self.open, room), True
        room = max(0, room - len(self.open) // _PACKED.size)
        self.settled = _latest(self.settled, room, _valid_then_time if valid_last else _TIME)


class Facts(Struct, Generic[F], array_like=True, gc=False):
    detailed: dict[str, F]
    older: PackedFacts | None = None

    def add(self, name: str, fact: F) -> None:
        old = self.detailed.get(name)
        if old is not None:
            if fact > old:
                self.detailed[name] = fact
        elif self.older is None or self.older.is_outdated_by(name, fact):
            self.detailed[name] = fact

    def trim(self, limit: int, valid_last: bool = False) -> None:
        """Keep the detail of the latest fact and of those that a reason may name.

        With `valid_last`, a concern below zero is a wait that holds, and outlasts closed ones.
        """
        if len(self.detailed) <= MAX_DETAILED:
            return
        older = self.older = self.older or PackedFacts(bytearray(), bytearray())
        latest, _ = self.latest()
        others = sorted(
            (max(fact.concern, 0), fact.concern != 0, fact.at, name)
            for name, fact in self.detailed.items()
            if name != latest
        )
        for *_, name in others[: 1 - MAX_DETAILED]:
            older.keep(name, self.detailed.pop(name))
        older.trim(limit, valid_last)

    def latest(self) -> tuple[str, F]:
        if len(self.detailed) == 1:
            [only] = self.detailed.items()
            return only
        fact, name = max((fact, name) for name, fact in self.detailed.items())
        return name, fact

    def open(self) -> list[tuple[str | None, int]]:
        """The concern of each open fact, with its name if that is still known."""
        found: list[tuple[str | None, int]] = []
        for name, fact in self.detailed.items():
            if fact.concern > 0:
                found.append((name, fact.concern))
        if self.older:
            found += [(None, concern) for _, _, concern in _PACKED.iter_unpack(self.older.open)]
        return found

    def least_concern(self) -> int:
        concerns = [fact.concern for fact in self.detailed.values()]
        return min(concerns + self.older.least_concerns() if self.older else concerns)

    def last_time(self, *concerns: int) -> datetime | None:
        """When the latest fact with one of these concerns was made."""
        times = [fact.at for fact in self.detailed.values() if fact.concern in concerns]
        if packed := [at for _, at, concern in self._packed() if concern in concerns]:
            times.append(clock.to_datetime(max(packed)))
        return max(times, default=None)

    def has(self, name: str) -> bool:
        return name in self.detailed or bool(self.older and self.older.find(name))

    def _packed(self) -> Iterable[tuple[bytes, int, int]]:
        return _PACKED.iter_unpack(self.older.open + self.older.settled) if self.older else ()

    @property
    def overflowed(self) -> bool:
        """Whether more were once open than could be kept."""
        return self.older is not None and self.older.overflowed


def _digest(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=8).digest()


def _offset(side: bytearray, digest: bytes) -> int:
    offsets = range(0, len(side), _PACKED.size)
    return bisect_left(offsets, digest, key=lambda at: bytes(side[at : at + 8])) * _PACKED.size


def _valid_then_time(packed: tuple[bytes, int, int]) -> tuple[bool, int]:
    return packed[2] < 0, packed[1]


def _latest(side: bytearray, count: int, key: Callable[[Any], Any] = _TIME) -> bytearray:
    kept = sorted(_PACKED.iter_unpack(side), key=key, reverse=True)[:count]
    return bytearray().join(_PACKED.pack(*packed) for packed in sorted(kept))


class ProgressHistory(Struct, array_like=True, gc=False):
    """The (milestone, value) pairs that were reported last, by the receipts' own times.

    Reports up to the `horizon` are forgotten whenever they arrive, so a late duplicate is
    never taken for progress.
    """

    times: dict[str, list[datetime]]
    horizon: datetime | None = None

    def add(self, milestone: str, value: int | float | str, at: datetime) -> None:
        if self.horizon and at <= self.horizon:
            return
        pair = _pair(milestone, value)
        times = self.times.get(pair)
        if times is None:
            self.times[pair] = [at]
        elif at not in times:
            insort(times, at)
            if len(times) > _TIMES_KEPT:
                del times[-2]

    def trim(self) -> None:
        if len(self.times) <= MAX_PAIRS:
            return
        horizon = self.horizon = sorted(t[-1] for t in self.times.values())[-MAX_PAIRS - 1]
        self.times = {pair: times for pair, times in self.times.items() if times[-1] > horizon}
        for times in self.times.values():
            if times[0] <= horizon:
                del times[: bisect_right(times, horizon)]

    def advanced_at(self) -> datetime | None:
        return max((times[0] for times in self.times.values()), default=self.horizon)


def _pair(milestone: str, value: int | float | str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    pair = f"{len(milestone)}:{milestone}{value}"
    return pair if len(pair) <= 24 else hashlib.blake2b(pair.encode(), digest_size=12).hexdigest()
