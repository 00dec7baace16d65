"""Schedules."""

from typing import Annotated

from fastapi import Query

from keylane.messages.api import Page
from keylane.operations.schedules import listing
from keylane.operations.schedules.listing import ScheduleSummary
from keylane.store.database import Database
from keylane.web.api.shapes import Paged
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router

router = Router(tags=["Connectors"], dependencies=OPERATOR_ONLY)


@router.get("/schedules")
def list_schedules(db: Database, asked: Annotated[Paged, Query()]) -> Page[ScheduleSummary]:
    """The deployed connectors of `type: cron`, with their last and next ticks, by name."""
    every = listing.list_schedules(db)
    found = [each for each in every if each.name > (asked.cursor or "")]
    return page_of(found, asked.limit, "name", len(every))
