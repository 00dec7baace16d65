"""A run as its verdict's card needs it."""

from typing import Any

from keylane.messages.runs import ListedStatus, RunRef
from keylane.messages.standing import Controls


class RunState(RunRef, frozen=True):
    """What decides which actions are safe for a run."""

    status: ListedStatus
    key: str | None
    quarantine: list[str] | None
    retried_as: str | None
    recovered: bool
    unknown_effects: list[dict[str, Any]]
    resolved_by: str | None
    retry_is_safe: bool  # it failed, and its tools can settle whatever is unknown
    controls: Controls
