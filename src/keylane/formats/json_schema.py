"""One JSON Schema, ready to read and write records. The JSON stays as it is, and is validated.

The client's own deserializer would fetch any address that a schema refers to, and would find that
19.99 is no multiple of 0.01.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from fractions import Fraction
from itertools import islice
from math import isfinite
from typing import Any
from urllib.parse import urljoin

import regex
from jsonschema import Draft7Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from keylane.formats import values
from keylane.formats.codec import BadRecord
from keylane.formats.plain import JsonReader
from keylane.formats.registry import Fetched
from keylane.formats.values import Misfit
from keylane.lanes.keys import key_text

_PATTERN_SECONDS = 1
_ERRORS_COMPARED = 100
# Choices within a recursive schema can take exponential time, so references followed are counted.
_REFERENCES_A_BYTE = 20
_references_left: ContextVar[int] = ContextVar("references_left")
_Errors = Iterator[ValidationError]


class JsonSchema:
    def __init__(self, fetched: Fetched) -> None:
        root = json.loads(fetched.text)
        referred = {name: json.loads(text) for name, text in fetched.references.items()}
        stock: Any = validators.validator_for(root, default=Draft7Validator)
        dialect = specification_with(stock.ID_OF(stock.META_SCHEMA) or "")
        bases = {""}
        for document in (root, *referred.values()):
            if isinstance(document, dict):
                document.pop("$schema", None)  # or it would get the stock validator
                bases.add(dialect.id_of(document) or "")
        known: Registry[Any] = Registry().with_resources(
            (urljoin(base, name), dialect.create_resource(document))
            for name, document in referred.items()
            for base in bases | referred.keys()
        )

        def reference(*arguments: Any) -> _Errors:
            _references_left.set(left := _references_left.get() - 1)
            if left < 0:
                raise TimeoutError
            yield from stock.VALIDATORS["$ref"](*arguments)

        keywords = {
            "$ref": reference,
            "multipleOf": _multiple_of,
            "pattern": _pattern,
            "uniqueItems": _unique_items,
        }
        extended = validators.extend(stock, keywords)  # type: ignore[no-untyped-call]
        self._validator = extended(root, registry=known.crawl())

    def read(self, body: bytes) -> bytes:
        text = JsonReader().read(body, [])
        try:
            if errors := self._errors(body, _ERRORS_COMPARED):  # `body` still has its NaN
                raise _misfit(errors)
        except Misfit as misfit:
            raise BadRecord(str(misfit)) from None
        return text

    def write(self, value: Any) -> bytes:
        text = values.encode(value)
        if errors := self._errors(text):
            text = values.encode(_with_numbers(value, errors))
            if errors := self._errors(text, _ERRORS_COMPARED):
                raise _misfit(errors)
        return text

    def _errors(self, text: bytes, most: int | None = None) -> list[ValidationError]:
        _references_left.set(1000 + _REFERENCES_A_BYTE * len(text))
        try:
            return list(islice(self._validator.iter_errors(json.loads(text)), most))
        except Unresolvable as error:
            raise Misfit(f"cannot be checked: {error.ref} is not in the registry") from None
        except (TimeoutError, RecursionError):
            raise Misfit("takes too long to check against its schema") from None
        except Exception as error:  # from a keyword that the schema misuses
            raise Misfit(f"cannot be checked against its schema ({type(error).__name__})") from None


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> _Errors:
    finite = type(value) is int or (type(value) is float and isfinite(value))
    if finite and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError("not a multiple")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if type(value) is str and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield ValidationError("no match")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> _Errors:
    if wanted and type(value) is list and len({key_text([each]) for each in value}) < len(value):
        yield ValidationError("an item twice")


def _leaves(errors: Iterable[ValidationError]) -> _Errors:
    for error in errors:
        yield from _leaves(error.context) if error.context else (error,)


def _with_numbers(value: Any, errors: list[ValidationError]) -> Any:
    """A `Decimal` is text in JSON. Where the schema wants a number, it becomes one."""
    whole = [value]
    for error in _leaves(errors):
        wanted = str(error.validator_value) if error.validator == "type" else ""
        if type(error.instance) is str and ("number" in wanted or "integer" in wanted):
            holder: Any = whole
            *path, last = 0, *error.absolute_path
            for step in path:
                holder = holder[step]
            with suppress(Misfit):
                holder[last] = values.to_decimal(error.instance)
    return whole[0]


def _misfit(errors: list[ValidationError]) -> Misfit:
    """The library's own messages quote the value."""
    error: Any = best_match(errors)
    named = set(error.absolute_schema_path)
    path = [each if type(each) is int or each in named else "*" for each in error.absolute_path]
    misfit = Misfit(f"breaks the schema's `{error.validator or 'false'}`")
    if error.validator == "required" and type(error.validator_value) is list:
        misfit = Misfit("is missing", min(set(error.validator_value) - error.instance.keys()))
    elif error.validator == "additionalProperties" and "patternProperties" not in error.schema:
        misfit = values.unknown_field(error.instance.keys() - error.schema.get("properties", {}))
    misfit.path[:0] = path
    return misfit
