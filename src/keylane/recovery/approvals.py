"""Keeps each decided approval to one linked run, whichever store has forgotten it."""

from collections.abc import Collection, Mapping
from typing import Any

from keylane.journal.changes import as_text
from keylane.journal.entries import Decision
from keylane.messages.receipts import Wait
from keylane.operations.queries import rows_of
from keylane.recovery.topic_reader import RunReceipts
from keylane.store.database import Database


def note_linked_run(db: Database, run_id: str, context: Mapping[str, Any]) -> None:
    """A restored dump may have its approval as open. Kafka does not say who decided it."""
    if "approval_token" in context and "retry_of" not in context:
        decision = as_text(Decision(v=1, outcome=context["approval_outcome"], by="someone"))
        token = context["approval_token"]
        rows_of(db, "recover_decision", token=token, decision=decision, linked=run_id)


def release_lost_runs(db: Database, ended: Collection[str]) -> None:
    """Of the linked runs that PostgreSQL lacks, those that have not `ended` are started anew."""
    absent = [run_id for (run_id,) in rows_of(db, "absent_linked_runs")]
    lost = [run_id for run_id in absent if run_id not in ended]
    rows_of(db, "forget_linked_runs", ids=absent, lost=lost)


def lost(
    db: Database, receipts: Mapping[str, RunReceipts], open_runs: Collection[str]
) -> list[Wait]:
    """The open approvals that PostgreSQL has forgotten, and that no run will ask for again."""
    waits = [it for id, run in receipts.items() if id not in open_runs for it in run.outliving()]
    known = {token for (token,) in rows_of(db, "known_waits", tokens=[it.wait_id for it in waits])}
    return [wait for wait in waits if wait.wait_id not in known]
