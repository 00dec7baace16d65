"""Unresolved failures by agent and cause, and the number of quarantined runs."""

from typing import NamedTuple

from keylane.messages.api import MAX_TOTAL
from keylane.messages.runs import FailureGroup
from keylane.operations.finding.filters import names_of
from keylane.operations.queries import as_struct, rows_of
from keylane.store.database import Database


class Failures(NamedTuple):
    groups: list[FailureGroup]  # those that were asked for, the largest first
    total: int  # of the groups
    runs: int  # in all of them


def list_failures(
    db: Database, *, agent: str | None = None, offset: int = 0, limit: int | None = 100
) -> Failures:
    agents = names_of(db, agent) if agent and agent.strip() else None
    rows = rows_of(db, "list_failures", agents=agents, offset=offset, limit=limit)
    groups = [as_struct(FailureGroup, row) for row in rows if row.run_id]
    return Failures(groups, rows[0].groups, rows[0].failures)


def count_quarantined(db: Database, agent: str | None = None, most: int = MAX_TOTAL + 1) -> int:
    return int(rows_of(db, "count_quarantined", agent=agent, limit=most)[0][0])
