"""A run's events, and the one payload that they make under `collect`.

Whether a run collects is known from its admission, never from its payload: an event may have an
`_events` field of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit, Append
from keylane.project.annotations import EVENTS, ORIGIN

_fields = msgspec.json.Decoder(dict[str, Raw]).decode  # numbers keep the producer's spelling
_listed = msgspec.json.Decoder(list[Raw]).decode
_encode = msgspec.json.Encoder().encode


class Sent(Struct, frozen=True, gc=False):
    """One event as it was routed. Its `run_id` is the one that its sender was given."""

    event: Event
    payload: Raw


def collects(admission: Admit) -> bool:
    return admission.collects is True or admission.event.collected is not None


def events_of(rows: Iterable[object]) -> list[Sent]:
    """Those that a journal's admission and `Append` rows hold, oldest first."""
    events: list[Sent] = []
    for row in rows:
        if isinstance(row, Admit | Append):
            events += events_in(row.event, row.payload)
    return events


def events_in(event: Event, payload: Raw) -> list[Sent]:
    """Of one record: several if it is `packed`."""
    if event.collected is None:
        return [Sent(event, payload)]
    payloads = _listed(_fields(payload)[EVENTS])
    return [
        Sent(structs.replace(event, run_id=id, at=at, decimals_but=but, collected=None), each)
        for (id, at, but), each in zip(event.collected, payloads, strict=True)
    ]


def packed(event: Event, events: Sequence[Sent]) -> tuple[Event, Raw]:
    """Several events as the event and payload of one record, for a retry."""
    members = tuple((it.event.run_id, it.event.at, it.event.decimals_but) for it in events)
    origin = _fields(events[0].payload).get(ORIGIN)  # for those who read only admissions
    payload = _encode({ORIGIN: origin, EVENTS: [each.payload for each in events]})
    return structs.replace(event, collected=members), Raw(payload)


def payload_of(events: Sequence[Sent]) -> Raw:
    """The newest, with all of them under `_events`. Its own field of that name stays only there."""
    payloads = [each.payload for each in events]
    return Raw(_encode(_fields(payloads[-1]) | {EVENTS: payloads}))


def repeated(fields: Mapping[str, Any], newest: Mapping[str, Any]) -> set[str]:
    """The fields of a collected payload that only repeat its newest event. Code may set others."""
    shared = (fields.keys() & newest.keys()) - {EVENTS}
    return {name for name in shared if fields[name] == newest[name]}
