"""The `context` that users' functions are given, and what they add to it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from msgspec import Raw

from keylane.engine.supplied import LOST
from keylane.engine.values import Values
from keylane.journal.entries import Stored
from keylane.journal.values import decode
from keylane.messages.commands import Event

_RUNTIME_FIELDS = frozenset(
    ("run_id", "agent_name", "connector_id", "timestamp", "retry_of", "payload", "operation_id")
)


class Context(dict[str, Any]):
    """A copy for one call, so that only what is stored with a step can reach later ones."""

    def __init__(
        self, event: Event, added: dict[str, Any], agent_name: str, payload: bytes | Raw
    ) -> None:
        super().__init__(event.context_with(deepcopy(added)) if added else event.context())
        self["agent_name"] = agent_name
        self["payload"] = decode(payload)
        self._before = dict(added)
        if event.decided:
            self._before |= event.decided.context()
        if event.tenant is not None:
            self._before.setdefault("tenant", event.tenant)

    def offer(self, **fields: Any) -> None:
        """For this call alone. A field that the project has set itself is left as it is."""
        for name in fields.keys() - self.keys():
            self[name] = self._before[name] = fields[name]

    def changes(self) -> dict[str, Any]:
        """The fields that the call has set."""
        before = self._before
        return {
            name: value
            for name, value in list(self.items())
            if name not in _RUNTIME_FIELDS
            if name not in before or type(before[name]) is not type(value) or before[name] != value
        }

    def outcome(self) -> Any:
        """Of a call in another process, for `adopt` in the run's own."""
        return self.changes()

    def adopt(self, outcome: Any) -> None:
        self.update(outcome)

    async def stored(self, values: Values) -> Stored | None:
        changed = self.changes()
        return await values.store(changed, "the context", exact=True) if changed else None


class ContextWithGaps(Context):
    """Reading a field that a cut-off call may have set is an error, and never a default."""

    lost: dict[str, str]  # with the tool that sets each
    on_miss: Callable[[], None]  # so that a retry asks for the field, even if the error is caught

    def __getstate__(self) -> dict[str, Any]:
        missed: list[bool] = []
        return vars(self) | {"_missed": missed, "on_miss": lambda: missed.append(True)}

    def outcome(self) -> Any:
        return self.changes(), vars(self).get("_missed")

    def adopt(self, outcome: Any) -> None:
        changes, missed = outcome
        self.update(changes)
        if missed:
            self.on_miss()

    def __contains__(self, name: object) -> bool:
        if not (found := super().__contains__(name)) and name in self.lost:
            self.on_miss()
            raise RuntimeError(
                f"the context's {name} {LOST} {self.lost[str(name)]}. Retry the run, and set the "
                "field in its `reconcile` or with `keylane effects resolve --context`"
            )
        return found

    def __missing__(self, name: str) -> Any:
        self.__contains__(name)
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def setdefault(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else super().setdefault(name, default)
