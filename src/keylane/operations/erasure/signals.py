"""Which signals for a key are a person's: those that are stored, and those on their way."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Raw

from keylane.lanes.keys import lane_id
from keylane.messages.commands import Signal
from keylane.messages.events import Envelope
from keylane.operations.erasure.naming import Naming
from keylane.operations.queries import rows_of
from keylane.operations.signals.storing import source_of, value_in
from keylane.store.database import Database
from keylane.store.sql import SQL


class Suspect(NamedTuple):
    id: str
    lane: str
    source: str | None
    named: bool  # as the person's. If it names nobody, it is theirs when its lane is


def suspect(
    naming: Naming,
    spellings: frozenset[str],
    id: str,
    lane: str,
    source: str | None,
    value: bytes | Raw | None,
) -> Suspect | None:
    """None if it is another person's. With no `subject`, its key says whose it is."""
    if not naming.subject:
        return Suspect(id, lane, source, lane in naming.digests(spellings))
    people = set(naming.people_in(value or b"null", lambda _: False))
    if people and people.isdisjoint(spellings):
        return None
    return Suspect(id, lane, source, bool(people))


def suspect_routed(naming: Naming, spellings: frozenset[str], signal: Signal) -> Suspect | None:
    event = signal.event
    return suspect(naming, spellings, event.run_id, event.lane, source_of(signal), signal.value)


def suspect_sent(
    naming: Naming, spellings: frozenset[str], envelope: Envelope, value: bytes
) -> Suspect | None:
    """A record of `events`, or a dead letter."""
    assert envelope.signal
    lane = envelope.signal.lane or lane_id(naming.original, envelope.signal.key)
    return suspect(naming, spellings, envelope.run_id, lane, None, value)


def signals_of(
    db: Database,
    naming: Naming,
    spellings: frozenset[str],
    runs: Collection[str],
    arriving: Iterable[Suspect],
) -> list[Suspect]:
    lanes = {lane for (lane,) in rows_of(db, "lanes_of_runs", ids=list(runs))}
    asked = {
        "names": list(naming.names),
        "values": bool(naming.subject),
        "lanes": [*lanes, *naming.digests(spellings)],
    }
    found = {each.id: each for each in arriving if each.named or each.lane in lanes}
    with db.cursor() as cursor:
        for id, lane, source, decision in cursor.stream(SQL["key_signals_of_agent"], asked):
            each = suspect(naming, spellings, id, lane, source, decision and value_in(decision))
            if each and (each.named or each.lane in lanes):
                found[id] = each
    return list(found.values())


def erase_signals(db: Database, signals: Collection[Suspect]) -> None:
    if signals:
        ids, sources = [each.id for each in signals], [each.source for each in signals]
        rows_of(db, "erase_key_signals", ids=ids, sources=sources)
