"""Why a run does not go on, and what operators have asked of it."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

Hold = Annotated[
    Literal[
        "key",
        "debounce",
        "delay",
        "scheduler",
        "pause",
        "no_worker",
        "rate_limit",
        "tenant_rate_limit",
        "tenant_cap",
        "call_limit",
        "child",
        "slot",
        "claim",
    ],
    Meta(
        description="`call_limit`: the limit of a tool or a provider. `scheduler`: its debounce "
        "has ended, or it is a child on its way. `delay`: its parent starts it later. "
        "`claim`: nothing else holds it, and no worker has taken it up yet."
    ),
]
NotBefore = Annotated[
    datetime | None,
    Meta(description="When its debounce or delay ends, or a start limit next has room."),
]


class PendingRequest(Struct, frozen=True):
    """An action that a worker has yet to carry out."""

    action: Literal["cancel", "force_cancel", "recover", "recheck", "migrate", "replan"]
    by: str | None
    at: datetime
    message: str  # what it waits for


class Rechecked(Struct, frozen=True):
    """The answer to the latest request for a check."""

    outcome: Literal["check_passed", "check_failed", "not_checked"]
    at: datetime
    message: str


class Controls(Struct, frozen=True):
    """What a run's own record says about the buttons that it may be shown with."""

    actions: int = 0  # how many have been taken on it
    cleared: bool = False  # it was checked again, and no failed check stands
    rechecked: Rechecked | None = None
    pending: PendingRequest | None = None
