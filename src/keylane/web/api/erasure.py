"""Erasing a person. The key goes in the body, which no proxy logs."""

from typing import Annotated

from fastapi import Query
from pydantic import Field, StrictInt, StrictStr

from keylane.errors import UsageError
from keylane.messages.api import Page
from keylane.messages.erasure import Erased, Erasure, ErasurePreview
from keylane.operations.erasure import erasing
from keylane.store.database import Database
from keylane.web.api.shapes import Limited, Strict
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores, Who

router = Router(tags=["Erasure"], dependencies=OPERATOR_ONLY)


class Person(Strict):
    key: Annotated[
        StrictStr | StrictInt,
        Field(description="An agent's `subject`, or else its key.", examples=["c-42"]),
    ]
    agents: Annotated[
        list[str] | None, Field(min_length=1, max_length=1000, description="Only in these.")
    ] = None


class Confirmed(Person):
    all_agents: Annotated[bool, Field(description="In every agent that has the key.")] = False


class Before(Limited):
    cursor: Annotated[
        int | None, Field(ge=1, le=2**62, description="The `next` of the page before.")
    ] = None


@router.post("/erasures/preview")
def preview_erasure(db: Database, stores: Stores, asked: Person) -> ErasurePreview:
    """What each agent holds of a person, and what would wait for a topic. It changes nothing."""
    return erasing.preview(stores.settings, db, str(asked.key), asked.agents or ())


@router.post("/erasures")
def erase(db: Database, stores: Stores, caller: Who, asked: Confirmed) -> Erased:
    """Erase a person for good. A key that several agents have needs `agents` or `all_agents`."""
    if asked.agents and asked.all_agents:
        raise UsageError("Give either `agents` or `all_agents`.")
    agents, everywhere = asked.agents or (), asked.all_agents
    return erasing.erase(
        stores.settings, db, str(asked.key), caller.name, agents=agents, all_agents=everywhere
    )


@router.get("/erasures")
def list_erasures(db: Database, asked: Annotated[Before, Query()]) -> Page[Erasure]:
    """When, by whom and how much, newest first. Nothing says of whom."""
    found = erasing.list_erasures(db, asked.cursor, asked.limit + 1)
    return page_of(found, asked.limit, "erasure_id", erasing.count_erasures(db))
