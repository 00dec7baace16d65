"""Actions on many runs."""

from typing import Annotated, Literal

from fastapi import Query
from msgspec import structs
from pydantic import AwareDatetime, Field

from keylane.errors import UsageError
from keylane.messages.api import Page
from keylane.messages.bulk import AgentRetry, BulkAction, BulkStep
from keylane.messages.run_change import BulkChange, RefusedRun
from keylane.operations import control
from keylane.operations.bulk import applying, by_agent, previews
from keylane.operations.finding.filters import typed_filter
from keylane.operations.standing.outcomes import await_outcomes
from keylane.store.database import Database
from keylane.web.api.run import Migration
from keylane.web.api.runs import Filters
from keylane.web.api.shapes import MAX_ITEMS, Numbered, Strict
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores, Who

router = Router(tags=["Runs"], dependencies=OPERATOR_ONLY)


class Wanted(Filters):
    action: Literal["retry", "cancel", "acknowledge"]
    force: Annotated[bool, Field(description="For a cancel: skip workflows' handlers.")] = False


class Since(Strict):
    since: AwareDatetime


@router.post("/bulk")
def preview_bulk_action(db: Database, asked: Wanted) -> BulkAction:
    """Count the runs that a filter finds and an action applies to. It changes none of them."""
    if asked.force and asked.action != "cancel":
        raise UsageError("Only a cancel can be forced.")
    wanted = typed_filter(asked.model_dump(include=set(Filters.model_fields)), to_act=True)
    return previews.preview(db, wanted, "force_cancel" if asked.force else asked.action)


@router.post("/bulk/{bulk_id}/apply")
def apply_bulk_action(db: Database, who: Who, bulk_id: str) -> BulkStep:
    """Act on up to 1,000 of the runs that the preview counted. Repeat it while `more` is true."""
    return applying.apply_step(db, bulk_id, who.name)


@router.get("/bulk/{bulk_id}")
def show_bulk_action(db: Database, bulk_id: str) -> BulkAction:
    """A preview, and how far its action has come. It is kept for a day."""
    return previews.read(db, bulk_id)


@router.get("/bulk/{bulk_id}/refusals")
def show_bulk_refusals(
    db: Database, bulk_id: str, asked: Annotated[Numbered, Query()]
) -> Page[RefusedRun]:
    """The runs that the preview counted, but that were refused when their turn came."""
    return refusals_page(db, previews.read(db, bulk_id), asked.cursor, asked.limit)


def refusals_page(db: Database, action: BulkAction, after: int, limit: int) -> Page[RefusedRun]:
    found = previews.list_refusals(db, action.id, after, limit + 1)
    return page_of(list(found.values()), limit, lambda _: list(found)[limit - 1], action.refused)


@router.post("/agents/{agent}/quarantined/{choice}")
def decide_quarantined(
    stores: Stores, who: Who, agent: str, choice: control.Choice, how: Migration | None = None
) -> BulkChange:
    """Decide up to 1,000 of an agent's quarantined runs. `more` says that others are left.

    `migrate` also takes its runs that wait on other code than the active deployment's.
    """
    function = how.function if how and choice == "migrate" else None
    with stores.database() as db:
        done = by_agent.decide_quarantined(db, agent, choice, who.name, function, MAX_ITEMS)
    return structs.replace(done, items=await_outcomes(stores.database, choice, done.items))


@router.post("/agents/{agent}/retry")
def retry_failed(stores: Stores, who: Who, agent: str, asked: Since) -> AgentRetry:
    """Retry up to 1,000 runs that have failed since a time. `more` says that others are left."""
    with stores.database() as db:
        done = by_agent.retry_failed(db, agent, asked.since, who.name)
    return structs.replace(done, items=await_outcomes(stores.database, "retry", done.items))
