"""Signals for a key, on their way through its lane, and the dead letter of one that nobody took."""

from typing import Any

import msgspec
from msgspec import Raw, structs

from keylane.lanes import keys
from keylane.lanes.event_ids import first_run
from keylane.lanes.payloads import BadEvent
from keylane.lanes.rows import LaneTable
from keylane.lanes.submits import DEFAULT_DEDUPE, LaneRules
from keylane.messages.commands import Event, Expire, Signal, shown_key
from keylane.messages.dispatch import Duplicate
from keylane.messages.events import ENVELOPE_HEADER, Address, Envelope, Origin
from keylane.messages.results import Source
from keylane.streams.handler import Headers

DEFAULT_KEEP_FOR = 86400
_EXPIRY_DEDUPE = 30 * 86400  # the outbox may repeat an `Expire`, and so may a restored database


def signal_for(
    rules: LaneRules,
    address: Address,
    value: bytes,
    signal_id: str,
    at: int,
    origin: Origin,
    event_id: bytes | None,
    dedupe_for: float = DEFAULT_DEDUPE,
    announced: bool = False,
    **fields: Any,
) -> Signal:
    """`fields` are further ones of its `Event`. Raises `BadEvent`."""
    if rules.key is None:
        raise BadEvent(f"{rules.agent} has no concurrency key, so none of its runs holds one")
    event = Event(
        run_id=signal_id,
        agent=rules.agent,
        lane=address.lane or keys.lane_id(rules.original, address.key),
        at=at,
        key=shown_key(address.key),
        original=None if rules.original == rules.agent else rules.original,
        source=Source(origin.topic, origin.partition, origin.offset),
        source_key=origin.key,
        **fields,
    )
    return Signal(
        event=event,
        name=address.name,
        value=Raw(value),
        keep_for=address.keep_for,
        by=address.by,
        timestamp=origin.timestamp,
        # One record may be an event and a signal, or signals of two names.
        event_id=_digest("signal", address.name, event_id) if event_id else None,
        dedupe_for=dedupe_for,
        announced=announced,
    )


def _digest(kind: str, name: str, event_id: bytes) -> str:
    return keys.event_id_digest(b"\0%b\0%b\0%b" % (kind.encode(), name.encode(), event_id))


def pass_on(rows: LaneTable, signal: Signal, now: int) -> Signal | Duplicate:
    if signal.event_id is not None and (first := first_run(rows, signal, now)):
        return Duplicate(run_id=signal.event.run_id, of=first)
    return signal


def is_first_expiry(rows: LaneTable, command: Expire, now: int) -> bool:
    signal = command.signal
    event = structs.replace(signal.event, at=command.at, rewind=None, written_at=None)
    event_id = _digest("expiry", signal.name, event.run_id.encode())
    once = structs.replace(signal, event=event, event_id=event_id, dedupe_for=_EXPIRY_DEDUPE)
    return not first_run(rows, once, now)


def letter_headers(command: Expire, events_topic: str) -> Headers:
    """Those of a record of `events` that was set aside, so that its replay is the same signal."""
    signal, event = command.signal, command.signal.event
    source = event.source or Source(events_topic, -1, -1)
    envelope = Envelope(
        v=2,
        agent=event.agent,
        run_id=event.run_id,
        origin=Origin(
            source.topic, source.partition, source.offset, signal.timestamp, event.source_key
        ),
        signal=Address(signal.name, event.key or "", signal.keep_for, signal.by, event.lane),
    )
    reason = f"no run took the signal {signal.name!r} within {signal.keep_for:.10g} s"
    if command.in_doubt:
        reason = (
            f"a run that PostgreSQL has forgotten may have taken the signal {signal.name!r}; "
            "replay it only if none has"
        )
    fields = {
        "reason": reason,
        "topic": events_topic,
        "role": "scheduler",
        "agent": event.agent,
        "connector": event.connector_id or "",
    }
    headers: Headers = [(f"keylane-{name}", text.encode()) for name, text in fields.items()]
    return [*headers, (ENVELOPE_HEADER, msgspec.json.encode(envelope))]
