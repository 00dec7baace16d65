"""Ends the cancelled children that no worker will take up soon: queued, paused or quarantined."""

import threading
import time
from contextlib import suppress
from typing import Any

from keylane.errors import Conflict, NotFound
from keylane.operations import control
from keylane.operations.queries import OutOfDate, from_text, rows_of
from keylane.operations.runs import find
from keylane.store.database import Database

BATCH = 100
SECONDS_A_TURN = 5


def end_cancelled_children(db: Database, stop: threading.Event) -> None:
    after, until = "", time.monotonic() + SECONDS_A_TURN
    while rows_of(db, "settle_overdue_children") and time.monotonic() < until:
        stop.wait(0.01)
    rows_of(db, "renew_child_cancels")
    while not stop.is_set() and time.monotonic() < until:
        if not (rows := rows_of(db, "idle_cancelled_children", after=after, limit=BATCH)):
            return
        for row in rows:
            with suppress(Conflict, NotFound, OutOfDate):  # a later turn finds it as it is then
                _end(db, row.holder, from_text(row.cancel))
        after = rows[-1].id


def _end(db: Database, run_id: str, detail: dict[str, Any]) -> None:
    run = find(db, run_id)
    record, burst = run.record, run.record.admission.burst
    may_get_events = run.row.state == "held" and record.collects and burst and burst.restart
    if len(record.events) == 1 and not may_get_events:
        control.cancel_if_idle(db, run, detail)
