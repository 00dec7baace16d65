"""The `context` that users' functions are given, and what they add to it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from msgspec import Raw

from keylane.engine.state.copies import STATE, StateCopy, with_state
from keylane.engine.state.trees import value_of
from keylane.engine.supplied import LOST
from keylane.engine.values import Values
from keylane.journal.entries import Stored
from keylane.journal.state.patches import Patch, Tree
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

    def whole(self) -> dict[str, Any]:
        """For conditions and prompts."""
        return dict(self)

    def state_change(self) -> Stored | None:
        """What the call has done to the key's state, as a stored context with no fields."""
        return None

    def forget_state_change(self) -> None:
        pass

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


class ContextWithState(ContextWithGaps):
    """`state` is there only if asked for by name, so a logged or returned context lacks it."""

    _tree: Tree
    _copy: StateCopy | None = None
    _adopted: tuple[Patch | None] | None = None

    def begin_with(self, tree: Tree) -> None:
        """A field of that name, from before the agent had state, does not count."""
        self._tree = tree
        self.forget_state_change()

    def _own_copy(self) -> StateCopy:
        self._copy = self._copy or StateCopy(self._tree)
        if dict.__contains__(self, STATE):  # as `update` has put it there
            self._copy.value = super().pop(STATE)
        return self._copy

    def __contains__(self, name: object) -> bool:
        return name == STATE or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self._own_copy().value if name == STATE else super().__missing__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name == STATE:
            self._own_copy().value = value
        else:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, /, *default: Any) -> Any:
        """Without its state, the key has an empty one."""
        if name != STATE:
            return super().pop(name, *default)
        state, self[STATE] = self[STATE], {}
        return state

    def copy(self) -> dict[str, Any]:
        return dict(self) | {STATE: self[STATE]}

    __copy__ = copy

    def whole(self) -> dict[str, Any]:
        return dict(self) | {STATE: value_of(self._tree)}

    def changes(self) -> dict[str, Any]:
        return {name: value for name, value in super().changes().items() if name != STATE}

    def _patch(self) -> Patch | None:
        if self._adopted:
            return self._adopted[0]
        return self._own_copy().patch() if self._copy or dict.__contains__(self, STATE) else None

    def state_change(self) -> Stored | None:
        patch = self._patch()
        return Stored(Raw(b"{}"), secrets=patch.secrets, state=patch) if patch else None

    def forget_state_change(self) -> None:
        super().pop(STATE, None)
        self._copy = self._adopted = None

    def outcome(self) -> Any:
        return super().outcome(), self._patch()

    def adopt(self, outcome: Any) -> None:
        super().adopt(outcome[0])
        self._adopted = (outcome[1],)

    async def stored(self, values: Values) -> Stored | None:
        return with_state(await super().stored(values), self.state_change())
