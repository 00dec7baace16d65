"""The payload that a run's events make under `collect`."""

import msgspec
from msgspec import Raw

from keylane.journal.changes import as_text
from keylane.journal.collected import Sent, packed, payload_of
from keylane.journal.entries import decode_journal
from keylane.journal.record import Record
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit, Append


def event(n: int) -> Event:
    return Event(run_id=f"run-{n}", agent="support", lane="lane", at=n)


def record_of(first: bytes, *later: bytes, collects=True, admitted: Event | None = None) -> Record:
    rows: list[object] = [
        Admit(
            event=admitted or event(0),
            payload=Raw(first),
            seq=0,
            state="held",
            at=0,
            collects=collects or msgspec.UNSET,
        )
    ]
    for n, payload in enumerate(later, 1):
        rows.append(Append(run_id="run-0", event=event(n), payload=Raw(payload), at=n))
    return Record(decode_journal(map(as_text, rows)))


def test_the_payload_is_the_newest_event_with_all_of_them_in_order():
    record = record_of(b'{"a":1}', b'{"b":2.50}', b'{"c":3}')
    assert bytes(record.payload) == b'{"c":3,"_events":[{"a":1},{"b":2.50},{"c":3}]}'
    assert [each.event.run_id for each in record.events] == ["run-0", "run-1", "run-2"]


def test_a_single_event_is_listed_too():
    assert bytes(record_of(b'{"a":1}').payload) == b'{"a":1,"_events":[{"a":1}]}'


def test_an_event_cannot_pose_as_others():
    forged = b'{"_events":[{"a":1},{"a":2}]}'
    assert bytes(record_of(forged).payload) == b'{"_events":[%b]}' % forged
    plain = record_of(forged, collects=False)
    assert (bytes(plain.payload), len(plain.events), plain.collects) == (forged, 1, False)


def test_earlier_events_go_in_front():
    events = [Sent(event(9), Raw(b'{"a":1}')), *record_of(b'{"b":2}').events]
    assert bytes(payload_of(events)) == b'{"b":2,"_events":[{"a":1},{"b":2}]}'


def test_a_retry_has_the_events_of_its_run():
    first = record_of(b'{"a":1}', b'{"b":2}')
    admitted, payload = packed(event(7), first.events)
    retry = record_of(bytes(payload), collects=False, admitted=admitted)
    assert bytes(retry.payload) == bytes(first.payload)
    assert [each.event.run_id for each in retry.events] == ["run-0", "run-1"]
