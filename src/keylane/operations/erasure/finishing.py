"""Carries out the erasures that have begun. It needs no key, so housekeeping does it too."""

import threading
from contextlib import suppress

import msgspec
from msgspec import Raw

from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound
from keylane.journal.builders import ReceiptBuilder
from keylane.journal.changes import as_text
from keylane.journal.values import decode
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.messages.receipts import Status
from keylane.operations import control
from keylane.operations.erasure.collected import follow_events
from keylane.operations.erasure.doubts import keep_doubts_of_runs
from keylane.operations.erasure.sessions import leave_sessions, parts_of
from keylane.operations.erasure.summaries import erase_summaries
from keylane.operations.queries import now, rows_of
from keylane.operations.strays import give_back_unerased, pass_on_unerased
from keylane.store.database import Database
from keylane.store.outbox import outbox_record
from keylane.store.sql import SQL

BATCH = 200


def finish(db: Database, artifacts: Artifacts, stop: threading.Event | None = None) -> None:
    """Cancel the runs that are open, and remove those that have ended."""
    stop, after = stop or threading.Event(), ""
    while not stop.is_set() and (
        runs := rows_of(db, "erased_runs_to_cancel", after=after, limit=BATCH)
    ):
        # First, so that a sender who waits never finds its event's run cancelled.
        give_back_unerased(db, [each.run_id for each in runs])
        for run_id, by, force in runs:
            with suppress(Conflict, NotFound):  # it has just ended, or a write is still going on
                control.cancel(db, run_id, by, force)
        after = runs[-1].run_id
    while not stop.is_set() and (runs := rows_of(db, "erased_runs_to_remove", limit=BATCH)):
        ids, at = [each.run_id for each in runs], now(db)
        # The journals go last: if this is cut off, they still say what is left to do.
        rows_of(db, "erase_children", ids=ids)
        follow_events(db, ids)
        give_back_unerased(db, ids)
        pass_on_unerased(db, ids)
        keep_doubts_of_runs(db, artifacts, ids)
        leave_sessions(db, parts_of(db, ids))
        artifacts.delete_runs(ids)
        receipts = [
            ReceiptBuilder(agent, run_id).send(Status, at, status=status, erased=True)
            for run_id, agent, status in runs
        ]
        places = _places(db, ids)
        admissions = [places.get(id) for id in ids]
        rows_of(
            db, "remove_erased", ids=ids, admissions=admissions, receipts=outbox_record(receipts)
        )
    erase_summaries(db, artifacts, stop)


def _places(db: Database, ids: list[str]) -> dict[str, str]:
    """Admissions that say only where and when their events were read."""
    places = {}
    with db.cursor() as cursor:
        asked = {"ids": ids, "text": "", "number": False}
        for (body,) in cursor.stream(SQL["admissions_like"], asked):
            with suppress(msgspec.DecodeError):
                whole = msgspec.json.decode(body, type=Admit)
                places[whole.event.run_id] = as_text(_without_content(whole))
    return places


def _without_content(admission: Admit) -> Admit:
    old, kafka = admission.event, decode(admission.payload).get("_kafka") or {}
    event = Event(
        run_id=old.run_id,
        agent=old.agent,
        lane="",
        at=old.at,
        source=old.source,
        retry_of=old.retry_of,
    )
    return Admit(
        event=event,
        payload=Raw(msgspec.json.encode({"_kafka": {"timestamp": kafka.get("timestamp")}})),
        seq=0,
        state="ready",
        at=admission.at,
    )


def sweep_erased(db: Database, artifacts: Artifacts, before: int) -> None:
    """Clear what was written for erased runs since, and forget those that Kafka no longer has."""
    if ids := [id for (id,) in rows_of(db, "erased_runs_written_again")]:
        artifacts.delete_runs(ids)
        rows_of(db, "clear_runs", ids=ids)
    rows_of(db, "forget_settled_doubts")
    rows_of(db, "forget_erased_runs", before=before)
