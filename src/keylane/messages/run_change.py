"""What acting on runs answers."""

from msgspec import Struct

from keylane.messages.runs import ListedStatus, RunRef


class RunChange(RunRef, frozen=True, omit_defaults=True):
    """The run after an action. After a retry or a reopening, the linked run."""

    status: ListedStatus
    cancel_requested: bool = False
    retry_of: str | None = None


class RefusedRun(Struct, frozen=True):
    run_id: str
    error: str


class BulkChange(Struct, frozen=True):
    items: list[RunChange]
    refused: list[RefusedRun]
    more: bool  # whether a limit left others out
