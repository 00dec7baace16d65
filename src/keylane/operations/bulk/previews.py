"""A preview counts the runs that an action applies to, and keeps their ids for the action."""

import secrets
from typing import Any

from msgspec import structs

from keylane.clock import SECOND
from keylane.errors import NotFound, UsageError
from keylane.messages.bulk import BulkAction, Preview
from keylane.messages.run_change import RefusedRun
from keylane.operations.bulk.reasons import BulkName, outcome_of, preview_of
from keylane.operations.finding.filters import RunFilter
from keylane.operations.finding.matching import Matching
from keylane.operations.queries import from_text, rows_of
from keylane.store.database import Database

LIFE = 86400 * SECOND


def dry_run(db: Database, wanted: RunFilter, action: BulkName) -> Preview:
    """The counts alone. Nothing is stored."""
    counts = rows_of(db, "count_considered_runs", **_arguments(db, wanted, action))
    return preview_of(action, dict(counts))


def preview(db: Database, wanted: RunFilter, action: BulkName) -> BulkAction:
    arguments = _arguments(db, wanted, action)
    forget(db)
    [row] = rows_of(db, "preview_bulk_action", id=secrets.token_hex(16), **arguments)
    return as_action(row)


def read(db: Database, id: str) -> BulkAction:
    if not (rows := rows_of(db, "read_bulk_action", id=id, life=LIFE)):
        raise NotFound("There is no preview with that id. One lasts a day: preview it again.")
    return as_action(rows[0])


def list_refusals(db: Database, id: str, after: int, limit: int) -> dict[int, RefusedRun]:
    """By their place in the action."""
    rows = rows_of(db, "list_bulk_refusals", id=id, after=after, limit=limit)
    return {row.place: RefusedRun(row.run_id, from_text(row.refusal)) for row in rows}


def forget(db: Database, id: str | None = None) -> None:
    """That one, and those that have expired."""
    rows_of(db, "delete_bulk_actions", id=id, life=LIFE)


def as_action(row: Any) -> BulkAction:
    counted = preview_of(row.action, from_text(row.counts))
    fields, taken = structs.asdict(counted), row.done + row.refused
    if taken:
        fields["message"] = outcome_of(row.action, counted.applies, row.done, row.refused)
    more = taken < counted.applies
    return BulkAction(**fields, id=row.id, done=row.done, refused=row.refused, more=more)


def _arguments(db: Database, wanted: RunFilter, action: BulkName) -> dict[str, Any]:
    if wanted == RunFilter():
        raise UsageError("Give a filter: an action on every run is never meant.")
    arguments = Matching(db, wanted).arguments(limit=None) | {"action": action}
    # Of an agent's runs, a migration looks at those that are quarantined or wait on other code.
    if outdated := action == "migrate" and wanted.ids is None:
        arguments |= {"shelf_deployments": [], "shelf_agents": [], "shelf_statuses": []}
    return arguments | {"outdated": outdated}
