"""Keeps each child to one run, and no parent waiting for a child that neither store has."""

from collections.abc import Collection, Iterable

import msgspec

from keylane.journal.changes import as_text
from keylane.messages.commands import Event, Submit
from keylane.operations.queries import rows_of
from keylane.store.database import Database


def children_in_transit(db: Database) -> list[Submit]:
    """Their commands may have been lost with a topic."""
    rows = rows_of(db, "children_in_transit")
    return [msgspec.json.decode(row.submit, type=Submit) for row in rows]


def note_children(db: Database, admitted: Iterable[Event]) -> None:
    """A restored parent asks again for those that it has forgotten, and then joins them."""
    children = [
        {"id": parent.link, "parent": parent.run_id, "root": parent.root, "at": event.at}
        | {"run_id": event.run_id, "agent": event.agent, "lane": event.lane}
        | {"tenant": None if event.tenant is None else as_text(event.tenant)}
        for event in admitted
        if (parent := event.parent)
    ]
    if children:
        rows_of(db, "recover_children", children=as_text(children))


def settle_children(db: Database, ended: Collection[str]) -> None:
    """Once every run is admitted. Kafka has the results of those that have `ended`."""
    holders = [holder for (holder,) in rows_of(db, "unanswered_children") if holder in ended]
    rows_of(db, "settle_recovered_children", ended=holders)
