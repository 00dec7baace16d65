"""The preview of an action on every run that a filter finds, and how far it has come."""

from typing import Annotated

from msgspec import Meta, Struct

from keylane.messages.run_change import BulkChange, RefusedRun, RunChange


class Left(Struct, frozen=True):
    """Runs that match, but that the action does not apply to."""

    reason: str
    runs: int
    explanation: str


class Preview(Struct, frozen=True):
    action: str
    matched: Annotated[int, Meta(description="How many runs the filter found.")]
    applies: Annotated[int, Meta(description="How many of them the action takes.")]
    left: list[Left]
    message: str


class BulkAction(Preview, frozen=True):
    id: str
    done: int
    refused: Annotated[int, Meta(description="Counted, but no longer in a state that allows it.")]
    more: Annotated[bool, Meta(description="Whether counted runs are still to be taken.")]


class BulkStep(BulkAction, frozen=True):
    """With the runs that one request has taken."""

    ok: Annotated[bool, Meta(description="False once a run has been refused.")]
    items: list[RunChange]
    refusals: list[RefusedRun]


class AgentRetry(BulkChange, frozen=True):
    left: list[Left]
