"""Walks over a record before the library reads it, because the library trusts its input.

It would nest until the stack ends, count items that take no bytes for ever, take a negative index
from the end, and ignore what is left over.
"""

from keylane.formats.avro.types import Type
from keylane.formats.codec import BadRecord
from keylane.formats.values import MAX_VALUES, TOO_DEEP, TOO_MANY
from keylane.lanes.payloads import MAX_DEPTH

MALFORMED = "it is cut short, or does not follow its schema"
_WIDTHS = {"null": 0, "float": 4, "double": 8}


def check(root: Type, data: bytes) -> None:
    walk = _Walk(data)
    try:
        walk.skip(root, 0)
    except IndexError:
        raise BadRecord(MALFORMED) from None
    if walk.position != len(data):
        raise BadRecord(MALFORMED if walk.position > len(data) else "it has bytes left over")


class _Walk:
    """Numbers are left in their zigzag form: twice the value, and odd if that is negative."""

    __slots__ = ("_data", "_room", "position")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._room = MAX_VALUES
        self.position = 0

    def skip(self, of: Type, depth: int) -> None:
        kind = of.kind
        if kind == "string" or kind == "bytes":
            self._sized()
        elif kind == "long":
            self._number()
        elif kind == "union":
            self.skip(of.parts[self._count()], depth)
        elif kind in _WIDTHS:
            self.position += _WIDTHS[kind]
        elif kind == "int" or kind == "boolean":
            if self._number() >> (32 if kind == "int" else 1):
                raise BadRecord(MALFORMED)
        elif kind == "enum":
            self._count()
        elif kind == "fixed":
            self.position += of.props["size"]
        elif depth >= MAX_DEPTH:
            raise BadRecord(TOO_DEEP)
        elif kind == "record":
            self._spend(len(of.fields))
            for each in of.fields.values():
                self.skip(each, depth + 1)
        else:
            self._blocks(of, depth + 1)

    def _blocks(self, of: Type, depth: int) -> None:
        while number := self._number():
            if number & 1:
                self._number()  # the block's size in bytes
            self._spend(count := (number + 1) >> 1)
            for _ in range(count):
                if of.kind == "map":
                    self._sized()
                self.skip(of.parts[0], depth)

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise BadRecord(TOO_MANY)

    def _sized(self) -> None:
        size = self._count()
        self.position += size

    def _count(self) -> int:
        if (number := self._number()) & 1:
            raise BadRecord(MALFORMED)
        return number >> 1

    def _number(self) -> int:
        data, position = self._data, self.position
        number = shift = 0
        while (byte := data[position]) > 127 and shift < 63:
            number |= (byte & 127) << shift
            shift += 7
            position += 1
        if shift == 63 and byte > 1:
            raise BadRecord(MALFORMED)
        self.position = position + 1
        return number | byte << shift
