"""A key's state, as the commands and the API show it."""

from datetime import datetime
from typing import Any

from msgspec import Struct


class StateSummary(Struct, frozen=True, kw_only=True):
    state_id: str  # that of its lane
    agent_name: str
    key: str | None
    size: int | None  # in bytes; null if it holds nothing
    run_id: str | None  # the latest to change it
    changed_at: datetime | None
    expires_at: datetime | None
    missed_runs: int  # they completed, but a restore of PostgreSQL lost what they had changed


class StateDetail(StateSummary, frozen=True, kw_only=True):
    value: Any  # as JSON, with its secrets masked
    key_path: str | None  # where the event that changed it had its key
    open_run_id: str | None  # the run that has it now
    cleared_by: str | None  # who cleared it last
    cleared_at: datetime | None


class ClearedState(Struct, frozen=True):
    state_id: str
    agent_name: str
    key: str | None
    cleared_by: str
    open_run_id: str | None  # it goes on with what it has read, and its changes are dropped
