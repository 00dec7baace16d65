"""A payload's numbers as they were written, for its `Decimal` fields. Floats would round them."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
from pydantic import BaseModel


class WrittenFloat(float):
    """Pydantic makes a `Decimal` of a float's `str`. To any other type this is just a float."""

    __slots__ = ("text",)
    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    written = WrittenFloat(number)
    written.text = text
    return written


decode_with_digits = msgspec.json.Decoder(float_hook=_number).decode


def with_digits(convert: Callable[[Any], Any], value: Any, sent: bytes | msgspec.Raw) -> Any:
    """Convert a value that was read from the JSON `sent`.

    Middleware, a hook or a guardrail may have changed it since. What they left has its digits.
    """
    return _plain(convert(_restored(value, decode_with_digits(sent))), set())


def _restored(value: Any, sent: Any) -> Any:
    if type(value) is dict and type(sent) is dict:
        return {name: _restored(each, sent.get(name)) for name, each in value.items()}
    if type(value) is list and type(sent) is list:
        return [*map(_restored, value, sent), *value[len(sent) :]]
    return sent if type(value) is float and type(sent) is WrittenFloat and value == sent else value


def _plain(value: Any, seen: set[int]) -> Any:
    """With plain floats where the type takes anything. What can be is changed in place."""
    if type(value) is WrittenFloat:
        return float(value)
    if isinstance(value, tuple | set | frozenset):
        items = [_plain(each, seen) for each in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else getattr(value, "_make", type(value))(items)
    if value is None or isinstance(value, str | int | float | type) or id(value) in seen:
        return value
    seen.add(id(value))
    if isinstance(value, BaseModel):
        for part in (vars(value), value.__pydantic_extra__, value.__pydantic_private__):
            _plain(part, seen)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if (new := _plain(old := getattr(value, field.name, None), seen)) is not old:
                object.__setattr__(value, field.name, new)
    elif isinstance(value, dict | list | deque):
        for place, old in [*(value.items() if isinstance(value, dict) else enumerate(value))]:
            if (new := _plain(old, seen)) is not old:
                value[place] = new
    return value
