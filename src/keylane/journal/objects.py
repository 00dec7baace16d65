"""Models, dataclasses and their like: their classes by name, their fields, and rebuilding them."""

import dataclasses
import functools
import importlib
import operator
import sys
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import msgspec
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

USE_VALUES = (
    "Use the standard library's value types, a dataclass or a pydantic model, and keep clients "
    "and other live objects inside the tools"
)
# Only these factories are called to compare: another may read the clock, or draw a number.
_EMPTY = (list, dict, set, tuple, frozenset, str)
_NO_DEFAULT = object()
_LIBRARIES = sys.stdlib_module_names | {"pydantic"}
_ALIASES: dict[Any, str] = {type(None): "None", Any: "Any", ...: "...", typing.Union: "Union"}
_ALIASES[types.UnionType] = "|"
_NAMED = {name: value for value, name in _ALIASES.items()}


class Refused(Exception):
    """A value that would not come back equal and of the same type."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.path: list[object] = []  # to the part that is at fault


class _Field(NamedTuple):
    default: Any = _NO_DEFAULT
    factory: Callable[..., Any] | None = None
    info: FieldInfo | None = None

    def make_default(self, others: dict[str, Any]) -> Any:
        if self.info and self.factory:
            return self.info.get_default(call_default_factory=True, validated_data=others)
        return self.factory() if self.factory else deepcopy(self.default)

    def is_default(self, value: Any) -> bool:
        default = self.factory() if self.factory and self.factory in _EMPTY else self.default
        return type(default) is type(value) and bool(default == value)


def name_of(kind: Any) -> Any:
    """`module:Class`. A generic model is a list: its origin, then its arguments."""
    if kind in _ALIASES:
        return _ALIASES[kind]
    generic = getattr(kind, "__pydantic_generic_metadata__", None) or {}
    if origin := generic.get("origin"):
        with suppress(Refused, LookupError, TypeError):
            if class_named(whole := [name_of(origin), *map(name_of, generic["args"])]) is kind:
                return whole
        return [name_of(origin), {"titled": kind.__name__}]
    if origin := typing.get_origin(kind):
        return [name_of(origin), *map(name_of, typing.get_args(kind))]
    if not isinstance(kind, type):
        raise Refused(f"it rests on a {type(kind).__name__} that has no name. {USE_VALUES}")
    module, name = kind.__module__, kind.__qualname__
    top = module.partition(".")[0]
    if top in _LIBRARIES and vars(sys.modules[top]).get(name) is kind:
        return f"{top}:{name}"  # their inner modules differ between versions
    home = sys.modules.get(module)
    if _find(home, name) is not kind:  # as with `Point = namedtuple("P", ...)`
        assigned = (each for each, value in vars(home or object).items() if value is kind)
        name = next(assigned, name)
    return f"{module}:{name}"


def short_name(name: Any) -> str:
    return short_name(name[0]) if isinstance(name, list) else str(name).rpartition(":")[2]


def _find(module: object, name: str) -> Any:
    return functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), module)


def class_named(name: Any) -> Any:
    if isinstance(name, list) and isinstance(name[-1], dict):
        # Its arguments have no names, so the project's code must have made it already.
        made = class_named(name[0]).__subclasses__()
        if not (same := [each for each in made if each.__name__ == name[-1]["titled"]]):
            raise LookupError(f"name {name[-1]['titled']} in an annotation, or at the top level")
        return same[0]
    if isinstance(name, list):
        arguments = tuple(map(class_named, name[1:]))
        if name[0] == "|":
            return functools.reduce(operator.or_, arguments)
        return class_named(name[0])[arguments]
    if name in _NAMED:
        return _NAMED[name]
    module, _, inner = name.partition(":")
    if not isinstance(found := _find(importlib.import_module(module), inner), type):
        raise LookupError(f"it is not defined at the top level of {module}")
    return found


def has_fields(kind: type) -> bool:
    return (
        issubclass(kind, BaseModel | msgspec.Struct)
        or dataclasses.is_dataclass(kind)
        or hasattr(kind, "__attrs_attrs__")
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


@functools.lru_cache(maxsize=1024)
def _fields(kind: Any) -> dict[str, _Field]:
    if hasattr(kind, "__pydantic_fields__"):
        return {
            name: _Field() if it.is_required() else _Field(_default(it), it.default_factory, it)
            for name, it in kind.__pydantic_fields__.items()
            if not it.init_var
        }
    if issubclass(kind, tuple):
        return {name: _Field(kind._field_defaults.get(name, _NO_DEFAULT)) for name in kind._fields}
    if hasattr(kind, "__attrs_attrs__"):
        return {each.name: _Field() for each in kind.__attrs_attrs__}
    is_struct = issubclass(kind, msgspec.Struct)
    absent = msgspec.NODEFAULT if is_struct else dataclasses.MISSING
    every: Any = msgspec.structs.fields(kind) if is_struct else dataclasses.fields(kind)
    return {
        each.name: _Field(
            _NO_DEFAULT if each.default is absent else each.default,
            None if each.default_factory is absent else each.default_factory,
        )
        for each in every
    }


def _default(field: FieldInfo) -> Any:
    if field.validate_default and not field.default_factory:
        with suppress(Exception):  # its type may be one that only its own model can check
            return TypeAdapter(field.rebuild_annotation()).validate_python(field.default)
    return field.default


def parts(value: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """All of its state, in groups that `convert` is applied to."""
    kind: Any = type(value)
    fields, own = _fields(kind), getattr(value, "__dict__", {})
    if isinstance(value, BaseModel):  # reading a deprecated field would warn
        values = {name: own[name] for name in fields if name in own}
    else:
        values = {name: getattr(value, name) for name in fields if hasattr(value, name)}
    unset = [
        name for name in values if name not in getattr(value, "__pydantic_fields_set__", values)
    ]
    slots = (name for base in kind.__mro__ for name in _slots(base) if hasattr(value, name))
    others = own | {name: getattr(value, name) for name in slots if not name.startswith("__")}
    attributes = {
        name: each
        for name, each in others.items()
        if not (name in fields or name.startswith("__") or _is_spare(kind, name, each, convert))
    }
    groups = {
        "fields": values,
        "attributes": attributes or None,
        "extra": getattr(value, "__pydantic_extra__", None),
        "private": getattr(value, "__pydantic_private__", None),
    }
    found = {group: convert(pieces) for group, pieces in groups.items() if pieces is not None}
    defaults = [name for name in values if name in unset or fields[name].is_default(values[name])]
    return found | {"defaults": defaults} | ({"unset": unset} if unset else {})


def _slots(kind: type) -> list[str]:
    return [name for name, it in vars(kind).items() if isinstance(it, types.MemberDescriptorType)]


def _is_spare(kind: type, name: str, value: Any, convert: Callable[[Any], Any]) -> bool:
    """A cached client is left out, and is made again when it is next asked for."""
    try:
        if isinstance(getattr(kind, name, None), functools.cached_property):
            convert(value)
    except Refused:
        return True
    return False


def rebuild(kind: Any, stored: dict[str, Any]) -> Any:
    """A field that the class has gained takes its default, and one that it has lost is dropped."""
    if not has_fields(kind):
        raise TypeError("it is another kind of class now")
    values, had = {}, stored["fields"]
    for name, field in _fields(kind).items():
        if name in had:
            values[name] = had[name]
        elif field.factory is None and field.default is _NO_DEFAULT:
            raise LookupError(f"it has no value for its field {name!r}")
        else:
            values[name] = default = field.make_default(values)
            if field.factory and field.make_default(values) != default:
                raise LookupError(f"the default of its new field {name!r} varies between replays")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values.values())
    if issubclass(kind, msgspec.Struct):
        made: Any = kind(**values)
        for name, value in values.items():  # whatever its `__post_init__` did to them
            msgspec.structs.force_setattr(made, name, value)
        return made
    made = object.__new__(kind)
    state = values | stored.get("attributes", {})
    if issubclass(kind, BaseModel):
        state = _model_state(kind, state, stored)
    for name, value in state.items():
        object.__setattr__(made, name, value)
    return made


def _model_state(kind: Any, values: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    given = (values.keys() & stored["fields"].keys()) - set(stored.get("unset", ()))
    state = {"__dict__": values, "__pydantic_fields_set__": given | set(stored.get("extra", ()))}
    if kind.__pydantic_root_model__ and not kind.__private_attributes__:
        return state
    return state | {f"__pydantic_{part}__": stored.get(part) for part in ("extra", "private")}
