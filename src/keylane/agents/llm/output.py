"""A reply under an `output_schema`."""

import re
from typing import Any

from keylane.errors import StepFailed
from keylane.journal.values import decode, encode

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
MAX_ERROR_LENGTH = 500


class InvalidOutput(Exception):
    """Its text tells the model what to correct."""


def asking_for(schema: dict[str, Any]) -> str:
    text = encode(schema, "the output schema").decode()
    return f"Give your final answer as JSON alone, which must fit this JSON Schema:\n{text}"


def parse_output(text: str, schema: dict[str, Any]) -> Any:
    # These are slow to import, and most projects have no schema.
    from jsonschema import exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    fenced = _FENCED.fullmatch(text.strip())
    # With a registry of its own, the validator fetches nothing from the network.
    validator = validators.validator_for(schema)(schema, registry=Registry())
    try:
        output = decode(fenced[1] if fenced else text)
        error = exceptions.best_match(validator.iter_errors(output))
    except (ValueError, RecursionError):
        raise InvalidOutput("it is not JSON") from None
    except Unresolvable as missing:
        raise StepFailed(f"the output schema refers to {missing.ref}, which is not in it") from None
    if error:
        raise InvalidOutput(f"at {error.json_path}, {error.message}"[-MAX_ERROR_LENGTH:])
    return output
