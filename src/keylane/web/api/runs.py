"""Lists of runs."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from keylane.messages.api import Page
from keylane.messages.runs import (
    ChildStatus,
    ChildSummary,
    FailureGroup,
    ListedStatus,
    QuarantinedRun,
    RunSummary,
    TenantCost,
)
from keylane.operations import control, runs
from keylane.operations.finding import children, counts
from keylane.operations.finding.filters import names_of, typed_filter
from keylane.operations.finding.matching import Matching
from keylane.store.database import Database
from keylane.web.api.shapes import Numbered, OfAgent, Paged, Strict
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(tags=["Runs"], dependencies=OPERATOR_ONLY)

_TIME = "a time such as 2026-01-15T12:00:00Z, or an age such as 2h."


class Filters(Strict):
    agent: str | None = None
    status: ListedStatus | None = None
    key: str | None = None
    tenant: str | None = None
    parent: Annotated[str | None, Field(description="The run that asked for it.")] = None
    error: Annotated[str | None, Field(description="Text anywhere in the error.")] = None
    cause: Annotated[str | None, Field(description="As `GET /failures` gives it.")] = None
    deployment: Annotated[
        str | None, Field(description="The last one that ran it: its id, or the start of that.")
    ] = None
    since: Annotated[str | None, Field(description=f"Created at or after {_TIME}")] = None
    until: Annotated[str | None, Field(description=f"Created before {_TIME}")] = None
    unresolved: Annotated[
        bool,
        Field(description="Failed or in need of a person, and neither resolved nor acknowledged."),
    ] = False


class ListedRuns(Filters, Paged):
    pass


class ListedChildren(Paged):
    status: ChildStatus | None = None


class ListedFailures(Numbered):
    agent: str | None = None
    tenant: str | None = None


class ListedCosts(ListedFailures):
    since: Annotated[str | None, Field(description=f"Ended at or after {_TIME}")] = None
    until: Annotated[str | None, Field(description=f"Ended before {_TIME}")] = None


class ListedQuarantined(OfAgent):
    tenant: str | None = None


@router.get("/runs")
def list_runs(db: Database, asked: Annotated[ListedRuns, Query()]) -> Page[RunSummary]:
    """Newest first."""
    wanted = typed_filter(asked.model_dump(include=set(Filters.model_fields)))
    found, total = Matching(db, wanted).page(asked.limit, asked.cursor)
    return page_of(found, asked.limit, "run_id", total)


@router.get("/runs/{run_id}/children")
def show_children(
    db: Database, run_id: str, asked: Annotated[ListedChildren, Query()]
) -> Page[ChildSummary]:
    """Oldest first, with those that are delayed, on their way or refused."""
    parent = runs.find(db, run_id).run_id
    counts = children.count_children(db, parent)
    return children_page(db, parent, counts, asked.status, asked.cursor, asked.limit)


def children_page(
    db: Database,
    parent: str,
    counts: dict[ChildStatus, int],
    status: ChildStatus | None,
    cursor: str | None,
    limit: int,
) -> Page[ChildSummary]:
    total = counts.get(status, 0) if status else sum(counts.values())
    found = children.list_children(db, parent, status=status, after=cursor, limit=limit + 1)
    return page_of(found, limit, "run_id", total)


@router.get("/failures")
def list_failures(db: Database, asked: Annotated[ListedFailures, Query()]) -> Page[FailureGroup]:
    """Unresolved failures by agent and cause, the largest group first."""
    found = counts.list_failures(
        db, agent=asked.agent, tenant=asked.tenant, offset=asked.cursor, limit=asked.limit + 1
    )
    return page_of(found.groups, asked.limit, lambda _: asked.cursor + asked.limit, found.total)


@router.get("/costs")
def list_costs(db: Database, asked: Annotated[ListedCosts, Query()]) -> Page[TenantCost]:
    """The tokens and the cost of ended runs by tenant, the dearest first."""
    wanted = typed_filter(asked.model_dump(exclude={"cursor", "limit"}))
    found, total = counts.list_costs(db, wanted, offset=asked.cursor, limit=asked.limit + 1)
    return page_of(found, asked.limit, lambda _: asked.cursor + asked.limit, total)


@router.get("/quarantined")
def list_quarantined(
    db: Database, asked: Annotated[ListedQuarantined, Query()]
) -> Page[QuarantinedRun]:
    """Quarantined runs with what changed, newest first."""
    agent = names_of(db, asked.agent)[0] if asked.agent else None
    found = control.list_quarantined(
        db, agent=agent, tenant=asked.tenant, before=asked.cursor, limit=asked.limit + 1
    )
    total = counts.count_quarantined(db, agent, tenant=asked.tenant)
    return page_of(found, asked.limit, "run_id", total)
