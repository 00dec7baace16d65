"""Which sessions a person's runs have written to, and taking their part out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from keylane.errors import Conflict, NotFound
from keylane.journal.conversation.drafts import is_opening
from keylane.journal.entries import Asked, Checkpoint, Finished, StepState
from keylane.journal.record import Record
from keylane.journal.sessions import Head
from keylane.journal.values import shown
from keylane.lanes.keys import lane_id, session_id
from keylane.operations.erasure.doubts import keep_doubts_of_session
from keylane.operations.erasure.naming import Naming, Namings
from keylane.operations.queries import rows_of
from keylane.operations.runs import find
from keylane.store.database import Database


class Opened(NamedTuple):
    run_id: str
    head: Head
    record: Record


class Part(NamedTuple):
    """A run's part in a session."""

    life: int
    run_id: str
    turns_before: int


def ids_by_key(db: Database, namings: Namings, spellings: frozenset[str]) -> set[str]:
    """The ids of the sessions whose key is the person, whether they still exist or not."""
    if not rows_of(db, "ever_a_session"):  # which spares a search of the journals
        return set()
    owners = {f"/{scope}" for (scope,) in rows_of(db, "session_scopes")}
    for naming in namings.all():
        if naming.keys_sessions_by_person and naming.converses:
            owners.update(naming.names)
            owners.update([f"/{naming.scope}"] if naming.scope else [])
    return {session_id(owner, each) for owner in owners for each in spellings}


def lives_by_key(db: Database, namings: Namings, ids: set[str]) -> dict[str, set[int]]:
    """By each agent that has used them, and whose session key names a person."""
    found = defaultdict(set)
    for session in rows_of(db, "sessions_by_id", ids=list(ids)):
        for naming in map(namings.of, (session.agent, *session.authors)):
            if naming.keys_sessions_by_person:
                found[naming.agent].add(session.life)
    return found


def openings(
    db: Database, run_ids: list[str], sessions: set[str] | None = None
) -> Iterator[Opened]:
    """Of these sessions, or else of any. With the openings of plans that were replaced."""
    wanted = None if sessions is None else list(sessions)
    for (run_id,) in rows_of(db, "runs_mentioning_sessions", ids=run_ids, sessions=wanted):
        with suppress(Conflict, NotFound):  # this version cannot read its record, or it is gone
            run = find(db, run_id)
            for head in _heads(run.journal):
                if sessions is None or head.session_id in sessions:
                    yield Opened(run_id, head, run.record)


def _heads(rows: Iterable[object]) -> Iterator[Head]:
    opening: dict[int, bool] = {}
    for entry in (entry for row in rows if isinstance(row, Checkpoint) for entry in row.entries):
        if isinstance(entry, Asked):
            opening[entry.step] = is_opening(StepState(entry))
        elif isinstance(entry, Finished) and opening.get(entry.step) and shown(entry.result):
            yield msgspec.convert(shown(entry.result), Head)


def parts_of(db: Database, run_ids: list[str]) -> list[Part]:
    if not rows_of(db, "ever_a_session"):
        return []
    parts = {
        (life, run_id): Part(life, run_id, before)
        for life, run_id, before in rows_of(db, "session_marks", ids=run_ids)
    }
    for run_id, head, _ in reversed([*openings(db, run_ids)]):  # a run's first opening counts
        parts[head.life, run_id] = Part(head.life, run_id, head.runs)
    return list(parts.values())


def earlier_parts(db: Database, naming: Naming, spellings: frozenset[str]) -> list[Part]:
    """Of runs that retention has removed."""
    digests = naming.digests(spellings)
    lanes, subjects = ([], digests) if naming.subject else (digests, [])
    rows = rows_of(db, "earlier_writers", agents=[*naming.names], lanes=lanes, subjects=subjects)
    return [Part(*row) for row in rows]


def leave_sessions(
    db: Database, parts: Iterable[Part], erasure: int | None = None, whole: Collection[int] = ()
) -> None:
    """The sessions in `whole` are deleted. The `erasure` is by default that of the parts' runs."""
    by_life: dict[int, list[Part]] = {life: [] for life in whole}
    for part in parts:
        by_life.setdefault(part.life, []).append(part)
    for life, own in by_life.items():
        ids = [each.run_id for each in own]
        before = 0 if life in whole else min(each.turns_before for each in own)
        with db.transaction():  # so that no new summary takes a doubt along
            for (session,) in rows_of(db, "lock_session", life=life):
                keep_doubts_of_session(db, life, session)
                rows_of(db, "leave_session", life=life, ids=ids, before=before, erasure=erasure)
                if life in whole:
                    rows_of(db, "erase_session", life=life)


def note_writers(db: Database, run_ids: list[str]) -> None:
    """Before these runs' journals are deleted: a session outlives the runs that say whose it is."""
    if not rows_of(db, "any_session"):
        return
    namings = Namings(db)
    for run_id, head, record in openings(db, run_ids):
        event, naming = record.event, namings.of(record.event.agent)
        people = {
            next(naming.people_in(each.payload, each.event.has_decimal_at), None)
            for each in (record.events if naming.subject else ())
        }
        subject = " ".join(lane_id(naming.original, it) for it in people if it is not None) or None
        whose = {"agent": event.agent, "lane": event.lane, "subject": subject}
        rows_of(db, "note_writer", life=head.life, run_id=run_id, before=head.runs, **whose)
