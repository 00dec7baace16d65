"""Signals that nobody took in time. The scheduler makes one dead letter of each."""

import threading
from typing import Any

import msgspec

from keylane.journal.changes import Outgoing
from keylane.messages.commands import Expire
from keylane.operations.queries import now, rows_of
from keylane.operations.signals.storing import stored_signal
from keylane.store.database import Database
from keylane.store.outbox import outbox_record


def expire_signals(db: Database, stop: threading.Event) -> None:
    while not stop.is_set() and (due := rows_of(db, "due_key_signals")):
        at = now(db)
        parcels = [outbox_record([expiry_of(row, at)]) for row in due]
        ids, tokens = [row.id for row in due], [row.token for row in due]
        if not rows_of(db, "expire_key_signals", ids=ids, tokens=tokens, parcels=parcels)[0][0]:
            return


def expiry_of(row: Any, at: int) -> Outgoing:
    command = Expire(signal=stored_signal(row.body, row.decision), at=at, in_doubt=row.in_doubt)
    return "commands", command.signal.event.lane.encode(), msgspec.json.encode(command)
