"""The children that were given a person's data, whatever their own keys are."""

from contextlib import suppress

from keylane.errors import Conflict, NotFound
from keylane.operations.erasure.naming import Naming, Namings
from keylane.operations.queries import rows_of
from keylane.operations.runs import find
from keylane.store.database import Database

_KEY, _SUBJECT = "key ", "subject "


def descendants(
    db: Database, naming: Naming, spellings: frozenset[str], ids: list[str]
) -> list[str]:
    """Of these runs, and of the person's runs that retention has removed."""
    kind = _SUBJECT if naming.subject else _KEY
    digests = [kind + each for each in naming.digests(spellings)]
    return sorted(id for (id,) in rows_of(db, "descendants_of", ids=ids, digests=digests))


def note_origins(db: Database, run_ids: list[str]) -> None:
    """Before these runs are deleted: a child may outlive the run that says whose data it has."""
    parents = [id for (id,) in rows_of(db, "runs_with_descendants", ids=run_ids)]
    namings = Namings(db) if parents else None
    for run_id in parents:
        assert namings
        digests = _digests(db, namings, run_id)
        rows_of(db, "hand_down_origins", run_id=run_id, digests=digests, leaving=run_ids)


def _digests(db: Database, namings: Namings, run_id: str) -> list[str]:
    with suppress(Conflict, NotFound):  # this version cannot read its record, or it is gone
        record = find(db, run_id).record
        event, naming = record.event, namings.of(record.event.agent)
        people = {
            person
            for each in record.events
            for person in naming.people_in(each.payload, each.event.has_decimal_at)
        }
        kind = _SUBJECT if naming.subject else _KEY
        keyed = [_KEY + event.lane] if event.key is not None else []
        return keyed + [kind + each for each in naming.digests(frozenset(people))]
    return []
