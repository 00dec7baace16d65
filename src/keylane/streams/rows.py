"""One partition's committed rows, encoded: the recent ones in memory, the rest spilled to disk.

A row is in one place or the other, never both, and moves back to memory when it is used.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from itertools import islice

import msgspec

from keylane.streams.spill import Spill

VERSION = 1
NEWEST_VERSION = 2  # of a row that a release which knows only the first must not touch
_READ_AHEAD = 64
_OVERHEAD = 240  # bytes that Python spends on a row's two objects, dict entry and timer


class RowHeader(msgspec.Struct, array_like=True, gc=False):
    """How a stored row starts. The whole of it is the JSON `[version, due, label, row]`."""

    v: int
    due: int | None
    label: str


header_of = msgspec.json.Decoder(RowHeader).decode


class RowStore:
    def __init__(self, memory_limit: int) -> None:
        self._limit = memory_limit // 2  # the other half is for the pages of the spill's index
        self._memory: dict[bytes, bytes] = {}
        self._size = 0
        # A heap for the rows in memory. An entry whose row has changed is skipped when it surfaces.
        self._timers: list[tuple[int, bytes]] = []
        self._spill: Spill | None = None

    def get(self, key: bytes) -> bytes | None:
        value = self._memory.get(key)
        if value is None and self._spill:
            # A backlog is used in the order in which it was written, so its next rows come along.
            count = _READ_AHEAD if self._size < 2 * self._limit else 1
            self._unspill(self._spill.take_from(key, count))
            return self._memory.get(key)
        return value

    def load(self, keys: Iterable[bytes]) -> None:
        """Bring these rows into memory, in one query."""
        if self._spill:
            absent = [key for key in keys if key not in self._memory]
            self._unspill(self._spill.take(absent))

    def set(self, key: bytes, value: bytes | None, due: int | None = None) -> None:
        """Replace or delete a row, which must have been loaded if it exists."""
        if (old := self._memory.pop(key, None)) is not None:
            self._size -= len(key) + len(old) + _OVERHEAD
        if value is not None:
            self._memory[key] = value
            self._size += len(key) + len(value) + _OVERHEAD
            if due is not None:
                heapq.heappush(self._timers, (due, key))

    def shrink(self) -> None:
        """Get back within the memory limit. Call it between transactions."""
        while self._size > self._limit:
            self._spill_oldest(len(self._memory) // 8 + 1)
        if len(self._timers) > 2 * len(self._memory) + 1000:
            self._rebuild_timers()

    def next_due(self) -> int | None:
        timers = self._timers
        while timers and not self._is_current(*timers[0]):
            heapq.heappop(timers)
        spilled = self._spill.next_due if self._spill else None
        if not timers:
            return spilled
        return timers[0][0] if spilled is None else min(spilled, timers[0][0])

    def due(self, now: int, limit: int) -> list[bytes]:
        """The keys of some rows that are due. They stay due until they are set again."""
        keys = self._due_in_memory(now, limit)
        if self._spill and len(keys) < limit:
            spilled = self._spill.due(now, limit - len(keys))
            self.load(spilled)
            keys += spilled
        return keys

    def replay(self, changes: dict[bytes, bytes | None]) -> None:
        """Apply changelog records. Until `replayed`, a row in memory may hide an older one."""
        for key, value in changes.items():
            self.set(key, value)
        if self._spill:
            self._spill.remove(key for key, value in changes.items() if value is None)
        if self._size > self._limit:
            self._spill_oldest(len(self._memory))

    def replayed(self) -> None:
        if self._spill:
            self._spill_oldest(len(self._memory))
        self._rebuild_timers()

    def labels(self) -> Counter[str]:
        counts = Counter(header_of(value).label for value in self._memory.values())
        return counts + self._spill.labels() if self._spill else counts

    def close(self) -> None:
        if self._spill:
            self._spill.close()

    def _due_in_memory(self, now: int, limit: int) -> list[bytes]:
        found: dict[bytes, int] = {}
        while self._timers and self._timers[0][0] <= now and len(found) < limit:
            due, key = heapq.heappop(self._timers)
            if self._is_current(due, key):
                found[key] = due
        for key, due in found.items():
            heapq.heappush(self._timers, (due, key))
        return list(found)

    def _unspill(self, rows: dict[bytes, bytes]) -> None:
        for key, value in rows.items():
            self.set(key, value, header_of(value).due)

    def _is_current(self, due: int, key: bytes) -> bool:
        value = self._memory.get(key)
        return value is not None and header_of(value).due == due

    def _rebuild_timers(self) -> None:
        self._timers = [
            (due, key)
            for key, value in self._memory.items()
            if (due := header_of(value).due) is not None
        ]
        heapq.heapify(self._timers)

    def _spill_oldest(self, count: int) -> None:
        self._spill = self._spill or Spill(self._limit)
        oldest = dict(islice(self._memory.items(), count))
        self._spill.add(oldest)
        self._size -= sum(map(len, oldest)) + sum(map(len, oldest.values()))
        self._size -= _OVERHEAD * len(oldest)
        self._memory = dict(islice(self._memory.items(), count, None))
