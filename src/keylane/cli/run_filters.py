"""The options that filter runs, for the commands that list them or act on them."""

from enum import StrEnum
from typing import Annotated, Any

import typer

Status = StrEnum("Status", "queued running waiting quarantined completed failed cancelled")

TIME = "a time such as 2026-01-15T12:00:00Z, or an age such as 2h."
_FILTERS = (
    *("agent", "status", "key", "tenant", "error", "cause"),
    *("deployment", "since", "until", "unresolved", "parent"),
)


def option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Filters")


Agent = Annotated[str | None, option("Only this agent's.")]
OfStatus = Annotated[Status | None, option("Only those with this status.")]
Key = Annotated[str | None, option("Only those with this key.")]
Tenant = Annotated[str | None, option("Only this tenant's.")]
Parent = Annotated[str | None, option("Only the children of the run with this id.")]
Error = Annotated[str | None, option("Only those with this text in their error.")]
Cause = Annotated[str | None, option("Only failures with this cause: see `runs failures`.")]
Deployment = Annotated[str | None, option("Only those that this deployment ran last.")]
Since = Annotated[str | None, option(f"Created since {TIME}")]
Until = Annotated[str | None, option("Created before a time or an age.")]
Unresolved = Annotated[
    bool,
    typer.Option(
        "--unresolved",
        help="Failed or in need of a person, and neither resolved nor acknowledged.",
        rich_help_panel="Filters",
    ),
]


def given_filters(context: typer.Context) -> dict[str, Any]:
    """As they were typed."""
    values = {name: context.params.get(name) for name in _FILTERS}
    return {name: value for name, value in values.items() if value not in (None, False)}
