"""One annotation of a user's function, and values as the type that it names."""

import collections.abc
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError
from typing_extensions import TypedDict, is_typeddict

from keylane.errors import ArgumentError
from keylane.project.wrappers import without_presets

ORIGIN = "_kafka"
EVENTS = "_events"
_MAX_ERRORS = 10
_CONSTRAINTS = (
    *("greater_than", "less_than", "multiple_of", "too_", "string_too_", "string_pattern"),
    *("decimal_max", "decimal_whole", "timezone_", "value_error", "assertion_error"),
)
_JSON_TYPES = (Any, object, str, int, float, bool, None, type(None), list, dict)
_JSON_CONTAINERS = (list, dict, typing.Union, types.UnionType)
_ABSTRACT = (collections.abc.Iterable, collections.abc.Collection, collections.abc.Sequence)


class BrokenConstraint(ArgumentError):
    """The value is of the right type, but outside what the annotation allows."""


def namespace_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Where the names in its annotations are looked up."""
    function = inspect.unwrap(without_presets(function))
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = type(function).__call__
    return getattr(function, "__globals__", {})


def resolved(annotation: Any, namespace: dict[str, Any], *, open_dicts: bool = False) -> Any:
    """The annotation, or Any where JSON cannot be checked against it."""
    if annotation is inspect.Parameter.empty:
        return Any

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    try:
        found = typing.get_type_hints(holder, namespace, include_extras=True)["value"]
        found = _portable(found, open_dicts)
        TypeAdapter(found).json_schema()
    except Exception:  # an annotation is any expression, and may fail in any way
        return Any
    return found


def validated(adapter: TypeAdapter[Any], value: Any, by_name: bool | None = None) -> Any:
    """JSON as the adapter's type. Raises `ArgumentError`, with each fault and its place."""
    try:
        try:
            return adapter.validate_python(value, by_name=by_name)
        except ValidationError:
            from jsonschema import Draft202012Validator

            # A strict type refuses the text for a date, though its schema asks for just that.
            if not Draft202012Validator(adapter.json_schema()).is_valid(value):
                raise
            return adapter.validate_python(value, strict=False, by_name=by_name)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}".removeprefix(": ")
            for fault in error.errors()[:_MAX_ERRORS]
        ]
        kinds = [fault["type"] for fault in error.errors()]
        broken = any(kind.startswith(_CONSTRAINTS) for kind in kinds)
        raise (BrokenConstraint if broken else ArgumentError)("; ".join(faults)) from None
    except Exception as error:  # from a validator: pydantic passes most kinds on
        raise ArgumentError(f"a validator raised {type(error).__name__}") from None


class _Room(NamedTuple):
    """What a type for an event takes of its `_kafka`."""

    origin: bool
    headers: bool

    def fitted(self, event: Any) -> Any:
        if type(event) is not dict or ORIGIN not in event:
            return event
        if not self.origin:
            return {name: each for name, each in event.items() if name != ORIGIN}
        if self.headers or type(origin := event[ORIGIN]) is not dict:
            return event
        return event | {ORIGIN: {name: each for name, each in origin.items() if name != "headers"}}


