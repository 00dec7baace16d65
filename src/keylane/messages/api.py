"""The answers that many of the API's routes share."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

Item = TypeVar("Item")

MAX_TOTAL = 100_000  # so that counting a list takes no longer as it grows


class Page(Struct, Generic[Item], frozen=True):
    items: list[Item]
    next: Annotated[str | None, Meta(description="The cursor of the next page, if there is one.")]
    total: Annotated[
        int, Meta(description=f"How many items the whole list has, counted up to {MAX_TOTAL:,}.")
    ]
    total_exact: Annotated[bool, Meta(description="False if there are more than `total`.")] = True


class ApiError(Struct, frozen=True, omit_defaults=True):
    error: str
    field: str | None = None
