"""From JSON's values to what the library writes with a bare schema. It is left nothing to guess."""

from functools import partial
from typing import Any

from keylane.formats import typed, values
from keylane.formats.avro.logical import logical
from keylane.formats.avro.types import Bare, Type, label
from keylane.formats.avro.unions import Union
from keylane.formats.typed import floating, plainly
from keylane.formats.values import Convert, Misfit, at, expected


def _null(value: Any) -> None:
    if value is not None:
        raise expected("null", value)


_PRIMITIVES: dict[str, Convert] = {
    "null": plainly(_null),
    "boolean": plainly(values.to_boolean),
    "int": plainly(values.integer(32)),
    "long": plainly(values.integer(64)),
    "float": floating(values.to_single),
    "double": floating(values.to_double),
    "bytes": typed.to_bytes,
    "string": plainly(values.to_text),
}


class Fitting:
    def __init__(self, bare: Bare) -> None:
        self._bare = bare
        self._records: dict[Type, Convert] = {}

    def converter(self, of: Type) -> Convert:
        if meaning := logical(of):
            return plainly(meaning.write)
        match of.kind:
            case "record":
                return self._records.get(of) or self._record(of)
            case "union":
                return self._union(of)
            case "array":
                return plainly(partial(values.to_list, self.converter(of.parts[0])))
            case "map":
                return plainly(partial(_map, self.converter(of.parts[0])))
            case "enum":
                return partial(_symbol, frozenset(of.props["symbols"]))
            case "fixed":
                return partial(_fixed, of.props["size"])
        return _PRIMITIVES[of.kind]

    def _record(self, of: Type) -> Convert:
        fields: dict[str, Convert] = {}
        required = of.fields.keys() - of.defaults.keys()

        def convert(value: Any) -> dict[str, Any]:
            given = typed.fields_of(value, of.name)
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
        nullable, union = len(fits) < len(of.parts), Union(of, fits)

        def convert(value: Any) -> Any:
            if value is None and nullable:
                return "null", None
            return self._branch(of, *union.choose(value))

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
    if (symbol := typed.symbol_of(value, symbols)) is None:
        raise Misfit("is no symbol of its enum")
    return symbol


def _fixed(size: int, value: Any) -> bytes:
    if len(data := typed.to_bytes(value)) != size:
        raise Misfit(f"must have {size} bytes")
    return data
