"""Chooses the branch of a union. A value that could be of two is refused, and never guessed."""

from decimal import Decimal
from typing import Any

from keylane.formats.avro.logical import logical
from keylane.formats.avro.types import Type
from keylane.formats.typed import TYPE_FIELD, Typed, plain, short
from keylane.formats.values import Convert, Misfit

_FAMILIES = {"fixed": "bytes", "big-decimal": "decimal", "local-timestamp": "timestamp"}
_NUMBERS = ("int", "long", "double", "float")
_FRACTIONS = ("double", "float", "decimal")
# For each kind of note, the families to which its value goes: the first that the union has.
_HOMES = {"float": ("double", "float"), "bytes": ("bytes",), "unencoded": ("bytes", "string")}


class _Ambiguous(Misfit):
    """It also keeps the unions around it from going on to another branch."""


class Union:
    def __init__(self, of: Type, fits: dict[int, Convert]) -> None:
        """`fits` has each branch but null, by its index."""
        self._fits = fits
        self._names = {index: _name(of.parts[index]) for index in fits}
        self._families = {index: _family(of.parts[index]) for index in fits}
        self._kinds = {index: of.parts[index].kind for index in fits}
        self._numbers = self._steps(_NUMBERS)
        self._fractions = self._steps((*_FRACTIONS, "int", "long"))
        texts = [index for index, family in self._families.items() if family not in _NUMBERS]
        # Text that is too fine for the decimal may not become a double in its place.
        self._texts = [texts] if self._of("decimal") else [texts, *map(self._of, _NUMBERS)]

    def choose(self, value: Any) -> tuple[int, Any]:
        misfits: list[Misfit] = []
        for step in self._candidates(value):
            fitted = {}
            for index, given in step:
                try:
                    fitted[index] = self._fits[index](given)
                except _Ambiguous:
                    raise
                except Misfit as misfit:
                    misfits.append(misfit)
            if len(fitted) > 1 and any(self._families[index] == "enum" for index in fitted):
                # A symbol is the same text in both.
                fitted = {n: each for n, each in fitted.items() if self._families[n] != "string"}
            if len(fitted) > 1:
                pairs = " or ".join(f'("{self._names[index]}", value)' for index in fitted)
                raise _Ambiguous(f"fits several types of its union: name one, as {pairs}")
            if fitted:
                return fitted.popitem()
        nearest = max(misfits, key=lambda each: len(each.path), default=None)
        if nearest and (nearest.path or len(misfits) == 1):
            raise nearest
        raise Misfit("fits no type of its union")

    def _candidates(self, value: Any) -> list[list[tuple[int, Any]]]:
        """In steps: the first at which anything fits decides."""
        if type(value) is list and len(value) == 2 and (named := self._named(value[0])):
            arrays = [(index, value) for index in self._of("array")]
            return [[(index, value[1]) for index in named] + arrays]
        return [[(index, value) for index in step] for step in self._branches(value)]

    def _branches(self, value: Any) -> list[list[int]]:
        if type(value) is Typed:
            if value.kind == "enum":
                others = self._branches(value.value)
                enums = self._of("enum")
                return [enums, *([n for n in step if n not in enums] for step in others)]
            homes = map(self._of, _HOMES.get(value.kind) or (value.kind, "string"))
            return [home] if (home := next(filter(None, homes), None)) else self._numbers
        if type(value) is dict and (named := self._named(value.get(TYPE_FIELD))):
            return [named]
        if type(value) is str:
            return self._texts
        return self._fractions if type(value) is Decimal else self._numbers

    def _named(self, name: Any) -> list[int]:
        if type(name) is Typed and name.kind == "enum":
            name = plain(name)
        if type(name) is not str:
            return []
        names = self._names.items()
        return [index for index, each in names if name == each] or [
            index for index, each in names if short(name) in (short(each), self._kinds[index])
        ]

    def _of(self, family: str) -> list[int]:
        return [index for index, each in self._families.items() if each == family]

    def _steps(self, families: tuple[str, ...]) -> list[list[int]]:
        others = [index for index, each in self._families.items() if each not in families]
        return [step for step in (*map(self._of, families), others) if step]


def _name(of: Type) -> str:
    return of.name or (of.props["logicalType"] if logical(of) else of.kind)


def _family(of: Type) -> str:
    name: str = of.props["logicalType"] if logical(of) else of.kind
    name = name.removesuffix("-millis").removesuffix("-micros").removesuffix("-nanos")
    return _FAMILIES.get(name, name)
