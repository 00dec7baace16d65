"""Events, receipts and results that were set aside."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated

import msgspec
from fastapi import Query
from pydantic import Field
from starlette.responses import Response, StreamingResponse

from keylane.errors import Conflict
from keylane.messages.api import Page
from keylane.messages.dead_letters import Dismissed, Letter, Replayed, Replays, Tally, WholeLetter
from keylane.operations.letters import index, outcomes, settling, whole
from keylane.operations.letters.marks import LAST, cursor_of, parse_cursor
from keylane.operations.letters.settling import Choice
from keylane.operations.letters.shelves import database_if_any
from keylane.store.database import Database
from keylane.web.api.shapes import OfAgent, Strict
from keylane.web.replies import page_of, reply
from keylane.web.routing import OPERATOR_ONLY, Router, Stores, Who, json_response

# What waits on Kafka takes a connection of its own, and leaves the few shared ones to the pages.
router = Router(tags=["Dead letters"], dependencies=OPERATOR_ONLY)

_CHUNK = 2**16


class LetterFilter(OfAgent):
    include_replayed: Annotated[bool, Field(description="Dismissed ones too.")] = False


class Chosen(Strict):
    agent: str | None = None
    dry_run: Annotated[bool, Field(description="Only count them.")] = False
    through: Annotated[str | None, Field(description="The `through` of a dry run.")] = None

    @property
    def choice(self) -> Choice:
        return Choice(None, self.agent, parse_cursor(self.through, LAST))


class ChosenToReplay(Chosen):
    brief: Annotated[bool, Field(description="Leave `items` empty.")] = False


def letters_page(
    db: Database, cursor: str | None, limit: int, agent: str | None = None, settled: bool = False
) -> Page[Letter]:
    after = parse_cursor(cursor)
    found = index.list_letters(db, agent, settled=settled, after=after, limit=limit + 1)
    return page_of(found, limit, cursor_of, index.count_letters(db, agent, settled=settled))


@router.get("/dead-letters")
def list_dead_letters(db: Database, asked: Annotated[LetterFilter, Query()]) -> Page[Letter]:
    """With their origin and reason, oldest first."""
    return letters_page(db, asked.cursor, asked.limit, asked.agent, asked.include_replayed)


@router.get("/dead-letters/{letter_id}")
def show_dead_letter(stores: Stores, letter_id: str) -> WholeLetter:
    """A letter with all its bytes and headers, and what became of it if it was replayed."""
    with database_if_any(stores.settings) as db:
        return whole.show_letter(stores.settings, db, letter_id, kept_up=True)


@router.get(
    "/dead-letters/{letter_id}/value",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def read_dead_letter_value(stores: Stores, letter_id: str) -> Response:
    """A letter's bytes, as they came."""
    with database_if_any(stores.settings) as db:
        stored, _ = whole.fetch(stores.settings, db, letter_id, kept_up=True)
    name = f'attachment; filename="dead-letter-{stored.letter.letter_id}"'
    return Response(stored.value, 200, {"content-disposition": name}, "application/octet-stream")


@router.post("/dead-letters/{letter_id}/replay")
def replay_dead_letter(stores: Stores, who: Who, letter_id: str) -> Replayed:
    """Route a letter again, once, and say what became of it."""
    settings = stores.settings
    with (
        database_if_any(settings) as db,
        settling.replay(settings, db, Choice([letter_id]), who.name) as done,
    ):
        [replay] = outcomes.follow(settings, db, done)
    if replay.error:
        raise Conflict(f"The dead letter cannot be replayed: {replay.error}.")
    return replay


@router.post("/dead-letters/{letter_id}/dismiss")
def dismiss_dead_letter(stores: Stores, who: Who, letter_id: str) -> Dismissed:
    """Take a letter off the list. It can still be read, but never replayed."""
    with database_if_any(stores.settings) as db:
        settling.dismiss(stores.settings, db, Choice([letter_id]), who.name)
    return Dismissed(letter_id.strip(), "Dismissed.")


@router.post("/dead-letters/replay", responses={200: json_response(Replays)})
def replay_dead_letters(stores: Stores, who: Who, chosen: ChosenToReplay | None = None) -> Response:
    """Replay every open letter, or every one that concerns an agent."""
    settings, chosen, tallying = stores.settings, chosen or ChosenToReplay(), outcomes.Tallying()
    with database_if_any(settings) as db, ExitStack() as stack:
        if chosen.dry_run:
            tally = settling.preview(settings, db, chosen.choice, "replayed")
            return reply(Replays(**msgspec.structs.asdict(tally)))
        items = stack.enter_context(tempfile.TemporaryFile())  # they may not fit in memory
        with settling.replay(settings, db, chosen.choice, who.name) as done:
            for each in map(tallying.add, outcomes.follow(settings, db, done)):
                if not chosen.brief:
                    items.write(b"," * bool(items.tell()) + msgspec.json.encode(each))
        open_files = stack.pop_all()

    def answer() -> Iterator[bytes]:
        with open_files:
            items.seek(0)
            yield msgspec.json.encode(tallying.tally)[:-1] + b',"items":['
            yield from iter(lambda: items.read(_CHUNK), b"")
            yield b"]}"

    return StreamingResponse(answer(), media_type="application/json")


@router.post("/dead-letters/dismiss")
def dismiss_dead_letters(stores: Stores, who: Who, chosen: Chosen) -> Tally:
    """Dismiss every open letter, or every one that concerns an agent."""
    with database_if_any(stores.settings) as db:
        if chosen.dry_run:
            return settling.preview(stores.settings, db, chosen.choice, "dismissed")
        return settling.dismiss(stores.settings, db, chosen.choice, who.name)
