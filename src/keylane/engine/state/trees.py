"""A state as a tree: its exact form (`journal.exact`), with every dict and set as a JSON object.

A key that is not plain text is its own JSON, behind `$:`. So one kind of edit serves them all.
This is a stored format.
"""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from keylane.errors import StepFailed
from keylane.journal import exact
from keylane.journal.entries import Artifact
from keylane.journal.state.patches import TAG, Path, Tree
from keylane.journal.values import decode, encode, pack, stored_forms
from keylane.messages.depth import deeper_than

MAX_STATE_BYTES = 256 * 1024
MAX_STATE_DEPTH = 100
_KEY = "$:"
_NAMED_PATHS = 5


def tree_of(state: object) -> Tree:
    """Raises `StepFailed` unless it will come back equal. Its size is not looked at."""
    if not isinstance(state, Mapping):
        raise StepFailed(f"the state must be a dict, not {type(state).__name__}")
    packed = pack(value := dict(state), "the state")
    if deeper_than(packed.json, MAX_STATE_DEPTH):
        raise StepFailed(f"the state is nested more than {MAX_STATE_DEPTH} deep")
    if b'"$artifact"' in packed.json and _holds_file(decode(packed.json)):
        raise StepFailed(
            "the state cannot hold a reference to a file, which is deleted with its run. Keep "
            "its content, or put it in a store of your own"
        )
    if packed.tree is None and b'"$' not in packed.json:
        return dict(decode(packed.json))
    return dict(_from_exact(packed.tree or exact.to_exact(value)))


class TreeMaker:
    """`tree_of` for one state, again and again. A key whose pickle is the same keeps its part."""

    def __init__(self) -> None:
        self._parts: Tree = {}
        self._pickles: dict[str, bytes] = {}

    def of(self, state: dict[Any, Any]) -> Tree:
        try:
            pickles = {name_of(key): pickle.dumps(value) for key, value in state.items()}
        except Exception:  # `tree_of` says what is wrong, if anything is
            return tree_of(state)
        items = zip(pickles.items(), state.items(), strict=False)
        changed = dict(item for (name, data), item in items if self._pickles.get(name) != data)
        parts = self._parts | tree_of(changed)
        self._parts, self._pickles = {name: parts[name] for name in pickles}, pickles
        return self._parts


def value_of(tree: Tree, misfits: list[str] | None = None) -> dict[Any, Any]:
    """A copy. An object that no longer fits its class comes as a dict, and `misfits` is told."""
    data = encode(tree, "the state")
    if b'"$' not in data:
        return dict(decode(data))
    return dict(exact.from_exact(_to_exact(tree), [] if misfits is None else misfits))


def secrets_of(tree: Tree) -> set[str]:
    has_any = b'"$":"secret"' in encode(tree, "the state")
    return exact.secrets_in(_to_exact(tree)) if has_any else set()


def shown(tree: Tree) -> bytes:
    """As JSON, without its secrets."""
    packed = pack(value_of(tree), "the state", stored=False)
    return packed.json if packed.tree is None else stored_forms(packed)[0]


def require_room(tree: Tree) -> None:
    if (size := len(encode(tree, "the state"))) > MAX_STATE_BYTES:
        sizes = {name: len(encode(part, "the state")) for name, part in tree.items()}
        largest = max(sizes, key=sizes.__getitem__)
        raise StepFailed(
            f"the state would take {size:,} bytes, and the limit is {MAX_STATE_BYTES:,}. "
            f"{named([(largest,)])} takes {sizes[largest]:,}"
        )


def name_of(key: object) -> str:
    """Of a dict's key, in a tree."""
    return _name(key if type(key) is str else exact.to_exact(key))


def named(paths: Iterable[Path]) -> str:
    """For a message. Only the state's own keys are named, as a deeper one is often data."""
    names = [*dict.fromkeys(path[0] for path in paths)]
    keys = (each.removeprefix(_KEY) if each.startswith(_KEY) else repr(each) for each in names)
    listed = [f"state[{each:.60}]" for each in keys][:_NAMED_PATHS]
    return ", ".join(listed) + (" and more" if names[_NAMED_PATHS:] else "")


def _holds_file(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(Artifact.parse(value)) or any(map(_holds_file, value.values()))
    return isinstance(value, list) and any(map(_holds_file, value))


def _name(key: Any) -> str:
    is_plain = type(key) is str and not key.startswith(TAG)
    return key if is_plain else _KEY + encode(key, "the state").decode()


def _key(name: str) -> Any:
    return decode(name.removeprefix(_KEY)) if name.startswith(_KEY) else name


def _from_pairs(pairs: Iterable[Any]) -> Tree:
    return {_name(key): _from_exact(each) for key, each in pairs}


def _to_pairs(node: Tree) -> list[list[Any]]:
    return [[_key(name), _to_exact(each)] for name, each in node.items()]


def _from_exact(node: Any) -> Any:
    if type(node) is not dict:
        return [*map(_from_exact, node)] if type(node) is list else node
    match node.get(TAG), node:
        case None, _:
            return _from_pairs(node.items())
        case "dict", _:
            return _from_pairs(node["pairs"])
        case "set" | "frozenset", _:
            return node | {"items": {_name(each): True for each in node["items"]}}
        case "defaultdict" | "namespace", _:
            return node | {"pairs": _from_pairs(node["pairs"])}
        case "made", {"of": [list() | dict() as content, *options]}:  # such as a deque
            return node | {TAG: "container", "of": _from_exact(content), "options": options}
        case "object", _:
            return {name: _from_exact(each) for name, each in node.items()}
    return node


def _to_exact(node: Any) -> Any:
    if type(node) is not dict:
        return [*map(_to_exact, node)] if type(node) is list else node
    match node.get(TAG):
        case None if any(name.startswith(_KEY) for name in node):
            return {TAG: "dict", "pairs": _to_pairs(node)}
        case "set" | "frozenset":
            return node | {"items": [*map(_key, node["items"])]}
        case "defaultdict" | "namespace":
            return node | {"pairs": _to_pairs(node["pairs"])}
        case "container":
            content = [_to_exact(node["of"]), *node["options"]]
            return {TAG: "made", "class": node["class"], "of": content}
        case None | "object":
            return {name: _to_exact(each) for name, each in node.items()}
    return node
