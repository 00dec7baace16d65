"""Tells callables of one name apart: by the object of a method, or by what a closure holds."""

import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

from keylane.errors import StepFailed
from keylane.journal.exact import essence
from keylane.journal.requests import UNKNOWN_OWNER, UNNAMED_OWNER
from keylane.journal.values import arguments_digest, decode, pack
from keylane.project import wrappers
from keylane.project.code import ProjectCode
from keylane.project.tools import Tool
from keylane.scrubbing import scrub

MAX_SEARCHED = 5000  # values, in the search for an object's name
_SCALARS = (str, bytes, int, float, bool, type(None))


def owners_of(tool: Tool, held: list[Any]) -> tuple[str, ...]:
    """`held` is what else the call depends on, beside the arguments that a replay compares."""
    function = tool.function
    bound = getattr(function, "__self__", None)
    if bound is not None and not (tool.is_assigned or inspect.ismodule(bound)):
        held = [*held, bound]
    elif tool.is_anonymous or _is_made_on_the_spot(tool):
        held = [*held, function]
    if not held:
        return ()
    if len(held) == 1 and (names := _names(held[0])):
        return names
    marks = [_mark(each, 3) for each in held]
    return (UNKNOWN_OWNER if None in marks else UNNAMED_OWNER + arguments_digest(marks),)


def _is_made_on_the_spot(tool: Tool) -> bool:
    """A wrapper of the project's that bears another function's name, through `wraps`."""
    function: Any = tool.function
    if tool.is_assigned or not (inspect.isfunction(function) and function.__closure__):
        return False
    found = getattr(sys.modules.get(function.__module__), function.__qualname__, function)
    return found is not function and _is_projects(function.__globals__.get("__name__", ""))


def _mark(value: Any, depth: int) -> Any:
    """What it is, as JSON, or None if that cannot be told."""
    if (state := state_of(value)) is not None:
        return state
    if inspect.isfunction(value) and not (Tool.of(value).is_anonymous or value.__closure__):
        return Tool.of(value).name
    if names := _names(value):
        return names[0]
    if inspect.isfunction(value):
        code = value.__code__
        parts: list[Any] = [code.co_code, code.co_names, [repr(each) for each in code.co_consts]]
        parts += [*wrappers.captured(value).values(), *(value.__defaults__ or ())]
        parts += (value.__kwdefaults__ or {}).values()
    elif inspect.ismethod(value):
        parts = [value.__qualname__, value.__self__]
    elif hasattr(value, "__dict__") and _is_projects(type(value).__module__):
        parts = [type(value).__qualname__, *vars(value), *vars(value).values()]
    else:
        return None
    marks = [_mark(each, depth - 1) for each in parts] if depth else [None]
    return None if None in marks else marks


def state_of(value: Any) -> list[Any] | None:
    try:
        packed = pack([value], "it", stored=False)
    except StepFailed:
        return None
    state: list[Any] = essence(packed.tree or decode(packed.json))
    return state


def _project() -> ProjectCode | None:
    return next((each for each in sys.meta_path if isinstance(each, ProjectCode)), None)


def _is_projects(module: str) -> bool:
    return bool((code := _project()) and module in code.files)


_named: dict[int, tuple[Any, tuple[str, ...]]] = {}  # by id, with the object, which keeps that id


def _names(wanted: Any) -> tuple[str, ...]:
    """Where the project's modules keep the object, as in `tools.shops.SHOPS['us']`."""
    if inspect.isclass(wanted):
        return (f"{wanted.__module__}.{wanted.__qualname__}",)
    if type(wanted) is dict:  # a model's private attributes
        return ()
    if id(wanted) not in _named:
        found = (name for name, value in islice(_globals(), MAX_SEARCHED) if value is wanted)
        if not (names := tuple(scrub(name)[:300] for name in found)):
            return ()
        if len(_named) >= 1024:
            _named.clear()
        _named[id(wanted)] = wanted, names
    return _named[id(wanted)][1]


def _globals() -> Iterator[tuple[str, Any]]:
    """Each of the project's globals, then what those hold, three levels down."""
    code = _project()
    modules = sorted(name for name in (code.files if code else ()) if name in sys.modules)
    level = [pair for name in modules for pair in _members(name, vars(sys.modules[name]), ".{}")]
    for _ in range(4):
        yield from level
        inner = (pair for name, value in level for pair in _inside(name, value))
        level = list(islice(inner, MAX_SEARCHED))


def _inside(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return _members(name, value, "[{!r}]")
    if isinstance(value, list | tuple):
        return _members(name, dict(enumerate(value[:1000])), "[{}]")
    if isinstance(value, ModuleType | type | logging.Logger) or inspect.isroutine(value):
        return []
    with suppress(AttributeError):  # a lazy proxy would do work for any other way of asking
        return _members(name, object.__getattribute__(value, "__dict__"), ".{}")
    return []


def _members(name: str, members: dict[Any, Any], form: str) -> list[tuple[str, Any]]:
    return [
        (name + form.format(key), value)
        for key, value in islice(dict.copy(members).items(), 1000)
        if not isinstance(value, _SCALARS) and not str(key).startswith("__")
        if " at 0x" not in repr(key)
    ]
