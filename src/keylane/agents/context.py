"""The `context` that users' functions are given, and what they add to it."""

from typing import Any

from msgspec import Raw

from keylane.engine.step import Step
from keylane.journal.values import decode, encode
from keylane.messages.commands import Event

_RUNTIME_FIELDS = frozenset(
    ("run_id", "agent_name", "connector_id", "timestamp", "retry_of", "payload", "operation_id")
)


class Context(dict[str, Any]):
    """A copy for one call, so that only what is stored with a step can reach later ones."""

    def __init__(
        self, event: Event, added: dict[str, Any], agent_name: str, payload: bytes | Raw
    ) -> None:
        super().__init__(decode(encode(added, "the context")) if added else ())
        self.update(event.context(), agent_name=agent_name)
        self["payload"] = decode(payload)
        self._before = dict(added)

    def changes(self) -> dict[str, Any]:
        """The fields that the call has set."""
        return {
            name: value
            for name, value in self.items()
            if name not in _RUNTIME_FIELDS
            and (name not in self._before or self._before[name] != value)
        }

    async def keep(self, step: Step) -> None:
        if changed := self.changes():
            step.context = await step.values.store(changed, "the context")
