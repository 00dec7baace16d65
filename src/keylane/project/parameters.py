"""A function's parameters as JSON Schema, and JSON arguments as that function's parameters."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python
from typing_extensions import TypedDict

from keylane.errors import ArgumentError
from keylane.project.sources import digest_of

_DOC_KEYWORDS = {"title", "description", "examples", "default"}
_MAX_ERRORS = 10


class Parameters:
    def __init__(self, function: Callable[..., Any], signature: inspect.Signature) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        # The docstring, without the part that describes the parameters.
        self.description, self._notes = _read_docstring(inspect.getdoc(function) or "")
        self._namespace = getattr(inspect.unwrap(function), "__globals__", {})
        every = signature.parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in every)
        self._named = {
            each.name: each
            for each in every
            if each.name != "context" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        members = {name: self._member(parameter) for name, parameter in self._named.items()}
        arguments = _typed_dict("Arguments", members)
        arguments.__pydantic_config__ = ConfigDict(
            extra="allow" if self._takes_any else "forbid", allow_inf_nan=False
        )
        return TypeAdapter(arguments)

    def _member(self, parameter: inspect.Parameter) -> Any:
        annotation = self._checkable(parameter.annotation)
        if isinstance(parameter.default, FieldInfo):  # `limit: int = Field(5, gt=0)`
            return Annotated[annotation, parameter.default]
        if parameter.default is parameter.empty:
            return annotation
        if parameter.default is None:  # `note: str = None` means to allow null
            annotation = annotation | None
        return typing.NotRequired[annotation]

    def _checkable(self, annotation: Any) -> Any:
        """The annotation, or Any where JSON cannot be checked against it."""
        if annotation is inspect.Parameter.empty:
            return Any

        def holder() -> None: ...

        holder.__annotations__ = {"value": annotation}
        try:
            resolved = typing.get_type_hints(holder, self._namespace, include_extras=True)["value"]
            resolved = _portable(resolved)
            TypeAdapter(resolved).json_schema()
        except Exception:  # an annotation is any expression, and may fail in any way
            return Any
        return resolved

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """Their JSON Schema, without `context`."""
        schema = self._adapter.json_schema()
        schema.pop("title", None)
        for name, described in schema["properties"].items():
            described.pop("title", None)
            if name in self._notes:
                described.setdefault("description", self._notes[name])
            if name in self._named:
                described.update(_default(self._named[name]))
        return schema

    @functools.cached_property
    def digest(self) -> str:
        """Changes with their names, types and required-ness, and with nothing else."""
        return digest_of(_without_docs(self._adapter.json_schema()))

    def bind(self, tool_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments, dict):
            raise ArgumentError(f"The arguments of {tool_name} must be a JSON object.")
        if "context" in arguments:
            raise ArgumentError(f"{tool_name} has no argument 'context'; leave it out.")
        try:
            bound: dict[str, Any] = self._adapter.validate_python(arguments)
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}"
                for fault in error.errors()[:_MAX_ERRORS]
            ]
            raise ArgumentError(
                f"Wrong arguments for {tool_name}: {'; '.join(faults)}. "
                f"Its arguments are: {', '.join(self._named) or 'none'}."
            ) from None
        except Exception as error:  # from a validator: pydantic passes most kinds on
            cause = f"a validator raised {type(error).__name__}"
            raise ArgumentError(f"Wrong arguments for {tool_name}: {cause}.") from None
        return bound

    def dump(self, bound: dict[str, Any]) -> dict[str, Any]:
        """What `bind` gave, with models and dataclasses as mappings."""
        return dict(self._adapter.dump_python(bound, warnings=False))


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description and the parameters' notes, from Google, NumPy or Sphinx style."""
    try:
        parsed = docstring_parser.parse(text)
    except docstring_parser.ParseError:
        return text, {}
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    if not parsed.params:
        return text, notes
    parts = [(parsed.description or "").strip()]
    if parsed.returns and parsed.returns.description:
        parts.append(f"Returns: {parsed.returns.description}")
    return "\n\n".join(filter(None, parts)), notes


def _typed_dict(name: str, members: dict[str, Any]) -> Any:
    return TypedDict(name, members)  # type: ignore[operator]


def _portable(annotation: Any) -> Any:
    """With each `typing.TypedDict` rebuilt: pydantic refuses those on Python 3.11 alone."""
    if typing.is_typeddict(annotation):
        hints = typing.get_type_hints(annotation, include_extras=True)
        members = {name: _portable(hint) for name, hint in hints.items()}
        for name in annotation.__optional_keys__:
            if typing.get_origin(members[name]) not in (typing.Required, typing.NotRequired):
                members[name] = typing.NotRequired[members[name]]
        return _typed_dict(annotation.__name__, members)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    rebuilt = tuple(map(_portable, arguments))
    if rebuilt == arguments:
        return annotation
    if origin in (types.UnionType, typing.Union):
        return functools.reduce(operator.or_, rebuilt)
    return origin[rebuilt if len(rebuilt) > 1 else rebuilt[0]]


def _default(parameter: inspect.Parameter) -> dict[str, Any]:
    if parameter.default is parameter.empty or isinstance(parameter.default, FieldInfo):
        return {}
    try:
        return {"default": to_jsonable_python(parameter.default, inf_nan_mode="null")}
    except (PydanticSerializationError, UnicodeDecodeError):
        return {}


def _without_docs(schema: Any) -> Any:
    """The part of a schema that decides which values fit it."""
    if isinstance(schema, list):
        return [_without_docs(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs"):  # their keys are names, such as a field `title`
            kept[keyword] = {name: _without_docs(each) for name, each in value.items()}
        elif keyword in ("required", "enum"):
            kept[keyword] = sorted(value, key=repr)
        elif keyword == "anyOf":
            kept[keyword] = sorted(_without_docs(value), key=digest_of)
        elif keyword not in _DOC_KEYWORDS:
            kept[keyword] = _without_docs(value)
    return kept
