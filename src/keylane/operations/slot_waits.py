"""Reports woken runs that wait for a slot, which would otherwise look overdue and so stuck."""

from keylane.clock import SECOND
from keylane.journal.changes import Change
from keylane.journal.receipts import SLOT_NOTICE, slot_receipt
from keylane.messages.agents import AgentSummary
from keylane.operations.queries import apply, now, rows_of
from keylane.store.database import Database

VALID_FOR = 300 * SECOND


class SlotWaits:
    def __init__(self) -> None:
        self._renew_at: dict[tuple[str, str, int], int] = {}

    def report(self, db: Database, agents: list[AgentSummary]) -> None:
        """Only where every slot is taken: a ready run beside a free slot really is stuck."""
        full = [
            name
            for agent in agents
            if agent.waiting and agent.running >= agent.max_concurrent_runs
            for name in agent.names
        ]
        if not full:
            self._renew_at = {}
            return
        at = now(db)
        waiting = rows_of(db, "awaiting_slots", agents=full, before=at - SLOT_NOTICE)
        renew_at = {tuple(run): self._renew_at.get(run, at) for run in waiting}
        if due := [run for run, when in renew_at.items() if when <= at]:
            receipts = [slot_receipt(agent, run_id, at, at + VALID_FOR) for agent, run_id, _ in due]
            apply(db, Change("", outgoing=receipts))
        self._renew_at = renew_at | dict.fromkeys(due, at + VALID_FOR // 2)
