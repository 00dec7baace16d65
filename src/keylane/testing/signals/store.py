"""The twin of `store/functions/signals.sql`, in memory."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

from keylane.engine.signals.taking import INHERITED, TAKEN
from keylane.journal.changes import WaitRow, Write
from keylane.journal.values import decode


@dataclass
class Row:
    id: str
    lane: str
    name: str
    decision: str
    expires_at: int
    shown: dict[str, Any]
    taken: bool = False
    run_id: str | None = None
    token: str | None = None
    given_at: int = 0
    handed: bool = False


class MemorySignals:
    def __init__(self, now: Callable[[], int], live_runs: Container[str]) -> None:
        self._now, self._live_runs = now, live_runs
        self.rows: dict[str, Row] = {}
        self.lanes: dict[str, str] = {}  # by run

    def copy_from(self, other: "MemorySignals", later: int) -> None:
        for row in other.kept():
            if row.run_id not in self._live_runs:
                self.rows[row.id] = replace(row, expires_at=row.expires_at + later)

    def _has_expired(self, row: Row) -> bool:
        return row.expires_at <= self._now() and row.run_id not in self._live_runs

    def kept(self) -> list[Row]:
        return [row for row in self.rows.values() if not (row.taken or self._has_expired(row))]

    def expired(self) -> list[Row]:
        return [row for row in self.rows.values() if not row.taken and self._has_expired(row)]

    def keep(self, row: Row, open_waits: Iterable[WaitRow]) -> WaitRow | None:
        """Returns the wait that is to be decided with it, if any."""
        self.rows[row.id] = row
        for wait in open_waits:
            if (wait.kind, wait.name, self.lanes[wait.waiter]) == ("signal", row.name, row.lane):
                self._give(row, wait)
                return wait
        return None

    def _give(self, row: Row, wait: WaitRow) -> str:
        row.run_id, row.token, row.given_at = wait.waiter, wait.token, wait.opened_at
        row.handed = False
        return row.decision

    def next_for(self, wait: WaitRow) -> str | None:
        """The decision for a wait that is being opened."""
        terms = decode(wait.detail)
        named = [row for row in self.rows.values() if row.name == wait.name]
        own = sorted((it for it in named if it.run_id == wait.waiter), key=lambda it: it.given_at)
        found = [
            *(it for it in own if it.given_at < terms.get("plan_started_at", 1)),
            *(it for it in own if not it.handed and it.token in terms.get("left_out", ())),
            *(
                it
                for it in named
                if it.lane == self.lanes[wait.waiter] and it.run_id not in self._live_runs
                if not it.taken and it.expires_at > self._now()
            ),
        ]
        return self._give(found[0], wait) if found else None

    def write(self, write: Write) -> None:
        if write.kind == TAKEN:
            row = self.rows[decode(write.data)["id"]]
            if row.run_id == write.run_id:
                row.taken = row.handed = True
        elif write.kind == INHERITED:
            earlier = decode(write.data)["from"]
            for row in (it for it in self.rows.values() if it.taken and it.run_id == earlier):
                row.run_id, row.token, row.given_at, row.handed = write.run_id, None, 0, False
