"""Questions to the index of dead letters in PostgreSQL. None of them waits on Kafka."""

from collections.abc import Iterable
from typing import Any

import msgspec

from keylane.errors import UsageError
from keylane.messages.api import MAX_TOTAL
from keylane.messages.dead_letters import Letter
from keylane.operations.letters.marks import (
    FIRST,
    LAST,
    Mark,
    Rank,
    in_state,
    parse_id,
    rank_of,
    read_mark,
)
from keylane.operations.letters.terms import term
from keylane.operations.queries import rows_of
from keylane.store.database import Database

_decode = msgspec.json.Decoder(Letter).decode


def list_letters(
    db: Database,
    agent: str | None = None,
    *,
    settled: bool = False,
    after: Rank = FIRST,
    limit: int = 100,
) -> list[Letter]:
    """Oldest first. `settled` adds those that were replayed or dismissed."""
    wanted = _wanted(agent, settled)
    return _letters(rows_of(db, "list_letters", **wanted, **after._asdict(), limit=limit))


def count_letters(
    db: Database,
    agent: str | None = None,
    *,
    settled: bool = False,
    most: int = MAX_TOTAL + 1,
) -> int:
    [(count,)] = rows_of(db, "count_letters", **_wanted(agent, settled), most=most)
    return int(count)


def newest_letter(db: Database) -> Letter | None:
    return next(iter(_letters(rows_of(db, "read_newest_letter"))), None)


def get_letter(db: Database, part: int, place: int) -> tuple[Letter, Mark | None] | None:
    for row in rows_of(db, "read_letter", part=part, place=place):
        return _letters([row])[0], row.mark and read_mark(row.mark)
    return None


def find_letters(
    db: Database, text: str, limit: int = 20, before: str | None = None
) -> list[Letter]:
    """By a key, a run id or its end, an event id or the letter's own id. Newest first.

    `before` is the id of the letter that ended the page before.
    """
    end = LAST
    if before is not None:
        if not ((place := parse_id(before)) and (found := get_letter(db, *place))):
            raise UsageError("The cursor is not one that this list gave, or its letter is gone.")
        end = rank_of(found[0])
    return _letters(rows_of(db, "find_letters", **_sought(text), **end._asdict(), limit=limit))


def count_found(db: Database, text: str) -> int:
    [(count,)] = rows_of(db, "count_found_letters", **_sought(text), most=MAX_TOTAL + 1)
    return int(count)


def _sought(text: str) -> dict[str, int]:
    part, place = parse_id(text) or (-1, -1)
    return {"term": term("name", text.strip()), "own_part": part, "own_place": place}


def letters_with(db: Database, terms: list[int]) -> list[Letter]:
    """Oldest first. For terms that few letters share."""
    return _letters(rows_of(db, "read_letters_by_terms", terms=terms))


def letter_of_event(db: Database, run_id: str) -> Letter | None:
    """The letter that keeps the event whose sender was given this id from having a run."""
    found = letters_with(db, [term("run", run_id)])
    return found[-1] if found and not found[-1].replayed else None


def _wanted(agent: str | None, settled: bool) -> dict[str, Any]:
    return {"settled": settled, "term": None if agent is None else term("agent", agent)}


def _letters(rows: Iterable[Any]) -> list[Letter]:
    return [in_state(_decode(row.body), row.state) for row in rows]
