"""The values that a tool uses for what a call leaves out, as an approval shows them."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from keylane.agents.callables import Invocation
from keylane.errors import StepFailed
from keylane.journal.values import MASK, decode, encode, masked
from keylane.project.annotations import secrets_by_schema
from keylane.scrubbing import is_secret, scrubber

MAX_BYTES = 4000  # of one value
MADE_LATER = "<made at the call>"


def defaults_of(call: Invocation) -> dict[str, Any]:
    """As JSON in the shape of the arguments, without secrets or a partial's presets."""
    tool, given = call.tool, call.request.arguments()
    if tool.in_worker:
        described = tool.schema.get("properties", {}).items()
        own = {name: it["default"] for name, it in described if "default" in _members(it)}
    else:
        own = tool.defaults
    supplied = {*given, *call.live, *tool.preset, "context"}
    found = {name: _shown(value) for name, value in own.items() if name not in supplied}
    if not tool.in_worker:
        with suppress(Exception):  # of the project's validators, which the call will report
            found |= _within(given, tool.parameters.convert(given, []))
        for name, value in found.items():
            if schema := tool.parameters.annotation(name).secret_schema:
                found[name] = masked(value, set(secrets_by_schema(schema, value)))
    return dict(_without_secrets("", found, scrubber())) if found else {}


def _members(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {}


def _within(given: Any, converted: Any) -> Any:
    """What the models and dataclasses that JSON is converted to add to it."""
    if isinstance(given, list) and isinstance(converted, list | tuple):
        items = [_within(*pair) for pair in zip(given, converted, strict=False)]
        return items if any(items) else {}
    if not isinstance(given, dict):
        return {}
    found = {}
    for name, value, default in _fields(converted, given):
        if default is not dataclasses.MISSING:
            found[name] = _shown(default)
        elif inner := _within(given.get(name), value):
            found[name] = inner
    return found


def _fields(whole: Any, given: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name and value of each, and its default if it took that."""
    if isinstance(whole, BaseModel):
        for name, field in type(whole).model_fields.items():
            default = dataclasses.MISSING if name in whole.model_fields_set else field
            yield field.alias or name, getattr(whole, name), default
    elif dataclasses.is_dataclass(whole):
        for each in dataclasses.fields(whole):
            made = each.default_factory is not dataclasses.MISSING
            taken = _made_by(each.default_factory) if made else each.default
            yield (
                each.name,
                getattr(whole, each.name, None),
                (dataclasses.MISSING if each.name in given else taken),
            )
    elif isinstance(whole, dict):
        yield from ((name, whole[name], dataclasses.MISSING) for name in given if name in whole)


def _made_by(factory: Any) -> Any:
    return factory() if factory in (list, dict, set, tuple) else MADE_LATER


def _shown(default: Any) -> Any:
    """An object that is not JSON, such as a client, is shown by its type: its text may say more."""
    if isinstance(default, FieldInfo):
        default = _made_by(default.default_factory) if default.default_factory else default.default
    with suppress(StepFailed):
        if len(data := encode(default, "it")) <= MAX_BYTES:
            return decode(data)
    return f"<{type(default).__name__}>"


def _without_secrets(name: str, value: Any, scrub: Callable[[str], str]) -> Any:
    """A default often comes from a variable, which no step has marked as a secret."""
    if isinstance(value, dict):
        return {field: _without_secrets(field, each, scrub) for field, each in value.items()}
    if isinstance(value, list):
        return [_without_secrets(name, each, scrub) for each in value]
    if not isinstance(value, str) or value in ("", MADE_LATER):
        return value
    return MASK if is_secret(name, value) else scrub(value)
