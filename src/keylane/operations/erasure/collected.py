"""Erasing a person from a run that has collected other people's events too.

A run that has started is erased whole, since its steps and its output are made of all its events.
One that has not keeps the others, or passes them on.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from keylane.errors import Conflict
from keylane.journal.collected import Sent, events_of
from keylane.journal.record import SalvagedRecord
from keylane.messages.dispatch import Append, Dismiss
from keylane.operations.erasure.naming import Naming
from keylane.operations.queries import rows_of
from keylane.operations.runs import journal_rows
from keylane.operations.strays import pass_on
from keylane.store.database import Database


class _Waiting(NamedTuple):
    appended: dict[int, Append]  # by the number of its row
    others: list[Sent]  # the events that it has by any other row


def take_out(db: Database, naming: Naming, spellings: frozenset[str], ids: list[str]) -> set[str]:
    """Part the person's events from other people's. Returns the runs that now have none of them."""

    def is_theirs(sent: Sent) -> bool:
        return not spellings.isdisjoint(naming.people_in(sent.payload, sent.event.has_decimal_at))

    waiting = rows_of(db, "waiting_collectors", ids=ids) if naming.subject else []
    return {id for (id,) in waiting if _part(db, id, is_theirs)}


def _part(db: Database, run_id: str, is_theirs: Callable[[Sent], bool]) -> bool:
    with db.transaction():
        if not (run := _locked(db, run_id)):
            return False
        theirs = {n for n, row in run.appended.items() if any(map(is_theirs, events_of([row])))}
        stays = not any(map(is_theirs, run.others))
        rest = {n: row for n, row in run.appended.items() if n not in theirs}
        if rest and not stays:
            pass_on(db, run_id, events_of(rest.values()))
        rows_of(db, "delete_appended", run_id=run_id, numbers=[*theirs, *(() if stays else rest)])
        return stays


def _locked(db: Database, run_id: str) -> _Waiting | None:
    """None if it has started. Otherwise it cannot until the transaction ends."""
    if rows_of(db, "lock_waiting_run", run_id=run_id):
        with suppress(Conflict):  # this version cannot read its record
            numbers, bodies = zip(*rows_of(db, "read_numbered_journal", run_id=run_id), strict=True)
            rows = dict(zip(numbers, journal_rows(run_id, bodies), strict=True))
            appended = {n: row for n, row in rows.items() if isinstance(row, Append)}
            without = SalvagedRecord([row for n, row in rows.items() if n not in appended])
            return _Waiting(appended, without.events)
    return None


def follow_events(db: Database, ids: list[str]) -> None:
    """Before these runs are removed: an event that was on its way may have been collected since."""
    for (body,) in rows_of(db, "collected_dismissals", ids=ids):
        dismiss = msgspec.json.decode(body, type=Dismiss)
        links = {"run_id": dismiss.context["collected_into"], "event": dismiss.run_id}
        with db.transaction():
            if run := _locked(db, links["run_id"]):
                own = [n for n, row in run.appended.items() if row.event.run_id == dismiss.run_id]
                rows_of(db, "delete_appended", run_id=links["run_id"], numbers=own)
            else:
                rows_of(db, "erase_collector", **links)
