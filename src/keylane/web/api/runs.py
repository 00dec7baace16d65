"""Lists of runs."""

from typing import Annotated

from fastapi import Query

from keylane.messages.api import Page
from keylane.messages.runs import ListedStatus, QuarantinedRun, RunSummary
from keylane.operations import control, runs
from keylane.store.database import Database
from keylane.web.api.shapes import OfAgent
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(tags=["Runs"], dependencies=OPERATOR_ONLY)


class RunFilter(OfAgent):
    status: ListedStatus | None = None
    key: str | None = None


@router.get("/runs")
def list_runs(db: Database, asked: Annotated[RunFilter, Query()]) -> Page[RunSummary]:
    """Newest first."""
    filters = asked.model_dump(include={"agent", "status", "key"})
    found = runs.list_runs(db, **filters, before=asked.cursor, limit=asked.limit + 1)
    return page_of(found, asked.limit, "run_id")


@router.get("/quarantined")
def list_quarantined(db: Database, asked: Annotated[OfAgent, Query()]) -> Page[QuarantinedRun]:
    """Quarantined runs with what changed, newest first."""
    found = control.list_quarantined(
        db, agent=asked.agent, before=asked.cursor, limit=asked.limit + 1
    )
    return page_of(found, asked.limit, "run_id")
