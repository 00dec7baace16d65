"""Events and receipts that were set aside."""

from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from keylane.errors import Conflict, UsageError
from keylane.operations.dead_letters import Letter
from keylane.operations.letter_replay import replay_letters
from keylane.web.api.shapes import Listing, OfAgent, Strict
from keylane.web.context import OPERATOR_ONLY, Stores
from keylane.web.replies import Page, page_of, reply

router = APIRouter(tags=["Dead letters"], dependencies=OPERATOR_ONLY)


class LetterFilter(OfAgent):
    include_replayed: bool = False


class Chosen(Strict):
    agent: str | None = None


def letters_page(letters: list[Letter], asked: LetterFilter) -> Page[Letter]:
    start = 0
    if asked.cursor is not None:
        try:
            start = [letter.letter_id for letter in letters].index(asked.cursor) + 1
        except ValueError:
            raise UsageError("The cursor is not one that this list gave.") from None
    found = [
        letter
        for letter in letters[start:]
        if asked.agent in (None, *letter.agents) and (asked.include_replayed or not letter.replayed)
    ]
    return page_of(found, asked.limit, attrgetter("letter_id"))


@router.get("/dead-letters", response_model=Listing)
def list_dead_letters(stores: Stores, asked: Annotated[LetterFilter, Query()]) -> Response:
    """With their origin and reason, oldest first."""
    return reply(letters_page(stores.letters(), asked))


@router.post("/dead-letters/{letter_id}/replay")
def replay_dead_letter(stores: Stores, letter_id: str) -> Response:
    """Route a letter again, once. One that is still unusable becomes a new letter."""
    with stores.replaying:
        [replay] = replay_letters(stores.settings, [letter_id])
    if replay.error:
        raise Conflict(f"The dead letter cannot be replayed: {replay.error}.")
    return reply(replay)


@router.post("/dead-letters/replay")
def replay_dead_letters(stores: Stores, chosen: Chosen | None = None) -> Response:
    """Replay every open letter, or every one that concerns an agent."""
    with stores.replaying:
        replays = replay_letters(stores.settings, agent=chosen.agent if chosen else None)
    return reply({"items": replays})
