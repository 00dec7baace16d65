"""Unresolved failures by agent and cause, costs by tenant, and the number of quarantined runs."""

from typing import NamedTuple

from keylane.clock import from_datetime
from keylane.messages.api import MAX_TOTAL
from keylane.messages.runs import FailureGroup, TenantCost
from keylane.operations.finding.filters import RunFilter, names_of, stored_tenant
from keylane.operations.queries import as_struct, rows_of
from keylane.store.database import Database


class Failures(NamedTuple):
    groups: list[FailureGroup]  # those that were asked for, the largest first
    total: int  # of the groups
    runs: int  # in all of them


def list_failures(
    db: Database,
    *,
    agent: str | None = None,
    tenant: str | None = None,
    offset: int = 0,
    limit: int | None = 100,
) -> Failures:
    agents = names_of(db, agent) if agent and agent.strip() else None
    tenant = stored_tenant(db, tenant)
    rows = rows_of(db, "list_failures", agents=agents, tenant=tenant, offset=offset, limit=limit)
    groups = [as_struct(FailureGroup, row) for row in rows if row.run_id]
    return Failures(groups, rows[0].groups, rows[0].failures)


def list_costs(
    db: Database, wanted: RunFilter, *, offset: int = 0, limit: int | None = 100
) -> tuple[list[TenantCost], int]:
    """The dearest first, and how many there are. `since` and `until` are of the runs' ends."""
    rows = rows_of(
        db,
        "list_costs",
        agents=None if wanted.agent is None else names_of(db, wanted.agent),
        tenant=stored_tenant(db, wanted.tenant),
        since=from_datetime(wanted.since) if wanted.since else 0,
        until=from_datetime(wanted.until) if wanted.until else 2**62,
        offset=offset,
        limit=limit,
    )
    return [as_struct(TenantCost, row) for row in rows if row.runs], rows[0].tenants


def count_quarantined(
    db: Database, agent: str | None = None, most: int = MAX_TOTAL + 1, tenant: str | None = None
) -> int:
    tenant = stored_tenant(db, tenant)
    return int(rows_of(db, "count_quarantined", agent=agent, tenant=tenant, limit=most)[0][0])
