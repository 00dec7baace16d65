"""Validators for the schemas of outputs and of MCP servers' tools."""

from functools import cache
from typing import Any

MAX_ERROR_LENGTH = 500


def validator_of(schema: dict[str, Any]) -> Any:
    # These are slow to import, and most projects have no schema.
    from jsonschema import validators
    from referencing import Registry

    # With a registry of its own, the validator fetches nothing from the network.
    return _with_nullable(validators.validator_for(schema))(schema, registry=Registry())


@cache
def _with_nullable(draft: Any) -> Any:
    """OpenAPI's `nullable: true` lets a value of any `type` be null."""
    from jsonschema import validators

    def check_type(validator: Any, types: Any, value: Any, schema: dict[str, Any]) -> Any:
        if not (value is None and schema.get("nullable") is True):
            yield from draft.VALIDATORS["type"](validator, types, value, schema)

    extend: Any = validators.extend
    return extend(draft, {"type": check_type})
