"""The shapes that several routes' requests share."""

from typing import Annotated, Any

from fastapi import Header
from pydantic import BaseModel, ConfigDict, Field

from keylane.operations.events import MAX_EVENT_ID_LENGTH

MAX_ITEMS = 1000

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=MAX_EVENT_ID_LENGTH,
        description="A request that repeats this sends nothing, and is answered as the first was.",
    ),
]


class Strict(BaseModel):
    """A misspelt field is refused: ignoring a filter would give a wrong answer."""

    model_config = ConfigDict(extra="forbid")


class Limited(Strict):
    limit: Annotated[int, Field(ge=1, le=MAX_ITEMS)] = 100


class Paged(Limited):
    cursor: Annotated[str | None, Field(description="The `next` of the page before.")] = None


class Numbered(Limited):
    cursor: Annotated[int, Field(ge=0, le=2**31, description="The `next` of the page before.")] = 0


class OfAgent(Paged):
    agent: str | None = None


def any_json(description: str, *, required: bool = False) -> dict[str, Any]:
    """Describes a body that is passed on as it was written, so that numbers keep every digit."""
    content: dict[str, Any] = {"application/json": {"schema": {}}}
    return {"requestBody": {"description": description, "required": required, "content": content}}
