"""Keylane runs agents and plain functions on Kafka events."""

from typing import TYPE_CHECKING, Any

from keylane.errors import (
    AbortTool,
    PermanentError,
    Rejected,
    StepFailed,
    StopProcessing,
    TransientError,
    WaitTimeout,
)
from keylane.evidence import Checked, GuardrailResult, progress
from keylane.files import ToolFile
from keylane.project.tools import Happened, NotHappened, tool

if TYPE_CHECKING:
    from keylane.agents.run import Run
    from keylane.client.asynchronous import AsyncClient
    from keylane.client.blocking import Client
    from keylane.engine.migration import StoredStep

__all__ = [
    "AbortTool",
    "AsyncClient",
    "Checked",
    "Client",
    "GuardrailResult",
    "Happened",
    "NotHappened",
    "PermanentError",
    "Rejected",
    "Run",
    "StepFailed",
    "StopProcessing",
    "StoredStep",
    "ToolFile",
    "TransientError",
    "WaitTimeout",
    "progress",
    "tool",
]

# These bring in the runtime or httpx, which a program that only reports receipts has no use for.
_LATE = {
    "AsyncClient": "keylane.client.asynchronous",
    "Client": "keylane.client.blocking",
    "Run": "keylane.agents.run",
    "StoredStep": "keylane.engine.migration",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'keylane' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LATE[name]), name)
