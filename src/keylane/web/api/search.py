"""Searching."""

import time
from itertools import islice
from typing import Annotated

from fastapi import Query
from pydantic import Field

from keylane.messages.search import Found, FoundInPayloads, RunHit
from keylane.operations.letters.index import count_found, find_letters
from keylane.operations.search.by_name import Search
from keylane.operations.search.in_payloads import PayloadSearch
from keylane.store.database import Database
from keylane.web.api.shapes import Paged
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(tags=["Search"], dependencies=OPERATOR_ONLY)

READING_SECONDS = 5  # for one answer


class Name(Paged):
    text: Annotated[
        str, Field(description="A key, an event id, or a run id or its last 10 digits.")
    ]
    letters: Annotated[str | None, Field(description="The cursor of the dead letters.")] = None


class Value(Paged):
    text: Annotated[str, Field(description="A part of a value, in any case.")]
    since: Annotated[str, Field(description="A time with its zone, or an age such as 2h.")]
    until: str | None = None


@router.get("/search")
def search(db: Database, asked: Annotated[Name, Query()]) -> Found:
    """The runs, sessions and dead letters of a key, a run id or an event id, newest first."""
    named, limit = Search(db, asked.text), asked.limit
    letters = find_letters(db, named.text, limit + 1, asked.letters)
    return Found(
        page_of(named.runs(limit + 1, asked.cursor), limit, "run_id", named.count_runs()),
        named.sessions(),
        page_of(letters, limit, "letter_id", count_found(db, named.text)),
        named.other_systems(),
    )


@router.get("/search/payloads")
def search_payloads(stores: Stores, asked: Annotated[Value, Query()]) -> FoundInPayloads:
    """The runs and dead letters of a span of time whose event has a text, newest runs first.

    It reads runs for up to 5 s. Go on for as long as there is a `next`.
    """
    wanted = PayloadSearch.typed(asked.text, asked.since, asked.until)
    hits: list[RunHit] = []
    last, deadline = None, time.monotonic() + READING_SECONDS
    with stores.database() as db:
        for run, hit in wanted.runs(db, asked.cursor):
            if last and ((hit and len(hits) == asked.limit) or time.monotonic() > deadline):
                break
            last, hits = run, [*hits, hit] if hit else hits
        else:
            last = None
    letters = iter(()) if asked.cursor else wanted.letters(stores.settings)
    first = list(islice(letters, asked.limit))
    return FoundInPayloads(
        runs=hits,
        next=last.run_id if last else None,
        searched_to=last.created_at if last else None,
        dead_letters=first,
        total_dead_letters=len(first) + sum(1 for _ in letters),
    )
