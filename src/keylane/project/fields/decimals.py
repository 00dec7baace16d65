"""A decimal is text in a payload, to keep its digits. Conditions compare it as a number."""

import re
from decimal import Decimal
from typing import Any

_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def comparable(a: Any, b: Any, texts_too: bool = False) -> tuple[Any, Any]:
    """Both as decimals, if one is a decimal's text and the other a number. Else as they are."""
    first, second = type(a) is str, type(b) is str
    if first != second or (first and texts_too):
        x, y = _number(a), _number(b)
        if x is not None and y is not None:
            return x, y
    return a, b


def is_among(item: Any, whole: Any) -> bool:
    if item in whole:
        return True
    if type(whole) is not list or _number(item) is None:
        return False
    return any(a == b for a, b in (comparable(item, each) for each in whole))


def _number(value: Any) -> Decimal | None:
    if type(value) is float:
        return Decimal(repr(value))  # 19.9 as it was written
    if type(value) is int or (type(value) is str and _DECIMAL.fullmatch(value)):
        return Decimal(value)
    return None
