"""What PostgreSQL keeps for a worker, kept in memory, with a clock that can be put forward."""

import time
from collections import defaultdict, deque
from typing import Any

import msgspec
from msgspec import structs

from keylane import clock
from keylane.journal import entries as e
from keylane.journal.changes import Change, WaitRow, as_text
from keylane.journal.sessions import SessionStore
from keylane.project.renames import Names
from keylane.testing.sessions import MemorySessions


class Memory:
    def __init__(self) -> None:
        self._offset = clock.now() - time.monotonic_ns() // 1000
        self.journals: dict[str, list[str]] = defaultdict(list)
        self.waits: dict[str, WaitRow] = {}
        self.early_signals: dict[tuple[str, str], deque[e.Decision]] = defaultdict(deque)
        self.sessions: SessionStore = MemorySessions()
        self.receipts: list[dict[str, Any]] = []
        self.plans: dict[tuple[str, str], dict[str, str]] = {}  # by deployment and agent
        self.deployed: list[list[str]] = []  # each deployment's agents, the latest first
        self.names = Names()

    def now(self) -> int:
        return self._offset + time.monotonic_ns() // 1000

    def skip_to(self, moment: int) -> None:
        self._offset += max(0, moment - self.now())

    def rows(self, run_id: str) -> list[e.Row]:
        return e.decode_journal(self.journals[run_id])

    def note(self, run_id: str, action: str, **detail: Any) -> None:
        self.journals[run_id].append(as_text(e.Note(1, self.now(), action, detail)))

    def apply(self, change: Change) -> None:
        if change.checkpoint:
            self.journals[change.run_id].append(change.checkpoint.decode())
        for opened in change.opened:
            wait = self.waits.setdefault(opened.token, structs.replace(opened))
            wait.waiter = opened.waiter
            if wait.kind == "signal" and (early := self.early_signals[wait.run_id, wait.name]):
                wait.decision = as_text(early.popleft())
        for closed in change.closed:
            if known := self.waits.get(closed.token):
                known.decision = known.decision or closed.decision
        self.receipts += [
            msgspec.json.decode(value) for topic, _, value in change.outgoing if topic == "health"
        ]

    def decision(self, token: str) -> e.Decision | None:
        wait = self.waits.get(token)
        if wait and not wait.decision and self._expired(wait):
            wait.decision = as_text(e.EXPIRED)
        if wait and wait.decision:
            return msgspec.json.decode(wait.decision, type=e.Decision)
        return None

    def undecided(self, run_id: str) -> list[WaitRow]:
        return [
            wait
            for wait in self.waits.values()
            if wait.waiter == run_id and not wait.decision and not self._expired(wait)
        ]

    def _expired(self, wait: WaitRow) -> bool:
        return wait.deadline is not None and wait.deadline <= self.now()
