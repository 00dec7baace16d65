"""Events and receipts that were set aside."""

from typing import Annotated

from fastapi import Query

from keylane.errors import Conflict, UsageError
from keylane.messages.api import Page
from keylane.messages.dead_letters import Letter, Replayed, Replays
from keylane.operations.letter_replay import replay_letters
from keylane.web.api.shapes import OfAgent, Strict
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(tags=["Dead letters"], dependencies=OPERATOR_ONLY)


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
    return page_of(found, asked.limit, "letter_id")


@router.get("/dead-letters")
def list_dead_letters(stores: Stores, asked: Annotated[LetterFilter, Query()]) -> Page[Letter]:
    """With their origin and reason, oldest first."""
    return letters_page(stores.letters(), asked)


@router.post("/dead-letters/{letter_id}/replay")
def replay_dead_letter(stores: Stores, letter_id: str) -> Replayed:
    """Route a letter again, once. One that is still unusable becomes a new letter."""
    with stores.replaying:
        [replay] = replay_letters(stores.settings, [letter_id])
    if replay.error:
        raise Conflict(f"The dead letter cannot be replayed: {replay.error}.")
    return replay


@router.post("/dead-letters/replay")
def replay_dead_letters(stores: Stores, chosen: Chosen | None = None) -> Replays:
    """Replay every open letter, or every one that concerns an agent."""
    with stores.replaying:
        return Replays(replay_letters(stores.settings, agent=chosen.agent if chosen else None))
