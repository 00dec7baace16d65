"""Checks a document against its fields, and explains what is wrong to the person who wrote it."""

import typing
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from keylane.project.connic import CONNIC_FIELDS, unsupported
from keylane.project.documents import YamlNode
from keylane.project.fields.basics import Section
from keylane.project.problems import Problem, suggestion

S = TypeVar("S", bound=Section)

_MAX_PROBLEMS = 50  # in one file
_WRITTEN_AS_TEXT = ("tools", "discoverable_tools")  # so no field belongs under them
_EXPECTED = {
    "model_type": "expected fields, indented below it",
    "tuple_type": "expected a list, as in [a, b]",
    "too_short": "the list is empty",
    "string_type": "expected text; put quotes around text that starts with { or [",
    "float_parsing": "expected a plain number, with no unit (times are in seconds)",
    "int_parsing": "expected a whole number",
    "bool_parsing": "expected true or false",
}


def validate(
    model: type[S], node: YamlNode, problems: list[Problem], *, partial: bool = False, **given: str
) -> S | None:
    """Add the document's problems, and return what its valid fields give, for further checks.

    `given` are values for fields that it leaves out. A `partial` document may leave out any.
    """
    data = given | {k: v for k, v in node.plain().items() if v is not None or k not in given}
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = error.errors()
    # A list whose only item is wrong is not also empty.
    reported = [f for f in faults if not (f["type"] == "too_short" and f["input"])]
    for fault in reported[:_MAX_PROBLEMS]:
        if not (partial and fault["type"] == "missing"):
            problems.append(Problem(node.at(*fault["loc"]), _cause(model, fault)))
    invalid = {fault["loc"][0] for fault in faults}
    if "type" in invalid:
        return None
    try:
        return model.model_validate({k: v for k, v in data.items() if k not in invalid})
    except ValidationError:
        return None


def _cause(model: type[Section], fault: ErrorDetails) -> str:
    names = [step for step in fault["loc"] if isinstance(step, str)]
    path = ".".join(names)
    match fault["type"]:
        case "extra_forbidden":
            return _unknown_field(model, names)
        case "missing":
            return f"{path!r} is required"
        case "value_error":
            return f"{path.removesuffix('.condition')}: {fault['ctx']['error']}"
        case "model_type" if path in ("concurrency", "tenant") and isinstance(fault["input"], str):
            return f"{path}: {_EXPECTED['model_type']}, such as `key: {fault['input'][:60]}`"
    expected = _EXPECTED.get(fault["type"]) or fault["msg"].removeprefix("Input ")
    given = f" (got {fault['input'][:60]!r})" if isinstance(fault["input"], str) else ""
    return f"{path}: {expected}{given}"


def _unknown_field(model: type[Section], names: Sequence[str]) -> str:
    path = ".".join(names)
    if path in CONNIC_FIELDS or (names[0], *names[2:]) == ("guardrails", "config", "threshold"):
        return unsupported(path)
    outer = section = model
    for name in names[:-1]:
        outer, section = section, _section_in(section.model_fields[name].annotation) or section
    if parent := _parent_of(names[-1], section):
        return f"unknown field {path!r}; it belongs under {parent!r}, indented"
    if len(names) > 2 and names[-1] in outer.model_fields:
        return f"unknown field {path!r}; {names[-1]!r} belongs beside {names[-2]!r}, not under it"
    if names[-1] in model.model_fields:
        return f"unknown field {path!r}; {names[-1]!r} belongs at the top level, not indented"
    if not (near := suggestion(names[-1], section.model_fields, cutoff=0.8)) and (
        parent := _parent_of(names[-1], outer)
    ):
        return f"unknown field {path!r}; {names[-1]!r} belongs under {parent!r}"
    return f"unknown field {path!r}{near or suggestion(names[-1], section.model_fields, cutoff=0)}"


def _parent_of(name: str, section: type[Section]) -> str | None:
    """The first of the section's own sections that has this field."""
    for parent, field in section.model_fields.items():
        inner = None if parent in _WRITTEN_AS_TEXT else _section_in(field.annotation)
        if inner and name in inner.model_fields:
            return parent
    return None


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)
