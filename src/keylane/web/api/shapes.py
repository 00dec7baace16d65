"""The shapes that several routes' requests share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

MAX_ITEMS = 1000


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
