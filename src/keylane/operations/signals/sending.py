"""Sending a signal to a key. It goes through Kafka, behind the events that were sent before it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from keylane import clock
from keylane.errors import NotFound, UsageError
from keylane.lanes.signals import DEFAULT_KEEP_FOR
from keylane.messages.commands import shown_key
from keylane.messages.waits import KeySignal
from keylane.operations import decisions
from keylane.operations.events import Sender
from keylane.operations.queries import from_text, rows_of
from keylane.operations.recipients import recipients
from keylane.operations.signals.listing import find_signals
from keylane.store.database import Database
from keylane.store.renames import read_names

ARRIVAL_SECONDS = 5


def require_keyed(db: Database, agent: str) -> None:
    """As it is deployed. If nothing is, the router will judge."""
    try:
        recipients(db).check(agent)
    except UsageError as error:
        raise NotFound(str(error)) from None
    names = agent, *read_names(db).others(agent)
    known = [row.definition for row in rows_of(db, "latest_definitions") if row.agent in names]
    if known and not from_text(known[-1]).get("concurrency"):
        raise UsageError(
            f"The agent {agent} has no `concurrency.key`, so none of its runs holds a key. "
            "Signal a run by its id."
        )


def signal_key(
    sender: Sender,
    agent: str,
    key: str,
    name: str,
    value: bytes | None,
    by: str,
    *,
    keep_for: float = DEFAULT_KEEP_FOR,
    event_id: str | None = None,
) -> KeySignal:
    """`value` is JSON. It returns once Kafka has the signal."""
    address = decisions.checked_address(name, key, keep_for, by)
    text = b"null" if value is None else decisions.checked_value(value)
    signal_id = sender.signal(agent, address, text, event_id)
    return KeySignal(
        signal_id=signal_id,
        agent_name=agent,
        key=shown_key(key),
        name=name,
        state="sent",
        by=by,
        sent_at=clock.to_datetime(clock.now()),
    )


def once_stored(
    database: Callable[[], AbstractContextManager[Database]], sent: KeySignal
) -> KeySignal:
    """What became of it, if that is known soon. Of a duplicate, what became of the first."""
    deadline = time.monotonic() + ARRIVAL_SECONDS
    while True:
        with database() as db:
            found = find_signals(db, [sent.signal_id])
        if found or time.monotonic() > deadline:
            return found.get(sent.signal_id, sent)
        time.sleep(0.05)
