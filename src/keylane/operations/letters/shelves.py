"""Where a command looks letters up: in the index if it reaches PostgreSQL, or else in Kafka."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Protocol

import msgspec

from keylane.errors import KeylaneError
from keylane.messages.dead_letters import Letter
from keylane.operations.dead_letters import why_no_run
from keylane.operations.letters import index, topic
from keylane.operations.letters.indexing import Position, catch_up
from keylane.operations.letters.marks import (
    FIRST,
    LAST,
    Mark,
    Rank,
    no_such_letter,
    parse_id,
    place_of,
    rank_of,
)
from keylane.operations.queries import rows_of
from keylane.settings import Settings
from keylane.store.database import Database, connect, explained, open_connection
from keylane.streams import clients
from keylane.streams.scratch import Scratch, scratch
from keylane.streams.stamps import Stamp

_PAGE = 1000
_LETTERS = """
CREATE TABLE letters (at, source_offset, part, place, open, agents, body,
    PRIMARY KEY (at, source_offset, part, place))
"""
_WANTED = "FROM letters WHERE (open OR :settled) AND (:agent IS NULL OR instr(agents, :agent))"
_LIST = f"""
SELECT body {_WANTED} AND (at, source_offset, part, place) > (:at, :source_offset, :part, :place)
ORDER BY at, source_offset, part, place LIMIT :limit
"""


class Shelf(Protocol):
    """The letters as they were when it was opened. Erased ones are not on it."""

    @property
    def stamp(self) -> Stamp | None: ...

    def page(self, agent: str | None, settled: bool, after: Rank, limit: int) -> list[Letter]: ...

    def count(self, agent: str | None, settled: bool, most: int) -> int: ...

    def get(self, part: int, place: int) -> tuple[Letter, Mark | None] | None: ...


class _Indexed:
    def __init__(self, db: Database, position: Position) -> None:
        self._db = db
        self.stamp = position.stamp

    def page(self, agent: str | None, settled: bool, after: Rank, limit: int) -> list[Letter]:
        return index.list_letters(self._db, agent, settled=settled, after=after, limit=limit)

    def count(self, agent: str | None, settled: bool, most: int) -> int:
        return index.count_letters(self._db, agent, settled=settled, most=most)

    def get(self, part: int, place: int) -> tuple[Letter, Mark | None] | None:
        return index.get_letter(self._db, part, place)


class _Scanned:
    def __init__(self, settings: Settings, marks: topic.Marks, room: Scratch) -> None:
        self._settings, self._marks, self._room = settings, marks, room
        self.stamp = marks.stamp

    @cached_property
    def _letters(self) -> Scratch:
        letters = (each.letter for each in self._marks.letters(topic.records(self._settings)))
        rows = (
            (*rank_of(each), each.state == "open", _listed(each.agents), msgspec.json.encode(each))
            for each in letters
        )
        self._room.executemany("INSERT INTO letters VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        return self._room

    def page(self, agent: str | None, settled: bool, after: Rank, limit: int) -> list[Letter]:
        asked = _wanted(agent, settled) | after._asdict() | {"limit": limit}
        rows = self._letters.execute(_LIST, asked)
        return [msgspec.json.decode(body, type=Letter) for (body,) in rows]

    def count(self, agent: str | None, settled: bool, most: int) -> int:
        [(count,)] = self._letters.execute(f"SELECT count(*) {_WANTED}", _wanted(agent, settled))
        return int(min(count, most))

    def get(self, part: int, place: int) -> tuple[Letter, Mark | None] | None:
        for stored in self._marks.letters(topic.records_around(self._settings, [(part, place)])):
            return stored.letter, self._marks.get(place_of(stored.letter))
        return None


def _listed(agents: list[str]) -> bytes:
    return f",{','.join(agents)},".encode(errors="surrogatepass")


def _wanted(agent: str | None, settled: bool) -> dict[str, object]:
    return {"settled": settled, "agent": None if agent is None else _listed([agent])}


@contextmanager
def database_if_any(settings: Settings, needs: str = "locate_letters") -> Iterator[Database | None]:
    """None unless PostgreSQL is named, takes writes, and answers the query that is needed."""
    with ExitStack() as stack:
        db = None
        with suppress(KeylaneError), explained(settings):
            opened = stack.enter_context(open_connection(settings, connect_timeout="2"))
            rows_of(opened, needs)
            db = opened
        with explained(settings):
            yield db


@contextmanager
def open_shelf(settings: Settings, db: Database | None, *, final: bool = False) -> Iterator[Shelf]:
    """`final` is for one who has fenced every writer of marks, and must see them all."""
    if db:
        with clients.reaching(settings):
            position = catch_up(settings, db, final=final)
        if position.origin:  # or else the topics are missing
            yield _Indexed(db, position)
            return
    with topic.read_marks(settings) as marks, scratch(_LETTERS) as room:
        yield _Scanned(settings, marks, room)


def walk(
    shelf: Shelf,
    agent: str | None = None,
    *,
    settled: bool = False,
    after: Rank = FIRST,
    through: Rank = LAST,
) -> Iterator[Letter]:
    """Oldest first."""
    while page := shelf.page(agent, settled, after, _PAGE):
        yield from (letter for letter in page if rank_of(letter) <= through)
        if (after := rank_of(page[-1])) >= through:
            return


def named(shelf: Shelf, letter_id: str) -> tuple[Letter, Mark | None]:
    if (place := parse_id(letter_id)) and (found := shelf.get(*place)):
        return found
    raise no_such_letter(letter_id)


def catch_up_if_possible(settings: Settings, db: Database) -> None:
    """For a command that needs PostgreSQL alone, and is content with the index as it is."""
    with suppress(KeylaneError), explained(settings), clients.reaching(settings):
        catch_up(settings, db)


def explain_missing_run(settings: Settings, run_id: str) -> str | None:
    """Why this id names no run, if its event was set aside. It fails on no outage."""
    if not re.fullmatch("[0-9a-f]{32}", run_id):
        return None
    with suppress(KeylaneError), connect(settings) as db:
        catch_up_if_possible(settings, db)
        if letter := index.letter_of_event(db, run_id):
            return why_no_run(letter)
    return None
