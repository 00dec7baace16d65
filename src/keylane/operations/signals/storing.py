"""A signal's row: writing it as the signal arrives, and reading the signal back."""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec import structs

from keylane.clock import SECOND
from keylane.journal.changes import as_text
from keylane.journal.entries import NULL, Decision, Stored
from keylane.lanes.event_ids import remembered_until
from keylane.messages.commands import Signal
from keylane.messages.dispatch import Dispatch
from keylane.operations.queries import rows_of
from keylane.store.database import Database


def keep_signals(
    db: Database, decisions: Iterable[Dispatch], forgotten: Mapping[str, int] | None = None
) -> None:
    """Store the signals among these, before their position moves. It is safe to repeat.

    A recovery gives the lanes with runs whose steps were `forgotten`, and when the last ended.
    """
    if signals := [each for each in decisions if isinstance(each, Signal)]:
        arrived = as_text([_row(each, forgotten) for each in signals])
        decided = [as_text(decision_of(each)) for each in signals]
        rows_of(db, "keep_key_signals", arrived=arrived, decisions=decided)


def decision_of(signal: Signal) -> Decision:
    value = Stored(signal.value, signal=signal.event.run_id)
    return Decision(v=2, outcome="signalled", by=signal.by, at=signal.event.at, value=value)


def _row(signal: Signal, forgotten: Mapping[str, int] | None) -> dict[str, object]:
    event, keep_for = signal.event, int(signal.keep_for * SECOND)
    in_doubt = forgotten is not None and event.at <= forgotten.get(event.lane, -1)
    return {
        "id": event.run_id,
        "agent": event.agent,
        "lane": event.lane,
        "name": signal.name,
        "at": event.at,
        "keep_for": keep_for,
        # Its time runs from now, unless it may have run out once already.
        "expires_at": None if forgotten is None else event.at + (0 if in_doubt else keep_for),
        "in_doubt": in_doubt,
        "source": source_of(signal),
        "event_id": signal.event_id,
        "seen_until": remembered_until(signal) if signal.event_id else None,
        "sender": signal.by,
        "body": as_text(structs.replace(signal, value=NULL)),
    }


def source_of(signal: Signal) -> str | None:
    """With the timestamp, because a topic that was created again reuses offsets."""
    if not (source := signal.event.source):
        return None
    return as_text([source.topic, source.partition, source.offset, signal.timestamp])


def value_in(decision: str) -> msgspec.Raw:
    return msgspec.json.decode(decision, type=Decision).value.json


def stored_signal(body: str, decision: str | None = None) -> Signal:
    signal = msgspec.json.decode(body, type=Signal)
    return structs.replace(signal, value=value_in(decision)) if decision else signal
