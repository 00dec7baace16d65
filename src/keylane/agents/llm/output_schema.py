"""Why a value does not fit an output schema."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from keylane.agents.json_schema import MAX_ERROR_LENGTH, validator_of
from keylane.agents.llm.prompts import as_text
from keylane.errors import StepFailed


class Misfit(NamedTuple):
    public: str  # in the schema's words alone: an error passes no guardrail
    for_model: str


def misfit_of(value: Any, schema: dict[str, Any]) -> Misfit | None:
    # These are slow to import, and most projects have no schema.
    from jsonschema import exceptions
    from referencing.exceptions import Unresolvable

    validator = validator_of(schema)
    try:
        error = exceptions.best_match(validator.iter_errors(value))
    except Unresolvable as missing:
        raise StepFailed(f"the output schema refers to {missing.ref}, which is not in it") from None
    if not error:
        return None
    names = set(_property_names(schema))
    path = "".join(
        f"[{key}]" if isinstance(key, int) else f".{key if key in names else '*'}"
        for key in error.absolute_path
    )
    rule = _broken(error.validator, error.validator_value, error.message)
    texts = f"at ${path}, {rule}", f"at {error.json_path}, {error.message}"
    return Misfit(*(text[-MAX_ERROR_LENGTH:] for text in texts))


def _broken(keyword: object, setting: object, message: str) -> str:
    if keyword in ("required", "dependentRequired"):  # these name only what the schema does
        return message
    if keyword is None:
        return "it has a value where none is allowed"
    if isinstance(setting, dict | list):
        return f"it breaks `{keyword}`"
    return f"it breaks `{keyword}: {as_text(setting, 'the output schema')}`"


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(schema.get("properties"), dict):
            yield from schema["properties"]
        schema = list(schema.values())
    for each in schema if isinstance(schema, list) else ():
        yield from _property_names(each)
