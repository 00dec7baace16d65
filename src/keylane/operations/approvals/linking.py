"""What follows from such an approval's decision. It uses no database, so the sandbox shares it."""

from typing import cast

from keylane.journal.changes import Outgoing, WaitRow
from keylane.journal.entries import Decision
from keylane.journal.receipts import approval_receipt
from keylane.journal.record import Record
from keylane.messages.commands import Decided, DecidedOutcome, Submit


def linked_submit(first: Record, token: str, decision: Decision, run_id: str, at: int) -> Submit:
    """It has the first run's event, so its key, tenant, session and erasure are the same."""
    outcome = cast("DecidedOutcome", decision.outcome)
    decided = Decided(token, first.event.run_id, outcome, decision.reason)
    not_taken = dict.fromkeys(("parent", "rewind", "written_at"))
    doubt = max(first.restores, default=None)  # it may have asked before, and been forgotten
    return first.linked(run_id, at, None, decided=decided, restored_at=doubt, **not_taken)


def closing_receipt(wait: WaitRow, at: int) -> Outgoing:
    return approval_receipt(wait.agent, wait.run_id, wait.token, max(at, wait.opened_at + 1))
