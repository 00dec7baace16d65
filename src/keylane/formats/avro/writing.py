"""From JSON's values to what the library writes with a bare schema. It is left nothing to guess."""

from functools import partial
from typing import Any

from keylane.formats import values
from keylane.formats.avro.logical import logical
from keylane.formats.avro.types import Bare, Type, label
from keylane.formats.values import Convert, Misfit, at, expected


def _null(value: Any) -> None:
    if value is not None:
        raise expected("null", value)


_PRIMITIVES: dict[str, Convert] = {
    "null": _null,
    "boolean": values.to_boolean,
    "int": values.integer(32),
    "long": values.integer(64),
    "float": values.to_single,
    "double": values.to_double,
    "bytes": values.to_bytes,
    "string": values.to_text,
}
# The branches of a union that are tried first, so that a value is read back as it was given.
_FOR_TEXT = ("enum", "string", "logical", "fixed", "bytes")
_FOR_OTHERS = ("int", "long", "double", "float", "record", "map")


class Fitting:
    def __init__(self, bare: Bare) -> None:
        self._bare = bare
        self._records: dict[Type, Convert] = {}

    def converter(self, of: Type) -> Convert:
        if meaning := logical(of):
            return meaning.write
        match of.kind:
            case "record":
                return self._records.get(of) or self._record(of)
            case "union":
                return self._union(of)
            case "array":
                return partial(values.to_list, self.converter(of.parts[0]))
            case "map":
                return partial(_map, self.converter(of.parts[0]))
            case "enum":
                return partial(_symbol, frozenset(of.props["symbols"]))
            case "fixed":
                return partial(_fixed, of.props["size"])
        return _PRIMITIVES[of.kind]

    def _record(self, of: Type) -> Convert:
        fields: dict[str, Convert] = {}
        required = of.fields.keys() - of.defaults.keys()

        def convert(value: Any) -> dict[str, Any]:
            given = values.to_object(value)
            if unknown := given.keys() - fields.keys():
                raise values.unknown_field(unknown)
            if missing := required - given.keys():
                raise Misfit("is missing", min(missing))
            return {
                name: at(name, fit, given[name])
                if name in given
                else at(name, partial(self._default, of.fields[name]), of.defaults[name])
                for name, fit in fields.items()
            }

        self._records[of] = convert  # for the fields that lead back to it
        fields.update((name, self.converter(each)) for name, each in of.fields.items())
        return convert

    def _union(self, of: Type) -> Convert:
        fits = {
            index: self.converter(each)
            for index, each in enumerate(of.parts)
            if each.kind != "null"
        }
        nullable = len(fits) < len(of.parts)

        def order(first: tuple[str, ...]) -> list[int]:
            kinds = ["logical" if logical(each) else each.kind for each in of.parts]
            return sorted(fits, key=lambda index: (*first, kinds[index]).index(kinds[index]))

        for_text, for_others = order(_FOR_TEXT), order(_FOR_OTHERS)

        def convert(value: Any) -> Any:
            if value is None and nullable:
                return "null", None
            misfits = []
            for index in for_text if type(value) is str else for_others:
                try:
                    return self._branch(of, index, fits[index](value))
                except Misfit as misfit:
                    misfits.append(misfit)
            nearest = max(misfits, key=lambda each: len(each.path), default=None)
            if nearest and (nearest.path or len(misfits) == 1):
                raise nearest
            raise Misfit("fits no type of its union")

        return convert

    def _branch(self, union: Type, index: int, value: Any) -> tuple[str, Any]:
        part = union.parts[index]
        if union.is_choice and part.kind != "null":
            return self._bare.name(union, index), {label(index): value}
        return self._bare.name(part), value

    def _default(self, of: Type, given: Any) -> Any:
        """A schema spells a default as the underlying type, with a character for each byte."""
        match of.kind, given:
            case "union", _:
                for index, part in enumerate(of.parts):
                    try:
                        return self._branch(of, index, self._default(part, given))
                    except Misfit:
                        continue
            case "record", dict() if of.fields.keys() <= (whole := of.defaults | given).keys():
                return {name: self._default(each, whole[name]) for name, each in of.fields.items()}
            case "array", list():
                return [self._default(of.parts[0], each) for each in given]
            case "map", dict():
                return {name: self._default(of.parts[0], each) for name, each in given.items()}
            case "bytes" | "fixed", str() if of.props.get("size", len(given)) == len(given):
                return given.encode("latin-1", "replace")
            case "enum", str() if given in of.props["symbols"]:
                return given
            case "float" | "double", int() | float() | "NaN" | "Infinity" | "-Infinity":
                return float(given)
            case ("null", None) | ("boolean", bool()) | ("int" | "long", int()) | ("string", str()):
                return given
        raise Misfit("is missing, and the schema's default does not fit it")


def _map(convert: Convert, value: Any) -> dict[str, Any]:
    return {name: at("*", convert, each) for name, each in values.to_object(value).items()}


def _symbol(symbols: frozenset[str], value: Any) -> str:
    if values.to_text(value) not in symbols:
        raise Misfit("is no symbol of its enum")
    return str(value)


def _fixed(size: int, value: Any) -> bytes:
    if len(data := values.to_bytes(value)) != size:
        raise Misfit(f"must have {size} bytes")
    return data
