"""Events that were collected into a run which will never start. They go on to another.

The scheduler adds to a held run until it hears of its end, so an event can come too late for a
cancel or an erasure to have meant it.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import structs

from keylane.errors import Conflict, NotFound
from keylane.ids import new_run_id
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import Outgoing
from keylane.journal.collected import Sent, events_of, packed
from keylane.messages.commands import Event, Submit
from keylane.messages.dispatch import Dismiss, Dispatch
from keylane.messages.receipts import Status
from keylane.operations import control
from keylane.operations.queries import now, rows_of
from keylane.operations.runs import find, journal_rows
from keylane.store.database import Database
from keylane.store.outbox import outbox_record


def collected_in(decisions: Iterable[Dispatch]) -> dict[str, list[str]]:
    """The ids of the events that these decisions add to each run."""
    collected = defaultdict(list)
    for each in decisions:
        if isinstance(each, Dismiss) and (into := each.context.get("collected_into")):
            collected[into].append(each.run_id)
    return collected


def pass_on_late(db: Database, collected: dict[str, list[str]]) -> None:
    """Call it in the transaction that stores them, when only a cancel can have ended their run."""
    for (run_id,) in rows_of(db, "runs_not_open", ids=list(collected)) if collected else ():
        _take_and_pass_on(db, run_id, collected[run_id])


def pass_on_unerased(db: Database, ids: list[str]) -> None:
    """Before these runs are removed: those that their erasure kept from starting."""
    for (run_id,) in rows_of(db, "collectors_cancelled_by_erasure", ids=ids):
        with suppress(Conflict), db.transaction():  # this version cannot read its record
            _take_and_pass_on(db, run_id, None)


def _take_and_pass_on(db: Database, run_id: str, only: list[str] | None) -> None:
    taken = rows_of(db, "take_appended", run_id=run_id, only=only)
    if events := events_of(journal_rows(run_id, (row.body for row in taken))):
        pass_on(db, run_id, events)


def pass_on(db: Database, run_id: str, events: list[Sent]) -> None:
    """To a new run, at the end of their lane."""
    heir = new_run_id()
    event, payload = packed(structs.replace(events[0].event, run_id=heir, at=now(db)), events)
    submit = Submit(v=2, event=event, payload=payload, event_id=heir)
    command: Outgoing = "commands", event.lane.encode(), msgspec.json.encode(submit)
    record = outbox_record([command, *(_continued(it.event, heir, event.at) for it in events)])
    ids = [each.event.run_id for each in events]
    rows_of(db, "pass_events_on", ids=ids, run_id=run_id, heir=heir, record=record)


def give_back_unerased(db: Database, ids: list[str]) -> None:
    """An erasure keeps these runs from starting. One that made way for them gets its events again.

    That is a retry, so it repeats none of its writes.
    """
    for run_id, by in rows_of(db, "kept_from_starting_by_erasure", ids=ids):
        with suppress(Conflict, NotFound), db.transaction():
            _give_back(db, run_id, by)


def _give_back(db: Database, successor: str, by: str) -> None:
    for (run_id,) in rows_of(db, "run_restarted_by", run_id=successor):
        record = find(db, run_id).record
        parts = [
            *(it.event.run_id for it in record.events),
            *(it.run_id for it in record.interrupted),
        ]
        if rows_of(db, "any_erased", ids=[run_id, *parts]):
            if not record.started_at:
                _give_back(db, run_id, by)
        elif record.collects:
            heir = control.resume_restarted(db, run_id, by).run_id
            receipt = outbox_record([_continued(record.event, heir, now(db))])
            links = {"run_id": run_id, "successor": successor, "heir": heir}
            rows_of(db, "replace_successor", **links, record=receipt)


def _continued(event: Event, heir: str, at: int) -> Outgoing:
    receipts = ReceiptBuilder(event.agent, event.run_id)
    return receipts.send(Status, at, status="cancelled", continued_in=heir)
