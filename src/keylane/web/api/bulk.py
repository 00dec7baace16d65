"""Actions on many runs."""

from pydantic import AwareDatetime

from keylane.messages.run_change import BulkChange
from keylane.operations import control
from keylane.operations.bulk import by_agent
from keylane.store.database import Database
from keylane.web.api.run import Migration
from keylane.web.api.shapes import MAX_ITEMS, Strict
from keylane.web.routing import OPERATOR_ONLY, Router, Who

router = Router(tags=["Runs"], dependencies=OPERATOR_ONLY)


class Since(Strict):
    since: AwareDatetime


@router.post("/agents/{agent}/quarantined/{choice}")
def decide_quarantined(
    db: Database, who: Who, agent: str, choice: control.Choice, how: Migration | None = None
) -> BulkChange:
    """Decide up to 1,000 of an agent's quarantined runs. `more` says that others are left.

    `migrate` also takes its runs that wait on other code than the active deployment's.
    """
    function = how.function if how and choice == "migrate" else None
    return by_agent.decide_quarantined(db, agent, choice, who.name, function, MAX_ITEMS)


@router.post("/agents/{agent}/retry")
def retry_failed(db: Database, who: Who, agent: str, asked: Since) -> BulkChange:
    """Retry up to 1,000 runs that have failed since a time. `more` says that others are left."""
    return by_agent.retry_failed(db, agent, asked.since, who.name, MAX_ITEMS)
