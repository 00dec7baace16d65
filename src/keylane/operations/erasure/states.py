"""The states that a person's events have changed. They outlive the runs of those events."""

from collections.abc import Iterable
from typing import NamedTuple

from keylane.operations.erasure.naming import Naming
from keylane.operations.queries import from_text, rows_of
from keylane.store.database import Database

NAMED = 5


class State(NamedTuple):
    lane: str
    agent: str
    key: str
    holds: bool  # or else only its key is stored
    shared: bool  # others have changed it too, and nothing tells their parts apart


def states_of(
    db: Database, naming: Naming, spellings: frozenset[str], runs: list[str]
) -> list[State]:
    digests = naming.digests(spellings)
    lanes = digests if naming.subject in (None, naming.key) else []
    rows = rows_of(db, "states_of_person", lanes=lanes, subjects=digests, ids=runs)
    return [State(it.lane, naming.agent, from_text(it.key), it.holds, it.shared) for it in rows]


def erase_states(db: Database, states: Iterable[State], erasure: int) -> None:
    rows_of(db, "erase_states", lanes=[it.lane for it in states if not it.shared], erasure=erasure)


def left_in_shared(states: Iterable[State]) -> list[str]:
    shared = [f"{it.agent} {it.key!r}" for it in states if it.shared]
    more = f" and {len(shared) - NAMED:,} more" if shared[NAMED:] else ""
    text = (
        f"Still stored: the state of {', '.join(shared[:NAMED])}{more}, which others have changed "
        "too. See `keylane state show`, and clear it if it holds anything of theirs."
    )
    return [text] if shared else []
