"""The built-in tools that a project's own tools can await."""

from typing import Any

from keylane.project.builtin.triggers import trigger_agent, trigger_agent_at
from keylane.project.connic import is_connic_tool, not_supplied

__all__ = ["trigger_agent", "trigger_agent_at"]


def __getattr__(name: str) -> Any:
    if is_connic_tool(name):
        raise ImportError(f"{not_supplied(name)}. Import your own with `from tools import {name}`")
    raise AttributeError(f"module 'keylane.tools' has no attribute {name!r}")
