"""Finds the failed and false runs that a linked run has made up for, and tells health of them."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from keylane.journal import entries as e
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Outgoing
from keylane.journal.record import Record
from keylane.messages.receipts import EffectState
from keylane.operations.clearing.chains import read_chain, resolution_receipt, resolver_of
from keylane.operations.clearing.corrections import advise_effects, correct_verdicts
from keylane.operations.queries import now, rows_of
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

BATCH = 500
TURN_SECONDS = 2.0  # then the other chores have theirs
MAX_DUTY_CYCLE = 0.05  # of searching, where many links wait for an operator
REPEAT_SECONDS = 60.0

_DECIDED: dict[str, EffectState] = {
    "happened": "verified",
    "returned": "verified",
    "not_happened": "none",
}


class Resolver:
    def __init__(self, retention: int) -> None:
        """`retention` is in microseconds."""
        self._retention = retention
        self._search_at = self._repeat_at = 0.0

    def turn(self, db: Database, stop: threading.Event) -> None:
        began = time.monotonic()
        if began >= self._search_at and not self._read_links(db, stop, began + TURN_SECONDS):
            self._search_at = began + min((time.monotonic() - began) / MAX_DUTY_CYCLE, 60)
        if began >= self._repeat_at:
            self._repeat_at = began + REPEAT_SECONDS
            correct_verdicts(db)
            advise_effects(db)

    def _read_links(self, db: Database, stop: threading.Event, until: float) -> bool:
        """Says whether there were any."""
        found, at = False, now(db)
        while rows := rows_of(db, "unread_links", limit=BATCH):
            found = True
            for row in rows:
                self._read_link(db, row, at)
                if stop.is_set() or time.monotonic() > until:
                    return True
        return found

    def _read_link(self, db: Database, row: Any, at: int) -> None:
        resolved_by, changes, chain = row.resolved_by, row.resolutions, read_chain(db, row.run_id)
        receipts: list[Outgoing] = []
        if (linked := chain[1:]) and (run := chain[0]).ended:
            assert run.ended
            receipts += _settled_doubts(db, run, linked, at)
            if (resolved_by := resolver_of(run, linked)) != row.resolved_by:
                changes += 1
                if run.ended.at > at - self._retention:  # or health may have forgotten the run
                    ending = run.event.agent, row.run_id, run.ended.status, run.ended.at
                    receipts.append(resolution_receipt(*ending, resolved_by, changes))
        stored = {"resolved_by": resolved_by, "resolutions": changes}
        seen = {"run_id": row.run_id, "version": row.version}
        rows_of(db, "store_resolution", **seen, **stored, record=outbox_record(receipts))


def _settled_doubts(
    db: Database, run: Record, linked: Sequence[Record], at: int
) -> Iterator[Outgoing]:
    """Whoever settles an effect tells the run that made it, but no retry that failed on it."""
    latest = {call.asked.operation_id: call for each in (run, *linked) for call in each.steps}
    for step in run.steps:
        if not (step.origin and step.effect == "unknown"):
            continue
        call = latest[step.asked.operation_id]
        state, evidence = call.effect, call.evidence
        if state == "unknown":
            state, evidence = _decided(db, call.effect_token), "operator"
        if state in ("verified", "none"):
            builder = ReceiptBuilder(run.event.agent, run.event.run_id)
            yield builder.effect(max(at, run.last_at + 1), step.asked, state, evidence)


def _decided(db: Database, token: str) -> EffectState:
    for row in rows_of(db, "read_decisions", run_id="", tokens=[token]):
        if row.decision:
            decision = msgspec.json.decode(row.decision, type=e.Decision)
            return _DECIDED.get(decision.outcome, "unknown")
    return "unknown"
