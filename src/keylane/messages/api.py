"""The answers that many of the API's routes share."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

Item = TypeVar("Item")


class Page(Struct, Generic[Item], frozen=True):
    items: list[Item]
    next: Annotated[str | None, Meta(description="The cursor of the next page, if there is one.")]


class ApiError(Struct, frozen=True, omit_defaults=True):
    error: str
    field: str | None = None
