"""A run and its linked runs, and which of them resolves it."""

from collections.abc import Sequence
from typing import Literal

from keylane.errors import Conflict
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Outgoing
from keylane.journal.guardrails import block_of
from keylane.journal.record import Record, SalvagedRecord
from keylane.messages.dispatch import Admit
from keylane.messages.receipts import Status
from keylane.operations.queries import rows_of
from keylane.operations.runs import journal_rows
from keylane.store.database import Database


def read_chain(db: Database, run_id: str) -> list[Record]:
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


def resolution_receipt(
    agent: str, run_id: str, status: str, ended_at: int, resolved_by: str | None, changes: int
) -> Outgoing:
    """Each change comes a microsecond later, so that the latest stands and the end stays put."""
    proof = {"resolved_by": resolved_by or "", "proven": status == "completed"}
    return ReceiptBuilder(agent, run_id).send(Status, ended_at + changes, status=status, **proof)
