"""What acting on runs answers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from keylane.messages.runs import ListedStatus, RunRef

Outcome = Literal[
    "pending",
    "going_on",
    "completed",
    "failed",
    "cancelled",
    "quarantined",
    "check_passed",
    "check_failed",
    "not_checked",
]


class RunChange(RunRef, frozen=True, omit_defaults=True):
    """The run after an action. After a retry or a reopening, the linked run."""

    status: ListedStatus
    cancel_requested: bool = False
    retry_of: str | None = None
    outcome: Outcome | None = None
    ok: Annotated[
        bool | None, Meta(description="Whether it turned out as asked. Absent while pending.")
    ] = None
    message: Annotated[
        str | None, Meta(description="The outcome in words, or what it waits for.")
    ] = None


class RefusedRun(Struct, frozen=True):
    run_id: str
    error: str


class BulkChange(Struct, frozen=True):
    items: list[RunChange]
    refused: list[RefusedRun]
    more: bool  # whether a limit left others out
