"""The `context` that users' functions are given, and what they add to it."""

from typing import Any

from keylane.runs.execution import Execution
from keylane.runs.step import Step
from keylane.runs.values import decode, encode

_RUNTIME_FIELDS = frozenset(
    ("run_id", "agent_name", "connector_id", "timestamp", "retry_of", "payload", "operation_id")
)


class Context(dict[str, Any]):
    """A copy for one call, so that only what is stored with a step can reach later ones."""

    def __init__(self, execution: Execution, agent_name: str, payload: bytes) -> None:
        added = execution.replay.added
        super().__init__(decode(encode(added, "the context")) if added else ())
        self.update(execution.record.event.context(), agent_name=agent_name)
        self["payload"] = decode(payload)
        self._before = dict(added)

    async def keep(self, step: Step) -> None:
        """Store the fields that the call has set, with its step."""
        changed = {
            name: value
            for name, value in self.items()
            if name not in _RUNTIME_FIELDS
            and (name not in self._before or self._before[name] != value)
        }
        if changed:
            step.context = await step.execution.values.store(changed, "the context")
