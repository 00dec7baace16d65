"""Rows that do not fit in memory, in a private SQLite file that goes with the process.

Every call into SQLite gives up the GIL, once per row returned, and getting it back from a busy
thread takes milliseconds. So rows travel in batches, each as one JSON text.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from keylane.errors import KeylaneError

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (key TEXT NOT NULL UNIQUE, value TEXT NOT NULL, due INTEGER, label TEXT);
CREATE INDEX timers ON rows (due) WHERE due IS NOT NULL;
"""
_ADD = """
INSERT OR REPLACE INTO rows
SELECT key, value, json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?)
"""
_NAMED = "key IN (SELECT value FROM json_each(?))"
_READ = f"SELECT json_group_object(key, value) FROM rows WHERE {_NAMED}"
_READ_ON = """
SELECT json_group_object(key, value) FROM (
    SELECT key, value FROM rows WHERE rowid >= (SELECT rowid FROM rows WHERE key = ?)
    ORDER BY rowid LIMIT ?
)
"""
_REMOVE = f"DELETE FROM rows WHERE {_NAMED}"
_NEXT_DUE = "SELECT min(due) FROM rows WHERE due IS NOT NULL"
_DUE = (
    "SELECT json_group_array(key) FROM (SELECT key FROM rows WHERE due <= ? ORDER BY due LIMIT ?)"
)
_LABELS = """
SELECT json_group_object(label, n) FROM (SELECT label, count(*) AS n FROM rows GROUP BY label)
"""
_KEYS_AFTER = """
SELECT json_group_array(key) FROM (SELECT key FROM rows WHERE key > ? ORDER BY key LIMIT 50000)
"""

_encode = msgspec.json.encode  # keys become base64, so SQLite meets no NUL
_decode_rows = msgspec.json.Decoder(dict[bytes, str]).decode
_decode_keys = msgspec.json.Decoder(list[bytes]).decode

_FILTER_BITS = 2**24
_FILTER_KEYS = 500_000  # at which one absent key in 300 still looks present


class _BloomFilter:
    """A Bloom filter, so that looking up a new key costs no query."""

    def __init__(self, keys: int) -> None:
        self.room = max(keys, _FILTER_KEYS)
        self._size = self.room * _FILTER_BITS // _FILTER_KEYS
        self._bits = bytearray(self._size // 8 + 1)

    def add(self, keys: Iterable[bytes]) -> None:
        bits, size = self._bits, self._size
        for code in map(hash, keys):
            first, second = code % size, (code >> 32) % size
            bits[first >> 3] |= 1 << (first & 7)
            bits[second >> 3] |= 1 << (second & 7)
            self.room -= 1

    def __contains__(self, key: bytes) -> bool:
        code, bits = hash(key), self._bits
        first, second = code % self._size, (code >> 32) % self._size
        return bool(bits[first >> 3] >> (first & 7) & bits[second >> 3] >> (second & 7) & 1)


class Spill:
    def __init__(self, cache_bytes: int) -> None:
        # A restore fills it on one thread and then hands it to the loop's.
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._run(f"PRAGMA cache_size = -{cache_bytes // 1024}")
        self._filter = _BloomFilter(0)
        self.next_due: int | None = None

    def add(self, rows: dict[bytes, bytes]) -> None:
        self._run(_ADD, _encode({key: value.decode() for key, value in rows.items()}).decode())
        self.next_due = self._run(_NEXT_DUE)
        self._filter.add(rows)
        if self._filter.room < 0:
            self._renew_filter()

    def take(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Remove and return those of these rows that are here."""
        if not (likely := [key for key in keys if key in self._filter]):
            return {}
        return self._take(_READ, _encode(likely).decode())

    def take_from(self, key: bytes, count: int) -> dict[bytes, bytes]:
        """Remove and return a row, if it is here, and those that were spilled just after it."""
        if key not in self._filter:
            return {}
        return self._take(_READ_ON, msgspec.to_builtins(key), count)

    def remove(self, keys: Iterable[bytes]) -> None:
        if listed := list(keys):
            self._run(_REMOVE, _encode(listed).decode())
            if self.next_due is not None:
                self.next_due = self._run(_NEXT_DUE)

    def due(self, now: int, limit: int) -> list[bytes]:
        if self.next_due is None or self.next_due > now:
            return []
        return _decode_keys(self._run(_DUE, now, limit))

    def labels(self) -> Counter[str]:
        return Counter(msgspec.json.decode(self._run(_LABELS)))

    def close(self) -> None:
        self._database.close()

    def _take(self, query: str, *parameters: object) -> dict[bytes, bytes]:
        rows = _decode_rows(self._run(query, *parameters))
        self.remove(rows)
        return {key: value.encode() for key, value in rows.items()}

    def _renew_filter(self) -> None:
        """A filter cannot forget the keys that have left, so it is rebuilt when it is full."""
        self._filter = _BloomFilter(3 * self._run("SELECT count(*) FROM rows"))
        after = ""
        while keys := _decode_keys(self._run(_KEYS_AFTER, after)):
            self._filter.add(keys)
            after = msgspec.to_builtins(max(keys, key=msgspec.to_builtins))

    def _run(self, statement: str, *parameters: object) -> Any:
        try:
            row = self._database.execute(statement, parameters).fetchone()
        except sqlite3.OperationalError as error:
            raise KeylaneError(
                f"Cannot keep rows in a temporary file: {error}. "
                "Free some space, or set TMPDIR to a folder that has it."
            ) from None
        return row[0] if row else None
