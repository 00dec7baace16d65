"""Measures a record before the library reads it, where the record's size alone bounds nothing.

A recursive type can nest until the stack ends, and an array can count items that take no bytes.
"""

from keylane.formats.avro.types import Type
from keylane.formats.codec import BadRecord
from keylane.formats.values import MAX_VALUES, TOO_DEEP, TOO_MANY
from keylane.lanes.payloads import MAX_DEPTH

_WIDTHS = {"null": 0, "boolean": 1, "float": 4, "double": 8}


def needs_measuring(root: Type) -> bool:
    entered: set[Type] = set()
    cleared: set[Type] = set()

    def unbounded(of: Type) -> bool:
        if of in entered:
            return of not in cleared
        entered.add(of)
        if any(map(unbounded, (*of.parts, *of.fields.values()))):
            return True
        cleared.add(of)
        return of.kind == "array" and _is_empty(of.parts[0])

    return unbounded(root)


def _is_empty(of: Type) -> bool:
    if of.kind == "record":
        return all(map(_is_empty, of.fields.values()))
    return of.kind == "null" or (of.kind == "fixed" and not of.props["size"])


class Measure:
    """Raises `BadRecord` past a limit, and `IndexError` or `ValueError` for wrong bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0
        self._room = MAX_VALUES

    def skip(self, of: Type, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise BadRecord(TOO_DEEP)
        match of.kind:
            case "union":
                self.skip(of.parts[self._count()], depth)
            case "record":
                self._spend(len(of.fields))
                for each in of.fields.values():
                    self.skip(each, depth + 1)
            case "array" | "map":
                self._blocks(of, depth + 1)
            case "int" | "long" | "enum":
                self._long()
            case "bytes" | "string":
                self._sized()
            case "fixed":
                self._position += of.props["size"]
            case _:
                self._position += _WIDTHS[of.kind]

    def _blocks(self, of: Type, depth: int) -> None:
        while count := self._long():
            if count < 0:
                self._long()  # the block's size in bytes
            self._spend(abs(count))
            for _ in range(abs(count)):
                if of.kind == "map":
                    self._sized()
                self.skip(of.parts[0], depth)

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise BadRecord(TOO_MANY)

    def _sized(self) -> None:
        size = self._count()
        self._position += size

    def _count(self) -> int:
        if (number := self._long()) < 0:
            raise ValueError
        return number

    def _long(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._position]
            self._position += 1
            number |= (byte & 127) << shift
            if byte < 128 and number < 2**64:
                return (number >> 1) ^ -(number & 1)
        raise ValueError
