"""Approvals, signals and unknown effects, as the commands and the API show them."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from keylane.messages.runs import RunRef


class _Wait(Struct, frozen=True):
    resume_token: str
    run_id: str
    agent_name: str
    owner: str | None
    opened_at: datetime
    deadline: datetime | None


class OpenApproval(_Wait, frozen=True):
    message: str
    tool: str | None
    arguments: Any


class DecidedApproval(_Wait, frozen=True):
    outcome: Literal["approved", "rejected"]


class AwaitedSignal(_Wait, frozen=True):
    name: str


class SentSignal(Struct, frozen=True):
    run_id: str
    name: str
    awaited: bool


class UnknownEffect(Struct, frozen=True):
    operation_id: str
    run_id: str
    agent_name: str
    state: Literal["unknown"]
    opened_at: datetime
    resume_token: str
    target: str
    request: Any
    error: str | None
    question: Literal["happened", "stands"] = "happened"  # the latter, of an effect in a retry
    object: str | None = None  # whose method was called
    context_fields: list[str] = []  # that the tool sets in its context


class ResolvedEffect(RunRef, frozen=True):
    operation_id: str
    state: Literal["verified", "none"]
    evidence: Literal["operator"]
    target: str
