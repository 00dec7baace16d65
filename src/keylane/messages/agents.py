"""Agents, their lanes and sessions, and deployments, as the commands and the API show them."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from keylane.messages.conversations import ToolUse
from keylane.messages.runs import ListedStatus
from keylane.messages.standing import Hold, NotBefore


class AgentSummary(Struct, frozen=True):
    agent_name: str
    other_names: list[str]
    type: str
    description: str
    concurrency: dict[str, str | float | bool] | None
    max_concurrent_runs: int
    deployment: str
    deployed: bool
    workers: int  # those that have the agent, and whose lease has not run out
    paused: bool
    running: int
    queued: int
    waiting: int
    quarantined: int
    oldest_wait_seconds: float
    rate_limit: str | None = None
    priority: Annotated[str | None, Meta(description="The path to a run's priority.")] = None
    tenant: dict[str, str | int] | None = None
    stuck_after: float = 300

    @property
    def flow_control(self) -> list[str]:
        """The fields for bursts, limits and order that its file sets, each with its value."""
        rule = self.concurrency or {}
        fields = {name: rule[name] for name in rule if name not in ("key", "on_conflict")}
        fields |= {"rate_limit": self.rate_limit or "", "priority": self.priority or ""}
        fields |= {f"tenant.{name}": value for name, value in (self.tenant or {}).items()}
        return [f"{name}: {_as_written(value)}" for name, value in fields.items() if value]

    @property
    def names(self) -> list[str]:
        """All that its runs may bear."""
        return [self.agent_name, *self.other_names]

    @property
    def has_work(self) -> bool:
        return bool(self.running + self.queued + self.waiting)


def _as_written(value: str | float | bool) -> str:
    return value if isinstance(value, str) else "true" if value is True else f"{value:.15g}"


class PauseState(Struct, frozen=True):
    agent_name: str
    paused: bool


class LaneSummary(Struct, frozen=True):
    agent_name: str
    key: str
    run_id: Annotated[str, Meta(description="The lane's first run, whether or not it has started.")]
    status: ListedStatus
    waiting: Annotated[int, Meta(description="How many runs have not started.")]
    oldest_wait_seconds: float
    next: list[str]
    lane_id: str
    active_run_id: Annotated[str | None, Meta(description="The first run, unless it is queued.")]
    active_seconds: float | None
    waits_for: list[Hold]
    why_waiting: str | None
    not_before: NotBefore


class DeploymentSummary(Struct, frozen=True):
    deployment: str
    introduced_at: datetime
    active: bool
    workers: list[str]
    agents: list[str]
    renamed: dict[str, str]


class SessionSummary(Struct, frozen=True):
    session_id: str
    agent_name: str  # of a scope's session, the latest to open it
    scope: str | None
    key: str | None  # None for the session of all runs
    runs: int
    summarised_runs: int
    has_browser_state: bool
    created_at: datetime
    active_at: datetime
    expires_at: datetime | None


class SessionMessage(Struct, frozen=True):
    run_id: str
    role: str
    text: str
    calls: tuple[ToolUse, ...] | UnsetType = UNSET
    tool: str | UnsetType | None = UNSET
    call_id: str | UnsetType | None = UNSET
    agent_name: str | UnsetType = UNSET
    files: list[str] | UnsetType = UNSET  # their names, or else their types
    at: datetime | None = None  # unless its run is no longer kept


class SessionDetail(SessionSummary, frozen=True):
    messages: list[SessionMessage]


class DeletedSession(Struct, frozen=True):
    session_id: str
    agent_name: str
    deleted: bool


class PreviewedRuns(Struct):
    """Open runs that a deploy would treat alike."""

    agent_name: str
    outcome: Literal["passes", "quarantined"]
    runs: int
    reasons: list[str]
    example_run_id: str
