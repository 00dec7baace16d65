"""What a parent stores about its children, and what the store tells it of them."""

from typing import Literal, NamedTuple

from msgspec import Struct

from keylane.journal.entries import Row
from keylane.messages.commands import Event

WRITE_KIND = "children"
ANSWERS_AT_ONCE = 100
BY_PARENT = "its parent"
# How the id of a trigger's child begins. A parent keeps its slot while its code awaits one.
BY_MODEL, BY_CODE = TRIGGERED = "model:", "call:"


class ChildWrite(Struct, frozen=True, omit_defaults=True, gc=False):
    """A change to a row of `children`.

    start   make the row and send its `submit` when that is `due`, or join the row that is there
    follow  another `holder` answers. With a `submit`, that is a new run which `retries` the last
    stop    the parent no longer awaits it, or it has a `cancel`, or both
    """

    action: Literal["start", "follow", "stop"]
    id: str
    awaited: bool
    holder: str | None = None
    shared: bool | None = None
    root: str | None = None
    agent: str | None = None
    lane: str | None = None
    tenant: str | None = None  # as JSON
    submit: str | None = None
    due: int | None = None
    retries: str | None = None
    cancel: str | None = None  # the detail of its note, as JSON


def is_triggered(event: Event) -> bool:
    return bool(event.parent and event.parent.link.startswith(TRIGGERED))


class Answer(NamedTuple):
    """An awaited child's holder has ended, or it was refused."""

    id: str
    number: int  # rises for each parent
    holder: str | None
    refusal: str | None
    journal: list[Row]  # the holder's. Empty if that is no longer kept
