"""The store, in memory, with a clock that can be put forward.

`tests/testing/test_contract.py` holds it to what PostgreSQL does.
"""

import time
from collections import defaultdict, deque
from typing import Any

import msgspec
from msgspec import UNSET, Raw, structs

from keylane import clock
from keylane.engine import child_rows
from keylane.journal import emits
from keylane.journal import entries as e
from keylane.journal.changes import Change, Emit, End, WaitRow, as_text
from keylane.journal.conversation.deferrals import Known
from keylane.journal.recorder import CHILD_APPROVALS
from keylane.journal.state import rows as state_rows
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit, Append, Dismiss
from keylane.testing.children.family import Family
from keylane.testing.children.table import MemoryChildren
from keylane.testing.limits import MemoryLimits
from keylane.testing.sessions import MemorySessions
from keylane.testing.signals.store import MemorySignals
from keylane.testing.states import MemoryStates


class Memory:
    def __init__(self) -> None:
        self._offset = clock.now() - time.monotonic_ns() // 1000
        self.journals: dict[str, list[str]] = defaultdict(list)
        self.waits: dict[str, WaitRow] = {}
        self._closed: set[str] = set()
        self._early_signals: dict[tuple[str, str], deque[e.Decision]] = defaultdict(deque)
        self._live_runs: set[str] = set()
        self.sessions = MemorySessions(self._live_runs, self.waits)
        self.limits = MemoryLimits(self.now)
        self.signals = MemorySignals(self.now, self._live_runs)
        self.states = MemoryStates(self.now)
        self.receipts: list[dict[str, Any]] = []
        self.emits: list[Emit] = []
        self.children = MemoryChildren(self.rows)
        self.family = Family(self)

    def fork(self, later: int) -> "Memory":
        """A store of its own, with this one's sessions and a clock that is so much `later`."""
        fork = Memory()
        fork._offset = self._offset + later
        fork._live_runs |= self._live_runs
        fork.sessions.copy_from(self.sessions, later)
        fork.signals.copy_from(self.signals, later)
        fork.states.copy_from(self.states, later)
        return fork

    def now(self) -> int:
        return self._offset + time.monotonic_ns() // 1000

    def skip_to(self, moment: int) -> None:
        self._offset += max(0, moment - self.now())

    def admit(self, event: Event, payload: bytes, collects: bool = False) -> None:
        admission = Admit(
            event=event,
            payload=Raw(payload),
            seq=0,
            state="ready",
            at=event.at,
            collects=collects or UNSET,
        )
        self.journals[event.run_id].append(as_text(admission))
        self._live_runs.add(event.run_id)
        self.signals.lanes[event.run_id] = event.lane

    def add(self, row: Append | Dismiss) -> None:
        self.journals[row.run_id].append(as_text(row))
        if isinstance(row, Dismiss):
            self._live_runs.discard(row.run_id)
            self.children.end(row.run_id)

    def rows(self, run_id: str) -> list[e.Row]:
        return e.decode_journal(self.journals[run_id])

    def note(self, run_id: str, action: str, /, **detail: Any) -> None:
        self.journals[run_id].append(as_text(e.Note(1, self.now(), action, detail)))

    def keep_signal(self, run_id: str, name: str, decision: e.Decision) -> None:
        self._early_signals[run_id, name].append(decision)
        self.note(run_id, "signalled", by=decision.by, name=name)

    def apply(self, change: Change) -> None:
        if change.checkpoint:
            self.journals[change.run_id].append(change.checkpoint.decode())
        for write in change.writes:
            self.signals.write(write)
        for opened in change.opened:
            wait = structs.replace(opened)
            if wait.kind == "signal" and (early := self._early_signals[wait.run_id, wait.name]):
                wait.decision = as_text(early.popleft())
            elif wait.kind == "signal":
                wait.decision = self.signals.next_for(wait)
            self.waits.setdefault(wait.token, wait).waiter = wait.waiter
        for closed in change.closed:
            if known := self.waits.get(closed.token):
                known.decision = known.decision or closed.decision
                self._closed.add(closed.token)
        for write in change.writes:
            if write.kind == child_rows.WRITE_KIND:
                self.children.write(write)
            elif write.kind == CHILD_APPROVALS:
                self.children.note_approval(write.run_id)
            elif write.kind == state_rows.WRITE:
                self.states.write(write.data)
        if type(change.move) is End:
            self._live_runs.discard(change.run_id)
            self.children.end(change.run_id)
        self.emits += change.emits
        outgoing = [*change.outgoing, *(emits.receipt(each, "written") for each in change.emits)]
        self.receipts += [msgspec.json.decode(value) for to, _, value in outgoing if to == "health"]

    def decision(self, token: str) -> e.Decision | None:
        wait = self.waits.get(token)
        if wait and not wait.decision and self._expired(wait):
            wait.decision = as_text(e.EXPIRED)
        if wait and wait.decision:
            return msgspec.json.decode(wait.decision, type=e.Decision)
        return None

    def decisions(self, run_id: str, tokens: list[str]) -> dict[str, e.Decision]:
        asked = set(tokens)
        return {
            token: msgspec.json.decode(wait.decision, type=e.Decision)
            for token, wait in self.waits.items()
            if wait.decision
            and (token in asked or (wait.waiter == run_id and token not in self._closed))
        }

    def approvals_of(self, call: str) -> list[Known]:
        known = []
        for wait in (each for each in reversed(self.waits.values()) if each.call == call):
            ended = bool(wait.linked_run) and wait.linked_run not in self._live_runs
            known.append(Known(wait.token, wait.decision, wait.linked_run, ended))
        return known

    def undecided(self, run_id: str) -> list[WaitRow]:
        return [wait for wait in self.open_waits() if wait.waiter == run_id]

    def open_waits(self) -> list[WaitRow]:
        return [wait for wait in self.waits.values() if not (wait.decision or self._expired(wait))]

    def _expired(self, wait: WaitRow) -> bool:
        return wait.deadline is not None and wait.deadline <= self.now()
