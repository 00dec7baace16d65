"""A handler's view of one partition's rows: what is committed, under this transaction's changes."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Generic

import msgspec
from prometheus_client import Gauge

from keylane.streams.handler import Row
from keylane.streams.rows import VERSION, RowStore, header_of

_encode = msgspec.json.Encoder().encode


def _stored(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass")


class ChangelogTable(Generic[Row]):
    def __init__(
        self,
        rows: RowStore,
        row_type: Any,
        label: Callable[[Row], str | None] | None = None,
        gauge: Gauge | None = None,
    ) -> None:
        self._rows = rows
        self._decode = msgspec.json.Decoder(tuple[int, int | None, str, row_type]).decode
        self._label = label
        self._gauge = gauge
        self._changed: dict[str, tuple[Row | None, int | None]] = {}
        self._writes: list[tuple[bytes, bytes | None, int | None]] = []
        self._relabelled: Counter[str] = Counter()
        self._labels: Counter[str] = Counter()
        if label:
            self._count(rows.labels())

    def get(self, key: str) -> Row | None:
        if (changed := self._changed.get(key)) is not None:
            return changed[0]
        value = self._rows.get(_stored(key))
        return None if value is None else self._decode(value)[3]

    def put(self, key: str, row: Row, due: int | None = None) -> None:
        self._changed[key] = row, due

    def delete(self, key: str) -> None:
        self._changed[key] = None, None

    def due(self, now: int, limit: int) -> list[str]:
        """Rows that were due when this transaction began, and that it has not changed."""
        keys = (key.decode("utf-8", "surrogatepass") for key in self._rows.due(now, limit))
        return [key for key in keys if key not in self._changed]

    def changes(self) -> list[tuple[bytes, bytes | None, int | None]]:
        """The key, value and due time of each row that now differs from the committed one."""
        self._rows.load(map(_stored, self._changed))
        label = self._label
        for name, (row, due) in self._changed.items():
            key = _stored(name)
            old = self._rows.get(key)
            new, tag = None, ""
            if row is not None:
                tag = (label and label(row)) or ""
                new = _encode((getattr(row, "v", VERSION), due, tag, row))
            if new == old:
                continue
            self._writes.append((key, new, due))
            if label and old is not None:
                self._relabelled[header_of(old).label] -= 1
            if label and new is not None:
                self._relabelled[tag] += 1
        return self._writes

    def commit(self) -> None:
        for key, value, due in self._writes:
            self._rows.set(key, value, due)
        self._count(self._relabelled)
        self.roll_back()
        self._rows.shrink()

    def roll_back(self) -> None:
        self._changed, self._writes = {}, []
        self._relabelled.clear()

    def close(self) -> None:
        self._count({label: -count for label, count in self._labels.items()})
        self._rows.close()

    def _count(self, changes: dict[str, int]) -> None:
        for label, change in changes.items():
            if self._gauge and label:
                self._labels[label] += change
                self._gauge.labels(label).inc(change)
