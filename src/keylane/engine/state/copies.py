"""The copy of the state that one call is given, and what the call has done to it."""

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from keylane.engine.state import trees
from keylane.errors import StepFailed
from keylane.journal.entries import Stored
from keylane.journal.exact import NotingDict
from keylane.journal.state.patches import Edit, Patch, Path, Tree, edits_between, patched
from keylane.journal.values import encode

STATE = "state"  # its field in a context
Parts = dict[Any, tuple[Any, "Parts"]]
_SCALARS = (str, int, float, bool, type(None))


def with_state(fields: Stored | None, change: Stored | None) -> Stored | None:
    """A call's stored context, with the change of state that another has."""
    if not (fields and change and change.state):
        return fields or change
    secrets = tuple(sorted({*fields.secrets, *change.state.secrets}))
    return structs.replace(fields, state=change.state, secrets=secrets)


class StateCopy:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._given = NotingDict(trees.value_of(tree))
        self._parts = _parts(self._given)
        self.value: Any = self._given  # the call may put anything in its place

    def patch(self) -> Patch | None:
        try:
            tree = trees.tree_of(self.value)
            defaults = trees.tree_of(self._given.defaults if self.value is self._given else {})
            made = [Edit("default", (name,), it) for name, it in defaults.items() if name in tree]
            made = [edit for edit in made if edit.path[0] not in self._tree]
            edits = (*made, *edits_between(patched(self._tree, made)[0], tree))
            # A smaller change is kept, so that a retry can apply it once there is room.
            if len(encode(edits, "the state")) > trees.MAX_STATE_BYTES:
                trees.require_room(tree)
        except StepFailed as refusal:
            return Patch(refused=str(refusal))
        changed = {edit.path[0] for edit in edits}
        rebound = (path for path in _rebound(self._parts, self.value, ()) if path[0] in changed)
        secrets = tuple(sorted(trees.secrets_of(tree) - trees.secrets_of(self._tree)))
        return Patch(edits, tuple(rebound), None, secrets) if edits else None


def _parts(value: Any) -> Parts:
    members = value.items() if isinstance(value, dict) else ()
    return {key: (each, _parts(each)) for key, each in members if type(each) not in _SCALARS}


def _rebound(parts: Parts, value: Any, path: Path) -> Iterator[Path]:
    for key, (given, inner) in parts.items():
        if value.get(key, given) is not given:
            yield *path, trees.name_of(key)
        elif inner:
            yield from _rebound(inner, given, (*path, trees.name_of(key)))
