"""The states of lanes, in memory, as `store/functions/states.sql` keeps them."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import structs

from keylane.clock import SECOND
from keylane.engine.state import trees
from keylane.journal.changes import as_text
from keylane.journal.state.rows import StateChange, StateRow
from keylane.journal.values import decode
from keylane.project.spec import AgentSpec


class MemoryStates:
    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._rows: dict[str, StateRow] = {}
        self._expiries: dict[str, int] = {}
        self.holders: dict[str, Any] = {}  # the latest run to have each lane's state

    def copy_from(self, other: "MemoryStates", later: int) -> None:
        self._rows = dict(other._rows)
        self._expiries = {lane: at + later for lane, at in other._expiries.items()}

    def read(self, lane: str) -> StateRow:
        row = self._rows.get(lane, StateRow())
        expired = row.expires and self._expiries[lane] <= self._now()
        return structs.replace(row, value=None) if expired else row

    def write(self, data: str) -> None:
        change = msgspec.json.decode(data, type=StateChange)
        row = self._rows.get(change.lane, StateRow(clears=change.clears))
        if row.clears == change.clears:
            if change.changed:
                row = structs.replace(row, value=change.value, key_path=change.key_path)
            self._rows[change.lane] = structs.replace(row, expires=change.ttl is not None)
            self._expiries[change.lane] = self._now() + (change.ttl or 0)

    def value(self, lane: str) -> dict[Any, Any]:
        return trees.value_of(decode(self.read(lane).value or "{}"))

    def replace(self, lane: str, state: Mapping[Any, Any], spec: AgentSpec) -> None:
        assert spec.state and spec.concurrency
        trees.require_room(tree := trees.tree_of(state))
        clears, ttl = self.read(lane).clears + 1, spec.state.ttl
        self._rows[lane] = StateRow(as_text(tree), clears, bool(ttl), spec.concurrency.key)
        self._expiries[lane] = self._now() + round((ttl or 0) * SECOND)
