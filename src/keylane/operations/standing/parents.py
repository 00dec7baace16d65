"""Open children: how many there are, and which keep a parent waiting because they cannot start.

A run that has not started is `queued` to health, and one that never arrived has no verdict at all.
So the aggregator cannot tell their parents, and housekeeping does.
"""

from keylane import metrics
from keylane.clock import SECOND
from keylane.ids import first_id_at
from keylane.journal.builders import ReceiptBuilder
from keylane.messages.receipts import CHILD_OWNER, UNSTARTED_WAIT, Wait
from keylane.messages.verdicts import NO_WORKER
from keylane.operations.queries import now, rows_of
from keylane.store.database import Database
from keylane.store.outbox import outbox_record

ARRIVAL_TIME = 300 * SECOND


class OpenChildren:
    """Every process measures them. One reports, after each measurement."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease = round(lease_seconds * SECOND)
        self._labels: set[tuple[str, str]] = set()
        self._measured = False

    def measure(self, db: Database) -> None:
        counts = {(agent, state): n for agent, state, n in rows_of(db, "count_open_children")}
        self._labels |= counts.keys()
        for labels in self._labels:
            metrics.OPEN_CHILDREN.labels(*labels).set(counts.get(labels, 0))
        self._measured = True

    def report(self, db: Database) -> None:
        if self._measured:
            self._measured = False
            report_held_parents(db, self._lease)


def report_held_parents(db: Database, lease: int) -> None:
    """What health was told is stored with the receipt, so another process can take it back."""
    at = now(db)
    # A lease later than for started runs, since after an outage every lease looks expired.
    deserted = [name for name, _ in rows_of(db, "deserted_agents", at=at - lease, lease=lease)]
    terms = {"no_worker": NO_WORKER, "sent_before": first_id_at(at - ARRIVAL_TIME)}
    changes = rows_of(db, "changes_of_held_parents", deserted=deserted, **terms)
    if not changes:
        return
    receipts = [
        ReceiptBuilder(agent, run_id).send(
            Wait,
            at,
            wait_id=UNSTARTED_WAIT,
            state="open" if trouble else "closed",
            owner=CHILD_OWNER + child,
            trouble=trouble or "",
        )
        for run_id, agent, child, trouble in changes
        if agent  # or the parent has ended
    ]
    ids, _, children, troubles = map(list, zip(*changes, strict=True))
    record = outbox_record(receipts)
    rows_of(db, "report_held_parents", ids=ids, children=children, troubles=troubles, record=record)
