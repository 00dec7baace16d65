"""A function's parameters as JSON Schema, and JSON arguments as that function's parameters."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python

from keylane.errors import ArgumentError
from keylane.project.annotations import (
    Annotation,
    BrokenConstraint,
    namespace_of,
    resolved,
    typed_dict,
    validated,
)
from keylane.project.sources import digest_of
from keylane.project.wrappers import without_presets

_DOC_KEYWORDS = {"title", "description", "examples", "default"}
_ANYTHING = Annotation(Any)


class Parameters:
    def __init__(self, function: Callable[..., Any], signature: inspect.Signature) -> None:
        self._namespace, self._signature = namespace_of(function), signature
        function = without_presets(function)
        # The docstring, without the part that describes the parameters.
        self.description, self._notes = _read_docstring(inspect.getdoc(function) or "")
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
        arguments = typed_dict("Arguments", members)
        arguments.__pydantic_config__ = ConfigDict(
            extra="allow" if self._takes_any else "forbid", allow_inf_nan=False
        )
        return TypeAdapter(arguments)

    def _member(self, parameter: inspect.Parameter) -> Any:
        annotation = resolved(parameter.annotation, self._namespace)
        if isinstance(parameter.default, FieldInfo):  # `limit: int = Field(5, gt=0)`
            return Annotated[annotation, parameter.default]
        if parameter.default is parameter.empty:
            return annotation
        if parameter.default is None:  # `note: str = None` means to allow null
            annotation = annotation | None
        return typing.NotRequired[annotation]

    @functools.cached_property
    def annotations(self) -> dict[str, Annotation]:
        """By name. `**` has that of the other keywords."""
        found = {}
        for name, parameter in self._signature.parameters.items():
            kind = resolved(parameter.annotation, self._namespace, open_dicts=True)
            if isinstance(parameter.default, FieldInfo):
                kind = Annotated[kind, parameter.default]
            if parameter.kind is parameter.VAR_POSITIONAL:
                kind = list[kind]  # type: ignore[valid-type]
            found["**" if parameter.kind is parameter.VAR_KEYWORD else name] = Annotation(kind)
        return found

    def annotation(self, name: str) -> Annotation:
        return self.annotations.get(name) or self.annotations.get("**", _ANYTHING)

    @functools.cached_property
    def returns(self) -> Annotation:
        written = self._signature.return_annotation
        return Annotation(resolved(written, self._namespace, open_dicts=True))

    @functools.cached_property
    def may_take_secrets(self) -> bool:
        return any(each.may_hold_secrets for each in self.annotations.values())

    @functools.cached_property
    def _field_defaults(self) -> dict[str, FieldInfo]:
        defaults = {name: each.default for name, each in self._named.items()}
        return {name: each for name, each in defaults.items() if isinstance(each, FieldInfo)}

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
        if "payload" in arguments:
            payload = self.annotation("payload").without_origin(arguments["payload"])
            arguments = arguments | {"payload": payload}
        try:
            bound: dict[str, Any] = validated(self._adapter, arguments)
        except ArgumentError as error:
            raise ArgumentError(
                f"Wrong arguments for {tool_name}: {error}. "
                f"Its arguments are: {', '.join(self._named) or 'none'}."
            ) from None
        return bound

    def convert(self, arguments: dict[str, Any], faults: list[str]) -> dict[str, Any]:
        """A workflow's arguments, each as its annotated type if it is not that already.

        One that does not fit stays as it is, as in a plain call. That is a fault only if it
        breaks a constraint, or is JSON where the tool counts on something else, such as a model.
        """
        converted = {}
        for name, value in arguments.items():
            annotation = self.annotation(name)
            try:
                converted[name] = annotation.convert(value)
            except ArgumentError as error:
                converted[name] = value
                unconverted = (
                    type(value) in (dict, list, str, int, float) and not annotation.is_json
                )
                if unconverted or isinstance(error, BrokenConstraint):
                    faults.append(f"{name} does not fit its annotation ({error})")
        for name, field in self._field_defaults.items():
            if name not in converted and field.is_required():
                faults.append(f"{name} is missing")
            elif name not in converted:
                converted[name] = field.get_default(call_default_factory=True, validated_data={})
        return converted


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
