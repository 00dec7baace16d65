"""Brings a call's change into the objects that a workflow holds, as if it had been made there."""

from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any

from keylane.engine.state.trees import name_of
from keylane.journal import exact, objects
from keylane.journal.state.patches import Path


def graft(held: Any, new: Any, path: Path, rebound: Collection[Path]) -> Any:
    """`held`, changed to equal `new` if it can be. Otherwise `new`."""
    kind = type(held)
    if kind is not type(new) or path in rebound:
        return new
    if isinstance(held, dict):
        graft_keys(held, new, path, rebound)
    elif kind is list:
        held[:] = _items(held, new)
    elif kind is deque and held.maxlen == new.maxlen:
        items = _items([*held], [*new])
        held.clear()
        held += items
    elif kind is set:
        held.intersection_update(new)
        held.update(new)
    elif objects.has_fields(kind) and not _is_frozen(kind):
        for name in _attributes(new):
            part = graft(getattr(held, name, None), getattr(new, name), (), ())
            object.__setattr__(held, name, part)
    else:
        return new
    return held


def graft_keys(
    held: dict[Any, Any],
    new: dict[Any, Any],
    path: Path,
    rebound: Collection[Path],
    only: Collection[str] | None = None,
) -> None:
    """The dict is not rebuilt unless it must be, for the workflow may be in a loop over it."""
    for key in [key for key in held if key not in new]:
        del held[key]
    for key, value in new.items():
        name = name_of(key)
        if key not in held:
            held[key] = value
        elif only is None or name in only:
            held[key] = graft(held[key], value, (*path, name), rebound)
    if [*held] != [*new]:
        for key in new:
            held[key] = held.pop(key)


def _is_frozen(kind: Any) -> bool:
    return kind.__hash__ not in (None, object.__hash__)


def _attributes(value: Any) -> list[str]:
    slots = (name for base in type(value).__mro__ for name in getattr(base, "__slots__", ()))
    names = (*getattr(value, "__dict__", ()), *slots)
    return [it for it in names if it not in ("__dict__", "__weakref__") and hasattr(value, it)]


def _items(held: list[Any], new: list[Any]) -> list[Any]:
    """An item that has only moved keeps its object. So does one that was changed in its place."""
    olds, news = ([exact.sorted_json(exact.to_exact(it)) for it in each] for each in (held, new))
    kept = {at: at for at, text in enumerate(news[: len(olds)]) if text == olds[at]}
    places: dict[bytes, deque[int]] = defaultdict(deque)
    for at, text in enumerate(olds):
        if at not in kept:
            places[text].append(at)
    moved = {
        at: places[it].popleft() for at, it in enumerate(news) if at not in kept and places[it]
    }
    items = [*new]
    for at, origin in (kept | moved).items():
        items[at] = graft(held[origin], new[at], (), ())
    if not moved and len(new) >= len(held):
        for at in set(range(len(held))) - kept.keys():
            items[at] = graft(held[at], new[at], (), ())
    return items
