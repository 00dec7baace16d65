"""The decimals in what a codec returns, as a format's reader would give them."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from keylane.formats import values
from keylane.journal.values import as_json
from keylane.lanes.payloads import MAX_DEPTH
from keylane.messages.depth import deeper_than

_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
# JSON text that may be a decimal, and that a key would spell in another way.
UNTIDY = re.compile(rb'"(-0|-?[0-9]+\.[0-9]*0|-?[0-9.]+[eE][+-][0-9]+)"')


class EventWithDecimals(bytes):
    """Its JSON. `trimmed` is the same with decimals as a key spells them."""

    trimmed: bytes


def with_decimals(event: Any, text: bytes) -> bytes:
    """`text` is the event's JSON, which does not tell a decimal from text that looks like one."""
    if not UNTIDY.search(text) or deeper_than(text, MAX_DEPTH):
        return text
    plain, typed = _decode(text), _typed(event)
    return with_trimmed(lambda: _spelled(plain, typed))


def with_trimmed(read: Callable[[], Any]) -> bytes:
    if not UNTIDY.search(text := values.encode(read())):
        return text
    both = EventWithDecimals(text)
    with values.trimmed_decimals():
        both.trimmed = values.encode(read())
    return both


def _typed(event: Any) -> Any:
    def fields(each: Any) -> Any:
        return each.model_dump() if hasattr(each, "model_dump") else as_json(each)

    return msgspec.to_builtins(event, builtin_types=[Decimal], enc_hook=fields)


def _spelled(plain: Any, typed: Any) -> Any:
    if isinstance(typed, Decimal):
        return values.spelled(typed) if typed.is_finite() and plain == str(typed) else plain
    if type(plain) is dict and type(typed) is dict and len(plain) == len(typed):
        return dict(zip(plain, map(_spelled, plain.values(), typed.values()), strict=True))
    if type(plain) is list and type(typed) in (list, tuple) and len(plain) == len(typed):
        return [*map(_spelled, plain, typed)]
    return plain