class Annotation:
    def __init__(self, kind: Any) -> None:
        """`kind` has been `resolved`."""
        self._kind = kind
        self.is_json = _is_json(kind)
        self.takes_anything = kind in (Any, object, dict, dict[str, Any], dict[Any, Any])

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._kind)

    @functools.cached_property
    def may_hold_secrets(self) -> bool:
        return not self.is_json and "Secret" in repr(self._adapter.core_schema)

    @functools.cached_property
    def may_hold_decimals(self) -> bool:
        return not self.is_json and "'decimal'" in repr(self._adapter.core_schema)

    @functools.cached_property
    def _schema(self) -> dict[str, Any]:
        return self._adapter.json_schema()

    def _choices_of(self, schemas: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        return [it for each in schemas for it in _choices(each, self._schema.get("$defs", {}))]

    def _room_in(self, schemas: Iterable[dict[str, Any]]) -> _Room:
        taking = [*filter(self._takes_origin, self._choices_of(schemas))]
        origins = self._choices_of(each.get("properties", {}).get(ORIGIN, {}) for each in taking)
        headers = any(_has_room(each, "headers") or _allows_extras(each) for each in origins)
        return _Room(bool(taking), headers)

    @functools.cached_property
    def _room(self) -> _Room:
        return self._room_in([self._schema])

    @functools.cached_property
    def _room_in_events(self) -> _Room | None:
        """None if it has no room for `_events`."""
        lists = self._choices_of(
            each.get("properties", {}).get(EVENTS, {})
            for each in self._choices_of([self._schema])
            if _has_room(each, EVENTS) or _allows_extras(each)
        )
        items = [each.get("items", {}) for each in lists if each.get("type") != "null"]
        return self._room_in(items) if items else None

    @property
    def takes_events(self) -> bool:
        return self.takes_anything or self._room_in_events is not None

    def _takes_origin(self, schema: dict[str, Any]) -> bool:
        """A `TypedDict` allows extras only because `open_dicts` has made it so."""
        return _has_room(schema, ORIGIN) or (_allows_extras(schema) and not _is_keyed(self._kind))

    def without_origin(self, value: Any) -> Any:
        """An event's payload, less what Keylane added and the type has no room for."""
        if self.takes_anything or type(value) is not dict or ORIGIN not in value:
            return value
        if _is_collected(value):
            if (room := self._room_in_events) is None:
                value = {name: each for name, each in value.items() if name != EVENTS}
            else:
                value = value | {EVENTS: [*map(room.fitted, value[EVENTS])]}
        return self._room.fitted(value)

    def fits(self, value: Any) -> bool:
        try:
            return self.convert(value) is value
        except ArgumentError:
            return False

    def parse(self, payload: Any) -> Any:
        """An event's payload as this type, as pydantic reads it. Raises `ArgumentError`."""
        return validated(self._adapter, self.without_origin(payload))

    def convert(self, value: Any) -> Any:
        """JSON as this type, if it is not that already. Raises `ArgumentError`.

        Any other value is checked against the constraints, and is never changed.
        """
        kind = self._kind
        if self.takes_anything or (isinstance(kind, type) and kind in type(value).__mro__):
            return value
        given = self.without_origin(value)
        try:
            fitted = self._adapter.validate_python(given, strict=True, by_name=True)
        except Exception:
            return _merged(given, validated(self._adapter, given, by_name=True))
        return given if fitted == given else _merged(given, fitted)

    @functools.cached_property
    def secret_schema(self) -> dict[str, Any] | None:
        """Its JSON Schema, if that may mark a field as a secret."""
        with suppress(Exception):  # a class may have none, or raise in making it
            return self._adapter.json_schema() if self.may_hold_secrets else None
        return None


def _is_collected(payload: dict[str, Any]) -> bool:
    """An `_events` field of an event's own does not end with the event."""
    events = payload.get(EVENTS)
    newest = events[-1] if type(events) is list and events else None
    return type(newest) is dict and newest.get(ORIGIN) == payload[ORIGIN]


def _has_room(schema: dict[str, Any], name: str) -> bool:
    if "properties" in schema:
        return name in schema["properties"]
    is_object = schema.get("type", "object") == "object"
    return is_object and schema.get("additionalProperties", True) is True


def _allows_extras(schema: dict[str, Any]) -> bool:
    return schema.get("additionalProperties") is True


def _is_keyed(kind: Any) -> bool:
    return is_typeddict(kind) or any(map(_is_keyed, typing.get_args(kind)))


def secrets_by_schema(schema: dict[str, Any], value: Any) -> Iterator[str]:
    """The text in its secret fields, whether or not the rest of the JSON fits."""
    pending = [(schema, value)]
    while pending:
        described, part = pending.pop()
        for each in _choices(described, schema.get("$defs", {})):
            others = each.get("additionalProperties")
            if isinstance(part, dict):
                known = each.get("properties", {})
                inner = [(known.get(name, others), it) for name, it in part.items()]
            else:
                inner = [(each.get("items"), it) for it in part] if type(part) is list else []
            pending += [pair for pair in inner if isinstance(pair[0], dict)]
            if each.get("format") == "password" and isinstance(part, str | int):
                yield str(part)


def _merged(given: Any, converted: Any) -> Any:
    """What was given, with only those parts converted that were JSON, and of another type."""
    kind = type(given)
    if kind not in (*_JSON_TYPES, tuple) or given is None:
        return given
    if kind is dict and type(converted) is dict and given.keys() == converted.keys():
        return {name: _merged(each, converted[name]) for name, each in given.items()}
    if kind in (list, tuple) and type(converted) in (list, tuple) and len(given) == len(converted):
        return (tuple if kind is tuple else type(converted))(map(_merged, given, converted))
    same = type(converted) is kind and kind is not dict
    return given if same or (kind, type(converted)) == (int, float) else converted


def _choices(schema: dict[str, Any], definitions: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        others = {each: value for each, value in definitions.items() if each != name}
        yield from _choices(definitions.get(name, {}), others)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _choices(member, definitions)
    else:
        yield schema


def _is_json(kind: Any) -> bool:
    """Whether JSON values are of this type as they are."""
    origin = typing.get_origin(kind)
    if origin in (*_JSON_CONTAINERS, *_ABSTRACT, collections.abc.Mapping, typing.NotRequired):
        return all(map(_is_json, typing.get_args(kind)))
    if origin is typing.Literal:
        return all(type(each) in _JSON_TYPES for each in typing.get_args(kind))
    if is_typeddict(kind):
        return not typing.is_typeddict(kind) and all(map(_is_json, kind.__annotations__.values()))
    return kind in _JSON_TYPES


def typed_dict(name: str, members: dict[str, Any]) -> Any:
    return TypedDict(name, members)  # type: ignore[operator]


def _portable(annotation: Any, open_dicts: bool) -> Any:
    """With each `typing.TypedDict` rebuilt: pydantic refuses those on Python 3.11 alone.

    With `open_dicts`, they keep keys that they do not name, as they do in plain Python.
    """
    if typing.is_typeddict(annotation) or (open_dicts and is_typeddict(annotation)):
        hints = typing.get_type_hints(annotation, include_extras=True)
        members = {name: _portable(hint, open_dicts) for name, hint in hints.items()}
        for name in annotation.__optional_keys__:
            if typing.get_origin(members[name]) not in (typing.Required, typing.NotRequired):
                members[name] = typing.NotRequired[members[name]]
        rebuilt_dict = typed_dict(annotation.__name__, members)
        if open_dicts:
            rebuilt_dict.__pydantic_config__ = ConfigDict(extra="allow")
        return rebuilt_dict
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if open_dicts and collections.abc.Iterable in (origin, annotation):
        # Pydantic would hand over an iterator in place of the list.
        item = _portable(arguments[0], open_dicts) if arguments else Any
        return list[item] | tuple[item, ...] | set[item] | frozenset[item]  # type: ignore[valid-type]
    rebuilt = tuple(_portable(each, open_dicts) for each in arguments)
    if rebuilt == arguments:
        return annotation
    if origin in (types.UnionType, typing.Union):
        return functools.reduce(operator.or_, rebuilt)
    return origin[rebuilt if len(rebuilt) > 1 else rebuilt[0]]
