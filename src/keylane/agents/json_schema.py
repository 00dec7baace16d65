"""Validators for the schemas of outputs and of MCP servers' tools."""

from typing import Any

MAX_ERROR_LENGTH = 500


def validator_of(schema: dict[str, Any]) -> Any:
    # These are slow to import, and most projects have no schema.
    from jsonschema import validators
    from referencing import Registry

    # With a registry of its own, the validator fetches nothing from the network.
    return validators.validator_for(schema)(schema, registry=Registry())
