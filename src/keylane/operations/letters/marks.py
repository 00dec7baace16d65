"""A letter's place in its topic and in the list, and the marks on `replays` that settle it."""

import re
from typing import Literal, NamedTuple

import msgspec
from confluent_kafka import Message
from msgspec import Struct, structs

from keylane.clock import from_datetime
from keylane.errors import NotFound, UsageError
from keylane.messages.dead_letters import Letter, State
from keylane.messages.results import Source

_ID = r"(\d{1,9})-(\d{1,18})"
_letter_id = re.compile(_ID, re.ASCII).fullmatch
_mark_key = re.compile(rf"{_ID}@(-?\d{{1,18}})".encode()).fullmatch
_cursor = re.compile(rf"(-?\d{{1,18}})_(-?\d{{1,18}})_{_ID}", re.ASCII).fullmatch
_LARGEST = 10**18 - 1


class Mark(Struct, frozen=True, kw_only=True):
    """A release that knows only replays takes any mark for one, and so leaves its letter alone."""

    v: Literal[1] = 1
    at: int
    state: Literal["replayed", "dismissed", "erased"] = "replayed"
    by: str | None = None
    events: dict[str, str] = {}  # the agent that was sent each run id
    sent_to: Source | None = None  # where a receipt or a command was written again
    emitted: str | None = None  # the operation id of the emitted record that was written


def read_mark(value: bytes | str) -> Mark:
    try:
        return msgspec.json.decode(value, type=Mark)
    except ValueError:  # a newer release's
        return Mark(at=0)


class Place(NamedTuple):
    part: int
    place: int
    at: int  # in milliseconds. Offsets start again in a remade topic

    @property
    def key(self) -> bytes:
        """That of its mark."""
        return f"{self.part}-{self.place}@{self.at}".encode()


def place_of(letter: Letter) -> Place:
    part, _, place = letter.letter_id.partition("-")
    return Place(int(part), int(place), from_datetime(letter.at) // 1000)


def marked_place(message: Message) -> Place | None:
    """None for a record of `replays` that is no mark."""
    found = _mark_key(message.key() or b"")
    return Place(*map(int, found.groups())) if found else None


def parse_id(letter_id: str) -> tuple[int, int] | None:
    found = _letter_id(letter_id.strip())
    return (int(found[1]), int(found[2])) if found else None


def no_such_letter(letter_id: str) -> NotFound:
    return NotFound(f"There is no dead letter {letter_id[:50]!r}. See `keylane dead-letters list`.")


def in_state(letter: Letter, state: State) -> Letter:
    return structs.replace(letter, state=state, replayed=state == "replayed")


class Rank(NamedTuple):
    """The order of the list: by age, and within a millisecond as the events came."""

    at: int
    source_offset: int
    part: int
    place: int


FIRST, LAST = Rank(-_LARGEST, 0, 0, 0), Rank(_LARGEST, 0, 0, 0)


def rank_of(letter: Letter) -> Rank:
    part, place, at = place_of(letter)
    return Rank(at, max(-1, min(letter.offset, _LARGEST)), part, place)


def cursor_of(letter: Letter) -> str:
    return "{}_{}_{}-{}".format(*rank_of(letter))


def parse_cursor(cursor: str | None, default: Rank = FIRST) -> Rank:
    if cursor is None:
        return default
    if not (found := _cursor(cursor.strip())):
        raise UsageError("The cursor is not one that this list gave.")
    return Rank(*map(int, found.groups()))
