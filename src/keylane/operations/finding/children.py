"""A run's children, as the commands, the API and its page show them."""

from keylane.messages.runs import ChildStatus, ChildSummary
from keylane.operations.queries import rows_of, structs_of
from keylane.store.database import Database


def count_children(db: Database, parent: str) -> dict[ChildStatus, int]:
    return dict(rows_of(db, "count_children", parent=parent))


def list_children(
    db: Database,
    parent: str,
    *,
    status: ChildStatus | None = None,
    after: str | None = None,
    limit: int = 100,
) -> list[ChildSummary]:
    """In the order in which they are sent. `after` is the last one's id."""
    asked = {"parent": parent, "status": status, "after": after or "", "limit": limit}
    return structs_of(db, ChildSummary, "list_children", **asked)
