"""Stores a decision together with its linked run. Housekeeping does so for those that expire."""

import threading
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import structs

from keylane import metrics
from keylane.errors import Conflict, NotFound
from keylane.ids import new_run_id
from keylane.journal.changes import as_text
from keylane.journal.entries import EXPIRED, Decision
from keylane.messages.agents import AgentSummary
from keylane.operations.approvals.linking import closing_receipt, linked_submit
from keylane.operations.decisions import decision_detail
from keylane.operations.queries import OutOfDate, act, now, rows_of
from keylane.operations.runs import find
from keylane.store.database import Database, scalar
from keylane.store.outbox import outbox_record
from keylane.store.sql import SQL
from keylane.streams import clients

BATCH = 200


def follow(db: Database, wait: Any, decision: Decision, at: int) -> str | None:
    """Returns the linked run. A withdrawal has none."""
    records, linked = [closing_receipt(wait, at)], None
    if decision.outcome != "withdrawn":
        if rows_of(db, "erased_among", ids=[wait.run_id]):
            raise Conflict("The approval's run is being erased.")
        first, linked = find(db, wait.run_id).record, new_run_id()
        submit = linked_submit(first, wait.token, decision, linked, at)
        # A restore may have forgotten an earlier decision, and the call that followed it.
        if (restored_at := scalar(db, SQL["last_restore"])) and wait.opened_at <= restored_at:
            event = structs.replace(submit.event, restored_at=restored_at)
            submit = structs.replace(submit, event=event)
        records.append(("commands", submit.event.lane.encode(), msgspec.json.encode(submit)))
    detail = decision_detail(wait, decision) | {"linked_run": linked}
    act(
        db,
        "follow_approval",
        token=wait.token,
        seen=wait.decision,
        decision=as_text(decision),
        action=decision.outcome,
        detail=as_text({name: value for name, value in detail.items() if value}),
        linked=linked,
        record=outbox_record(records),
    )
    return linked


def follow_due(db: Database, stop: threading.Event) -> None:
    """Those that have expired, and those that a cancel or an older node has decided."""
    after = ""
    while waits := rows_of(db, "unfollowed_approvals", after=after, limit=BATCH):
        for wait in waits:
            if stop.is_set():
                return
            decision = msgspec.json.decode(wait.decision, type=Decision) if wait.decision else None
            try:
                with suppress(OutOfDate):
                    follow(db, wait, decision or EXPIRED, now(db))
            except (Conflict, NotFound) as error:
                clients.problems.report("approval", "a linked run is delayed", cause=str(error))
        after = waits[-1].token


def count_open(db: Database, agents: list[AgentSummary]) -> None:
    counts = dict(rows_of(db, "count_open_approvals"))
    for agent in agents:
        found = sum(counts.get(name, 0) for name in agent.names)
        metrics.OPEN_APPROVALS.labels(agent.agent_name).set(found)
