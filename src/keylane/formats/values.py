"""Numbers, decimals and bytes, between JSON and the types that schemas give them."""

import binascii
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

import msgspec

from keylane.formats.codec import BadRecord
from keylane.lanes.keys import without_zeros
from keylane.lanes.payloads import MAX_DEPTH
from keylane.messages.depth import deeper_than

Convert = Callable[[Any], Any]

# Of a decimal, on either side of its point. Writing a number out takes quadratic time.
MAX_DIGITS = 2000
# In one record. Some values take no bytes at all, so its size is no bound.
MAX_VALUES = 1_000_000
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
TOO_MANY = f"it holds more than {MAX_VALUES:,} values"

_TOO_LONG = f"it holds a decimal of more than {MAX_DIGITS:,} digits"
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,9})?")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_KINDS = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    Decimal: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_trimming = ContextVar("trimming", default=False)
_SINGLE = struct.Struct("f")
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
encode = msgspec.json.Encoder(decimal_format="number").encode


class Misfit(Exception):
    """A part of a value does not fit its type. The text has its path, and none of its content."""

    def __init__(self, cause: str, *path: str | int) -> None:
        self.cause = cause
        self.path = list(path)

    def __str__(self) -> str:
        where = f"`{'.'.join(map(str, self.path))}`" if self.path else "the value"
        return f"{where} {self.cause}"


def at(place: str | int, convert: Convert, value: Any) -> Any:
    try:
        return convert(value)
    except Misfit as misfit:
        misfit.path.insert(0, place)
        raise


def expected(what: str, value: Any) -> Misfit:
    return Misfit(f"must be {what}, and is {_KINDS[type(value)]}")


def unknown_field(names: Iterable[str]) -> Misfit:
    """Only what looks like a field's name is shown: an object's keys may be data."""
    name = min(names)
    if _NAME.fullmatch(name):
        return Misfit("is not in the schema", name)
    return Misfit("has a field that is not in the schema")


def decode(text: bytes) -> Any:
    """JSON, with a `Decimal` for each number that has a fraction or an exponent."""
    if deeper_than(text, MAX_DEPTH):
        raise BadRecord(TOO_DEEP)
    try:
        return _decode(text)
    except (ValueError, ArithmeticError):
        raise BadRecord("it is not JSON, or holds a number that is out of range") from None


def decimal_text(unscaled: bytes, scale: int) -> str:
    """A decimal, from the big-endian two's complement of its digits."""
    number = int.from_bytes(unscaled, signed=True)
    if number.bit_length() > 7 * MAX_DIGITS or abs(scale) > MAX_DIGITS:
        raise BadRecord(_TOO_LONG)
    return _written_out(Decimal(number).scaleb(-scale, _EXACT))


def spelled(number: Decimal) -> str:
    """A finite decimal, as `decimal_text` would give it."""
    if max(number.adjusted(), -int(number.as_tuple().exponent)) > MAX_DIGITS:
        raise BadRecord(_TOO_LONG)
    return _written_out(number or number.copy_abs())


def _written_out(number: Decimal) -> str:
    text = f"{number:f}"
    return without_zeros(text) if _trimming.get() else text


@contextmanager
def trimmed_decimals() -> Iterator[None]:
    """What is read within has decimals as a key spells them, with no needless zero."""
    token = _trimming.set(True)
    try:
        yield
    finally:
        _trimming.reset(token)


def shortest_single(number: float) -> float:
    """A 32-bit float as its writer would print it: 0.1, and not 0.10000000149011612."""
    if math.isfinite(number):
        for digits in (6, 7, 8, 9):
            if _single(short := float(f"{number:.{digits}g}")) == number:
                return short
    return number


def _single(number: float) -> float:
    try:
        return float(_SINGLE.unpack(_SINGLE.pack(number))[0])
    except OverflowError:
        return math.inf


def to_decimal(value: Any) -> Decimal:
    """From a number, or from the text that a `Decimal` is in JSON."""
    if type(value) not in (int, Decimal) and not (type(value) is str and _NUMBER.fullmatch(value)):
        is_special = type(value) is str and value.lstrip("-") in ("NaN", "sNaN", "Infinity")
        raise Misfit("must be a finite number") if is_special else expected("a number", value)
    number = Decimal(value)
    if number.adjusted() >= MAX_DIGITS or scale_of(number) > MAX_DIGITS:
        raise Misfit(f"has more than {MAX_DIGITS:,} digits")
    return number


def scale_of(number: Decimal) -> int:
    return max(0, -int(number.as_tuple().exponent))


def to_unscaled(number: Decimal, scale: int, precision: int | None = None) -> int:
    shifted = number.scaleb(scale, _EXACT)
    if shifted != (whole := int(shifted)):
        raise Misfit(f"has more than {scale} decimal places" if scale else "must be a whole number")
    if precision and whole and shifted.adjusted() >= precision:
        raise Misfit(f"has more than {precision - scale} digits before its point")
    return whole


def twos_complement(number: int) -> bytes:
    return number.to_bytes((number + (number < 0)).bit_length() // 8 + 1, signed=True)


def integer(bits: int, signed: bool = True) -> Callable[[Any], int]:
    low = -(2 ** (bits - 1)) if signed else 0
    high = low + 2**bits

    def to_integer(value: Any) -> int:
        number = value if type(value) is int else to_unscaled(to_decimal(value), 0)
        if not low <= number < high:
            raise Misfit(f"is out of range for {bits} {'' if signed else 'unsigned '}bits")
        return number

    return to_integer


def to_double(value: Any) -> float:
    number = to_decimal(value)
    double = float(number)
    if number not in (Decimal(repr(double)), Decimal(double)):
        raise Misfit("cannot be held exactly by a double")
    return double


def to_single(value: Any) -> float:
    """A fraction becomes the nearest 32-bit float. A whole number or a decimal may not change."""
    number = to_decimal(value)
    single = _single(float(number))
    if math.isinf(single) or (number and not single):
        raise Misfit("is out of range for a 32-bit float")
    spellings = Decimal(repr(shortest_single(single))), Decimal(single)
    if type(value) is not Decimal and number not in spellings:
        raise Misfit("cannot be held exactly by a 32-bit float")
    return single


def to_boolean(value: Any) -> bool:
    if type(value) is not bool:
        raise expected("a boolean", value)
    return value


def to_text(value: Any) -> str:
    if type(value) is not str:
        raise expected("text", value)
    return value


def to_bytes(value: Any) -> bytes:
    if type(value) is not str:
        raise expected("base64 text", value)
    try:
        return binascii.a2b_base64(value, strict_mode=True)
    except ValueError:
        raise Misfit("must be base64 text") from None


def to_list(convert: Convert, value: Any) -> list[Any]:
    if type(value) is not list:
        raise expected("a list", value)
    return [at(index, convert, each) for index, each in enumerate(value)]


def to_object(value: Any) -> dict[str, Any]:
    if type(value) is not dict:
        raise expected("an object", value)
    return value
