"""The difference between two trees (see `engine.state.trees`), and how it is applied to a third.

Each edit says what it expects to find. So edits of different parts can be made in any order, and
one whose part someone else has changed is known for a conflict. This is a stored format.
"""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any, Literal

import msgspec
from msgspec import Struct

Tree = dict[str, Any]
Path = tuple[str, ...]

TAG = "$"
_SETS = ("set", "frozenset")
_COMPOSITE = (None, *_SETS, "defaultdict", "namespace", "object", "container")
_SHIFTS_TRIED = 8
_MISSING: Any = object()
_encode = msgspec.json.Encoder().encode


class Edit(Struct, frozen=True, array_like=True, gc=False):
    kind: Literal[
        "set",
        "drop",
        "default",  # as `setdefault`
        "last",  # moves a key to the end of its dict
        "extend",  # a text
        "append",  # to a list
        "splice",  # its value is a place in a list, how many items go there, and those that come
    ]
    path: Path
    value: Any = None
    was: str | None = None  # the digest of what it replaces


class Patch(Struct, frozen=True, omit_defaults=True, gc=False):
    """What one call did to the state."""

    edits: tuple[Edit, ...] = ()
    rebound: tuple[Path, ...] = ()  # where it put another object, and left the old one as it was
    refused: str | None = None  # why its change cannot be stored
    secrets: tuple[str, ...] = ()


def same(one: Any, other: Any) -> bool:
    """In Python, 1 equals 1.0 and True, and a dict's order does not count."""
    return one is other or (one == other and _encode(one) == _encode(other))


def _digest(value: Any) -> str | None:
    return None if value is _MISSING else blake2b(_encode(value), digest_size=12).hexdigest()


def _alike(*nodes: Any) -> bool:
    """Whether they are containers of one kind, which can be compared part by part."""
    if any(type(each) is not dict for each in nodes):
        return False
    kinds = {(each.get(TAG), each.get("class") if TAG in each else None) for each in nodes}
    return len(kinds) == 1 and nodes[0].get(TAG) in _COMPOSITE


def edits_between(old: Any, new: Any, path: Path = (), ordered: bool = True) -> Iterator[Edit]:
    if same(old, new):
        return
    if _alike(old, new):
        yield from _dict_edits(old, new, path, ordered)
    elif type(old) is type(new) is list:
        yield from _list_edits(old, new, path)
    elif type(old) is type(new) is str and old and new.startswith(old):
        yield Edit("extend", path, new[len(old) :], _digest(old))
    else:
        yield Edit("set", path, new, _digest(old))


def _dict_edits(old: Tree, new: Tree, path: Path, ordered: bool) -> Iterator[Edit]:
    for name in old:
        if name not in new:
            yield Edit("drop", (*path, name), None, _digest(old[name]))
    remaining, has_order = iter(old), new.get(TAG) not in _SETS
    for name, value in new.items():
        in_place = name in remaining  # which is used up by the first key that is new, or has moved
        yield from edits_between(old.get(name, _MISSING), value, (*path, name), has_order)
        if ordered and not in_place and name in old:
            yield Edit("last", (*path, name))


def _list_edits(old: list[Any], new: list[Any], path: Path) -> Iterator[Edit]:
    def splice(start: int, end: int, items: list[Any]) -> Edit:
        return Edit("splice", path, [start, end - start, items], _digest(old[start:end]))

    olds, news = [*map(_encode, old)], [*map(_encode, new)]
    differing = [at for at, pair in enumerate(zip(olds, news, strict=False)) if pair[0] != pair[1]]
    head = differing[0] if differing else min(len(old), len(new))
    starts = islice(
        (at for at, each in enumerate(olds) if at and [each] == news[:1]), _SHIFTS_TRIED
    )
    if len(new) >= len(old) and len(differing) <= len(old) // 2:
        yield from (splice(at, at + 1, [new[at]]) for at in differing)
        added = new[len(old) :]
    elif shift := next((at for at in starts if olds[at:] == news[: len(old) - at]), 0):
        yield splice(0, shift, [])
        added = new[len(old) - shift :]
    else:
        tail, added = 0, []
        while head + tail < min(len(old), len(new)) and olds[-1 - tail] == news[-1 - tail]:
            tail += 1
        if head and head + tail == len(old):  # an insertion is known by the item before it
            head -= 1
        yield splice(head, len(old) - tail, new[head : len(new) - tail])
    if added:
        yield Edit("append", path, added)


def patched(tree: Tree, edits: Iterable[Edit]) -> tuple[Tree, list[Path]]:
    """A new tree, and the paths of the edits that conflict and were left out."""
    result = dict(tree)
    own: dict[int, Any] = {id(result): result}  # the copies, which may be changed

    def opened(parent: Tree, name: str) -> Any:
        if id(child := parent.get(name)) not in own and type(child) in (dict, list):
            child = parent[name] = child.copy()  # type: ignore[union-attr]
            own[id(child)] = child
        return child

    def fits(edit: Edit) -> bool:
        parent, name = result, edit.path[-1]
        for each in edit.path[:-1]:
            if type(parent := opened(parent, each)) is not dict:
                return False
        if edit.kind in ("append", "splice"):
            return type(items := opened(parent, name)) is list and _edit_list(items, edit)
        found = parent.get(name)
        if edit.kind == "set" and not edit.was and _alike(found, edit.value, {}):  # both made it
            return all([fits(each) for each in edits_between({}, edit.value, edit.path)])  # noqa: C419
        return _edit_dict(parent, name, edit)

    return result, [edit.path for edit in edits if not fits(edit)]


def _edit_list(items: list[Any], edit: Edit) -> bool:
    start, count, new = edit.value if edit.kind == "splice" else (len(items), 0, edit.value)
    if edit.was and _digest(items[start : start + count]) != edit.was:
        return False
    items[start : start + count] = new
    return True


def _edit_dict(parent: Tree, name: str, edit: Edit) -> bool:
    found = parent.get(name, _MISSING)
    if edit.kind == "default":
        parent.setdefault(name, edit.value)
    elif edit.kind == "last":
        parent.update({} if found is _MISSING else {name: parent.pop(name)})
    elif _digest(found) != edit.was:
        if edit.kind == "drop":
            return found is _MISSING
        # Two calls may set one flag or word. Two that arrive at one number have lost a count.
        return edit.kind == "set" and _is_word(edit.value) and same(found, edit.value)
    elif edit.kind == "drop":
        del parent[name]
    else:
        parent[name] = found + edit.value if edit.kind == "extend" else edit.value
    return True


def _is_word(value: Any) -> bool:
    """Text with a digit may be a sum, a date or a serial number that was worked out."""
    if isinstance(value, str):
        return not any(map(str.isdigit, value))
    return isinstance(value, bool | None)


def amended(before: Any, first: Any, second: Any) -> Any:
    """What a first run made of `before`, but as a second has it wherever that changed it too."""
    if same(before, second):
        return first
    if before is _MISSING and _alike(first, second, {}):
        before = {}
    if not _alike(before, first, second):
        return second
    parts = (
        (name, amended(*(each.get(name, _MISSING) for each in (before, first, second))))
        for name in first | second
    )
    return {name: part for name, part in parts if part is not _MISSING}
