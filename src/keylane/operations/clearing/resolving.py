"""Finds the failed and false runs that a linked run has made up for, and tells health of them."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from keylane.clock import from_datetime
from keylane.errors import Conflict
from keylane.journal import entries as e
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Change, Outgoing, as_text
from keylane.journal.effects import remedy_by_retry
from keylane.journal.guardrails import block_of
from keylane.journal.record import Record, SalvagedRecord
from keylane.messages.dispatch import Admit
from keylane.messages.receipts import EffectState, Status
from keylane.messages.verdicts import Verdict
from keylane.operations.queries import apply, now, rows_of
from keylane.operations.runs import journal_rows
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


def success_of(record: Record) -> Literal["proven", "completed"] | None:
    if not record.ended or record.ended.status != "completed":
        return None
    if record.check_failed or block_of(record):
        return None
    check = record.last_check
    return "proven" if check and check.confidence is None else "completed"


def resolver_of(run: Record, linked: Sequence[Record]) -> str | None:
    """The first of its linked runs that makes up for it. For a false success, that takes proof."""
    if run.ended and run.ended.status == "failed":
        enough: tuple[str, ...] = ("proven", "completed")
    else:
        enough = ("proven",) if run.check_failed else ()
    return next((each.event.run_id for each in linked if success_of(each) in enough), None)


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
        resolved_by, changes, chain = row.resolved_by, row.resolutions, _chain(db, row.run_id)
        receipts: list[Outgoing] = []
        if (linked := chain[1:]) and (run := chain[0]).ended:
            assert run.ended
            receipts += _settled_doubts(db, run, linked, at)
            if (resolved_by := resolver_of(run, linked)) != row.resolved_by:
                changes += 1
                if run.ended.at > at - self._retention:  # or health may have forgotten the run
                    ending = run.event.agent, row.run_id, run.ended.status, run.ended.at
                    receipts.append(_receipt(*ending, resolved_by, changes))
        stored = {"resolved_by": resolved_by, "resolutions": changes}
        seen = {"run_id": row.run_id, "version": row.version}
        rows_of(db, "store_resolution", **seen, **stored, record=outbox_record(receipts))


def _chain(db: Database, run_id: str) -> list[Record]:
    """As far as it can be read."""
    records: list[Record] = []
    for each, bodies in rows_of(db, "read_chain", run_id=run_id):
        try:
            rows = journal_rows(each, bodies)
        except Conflict:
            break
        if not (rows and isinstance(rows[0], Admit)):
            break
        records.append(SalvagedRecord(rows))
    return records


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


def _receipt(
    agent: str, run_id: str, status: str, ended_at: int, resolved_by: str | None, changes: int
) -> Outgoing:
    """Each change comes a microsecond later, so that the latest stands and the end stays put."""
    proof = {"resolved_by": resolved_by or "", "proven": status == "completed"}
    return ReceiptBuilder(agent, run_id).send(Status, ended_at + changes, status=status, **proof)


def correct_verdicts(db: Database) -> None:
    """Repeat receipts that an earlier release's aggregator took without understanding them.

    It knew no resolution, and took no judgement for the answer to a promised check.
    """
    receipts = [
        _receipt(row.agent, row.run_id, *row[2:]) for row in rows_of(db, "unreported_resolutions")
    ]
    for (body,) in rows_of(db, "misjudged_checks"):
        verdict = msgspec.json.decode(body, type=Verdict)
        seen = verdict.evidence
        if seen.status_at and seen.deliverable and seen.expects == (seen.deliverable.check,):
            builder = ReceiptBuilder(verdict.workflow_id, verdict.run_id)
            receipts.append(builder.send(Status, from_datetime(seen.status_at), status=seen.status))
    for start in range(0, len(receipts), BATCH):
        apply(db, Change("", outgoing=receipts[start : start + BATCH]))


def advise_effects(db: Database) -> None:
    """Give their remedies to the effects that an earlier release's workers left unknown."""
    for token, run_id, opened_at in rows_of(db, "unadvised_effects", limit=2 * BATCH):
        remedy, receipts = None, []
        for run in _chain(db, run_id)[:1]:
            for step in (each for each in run.steps if each.effect_token == token):
                if remedy := remedy_by_retry(step.safety):
                    builder = ReceiptBuilder(run.event.agent, run_id)
                    # Just after the run's own receipt, and before whatever settles it.
                    receipts.append(builder.effect(opened_at, step.asked, "unknown", None, remedy))
        record = outbox_record(receipts)
        rows_of(db, "advise_effect", token=token, remedy=as_text(remedy), record=record)
