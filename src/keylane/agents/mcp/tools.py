"""A server's tool, as the runtime sees it."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from msgspec import Struct

from keylane.agents.json_schema import MAX_ERROR_LENGTH, validator_of
from keylane.errors import ArgumentError
from keylane.project.fields.mcp import McpServer, is_among
from keylane.project.tools import Declaration, Tool


class Listed(Struct, frozen=True, omit_defaults=True):
    """What the server said of a tool. Journals hold these."""

    name: str
    description: str
    schema: dict[str, Any]
    read_only: bool = False
    idempotent: bool = False

    @classmethod
    def of(cls, tool: dict[str, Any]) -> "Listed":
        hints = tool.get("annotations") or {}
        # Providers refuse a schema without these two.
        schema = {"type": "object", "properties": {}} | tool["inputSchema"]
        return cls(
            tool["name"],
            tool.get("description") or tool.get("title") or "",
            schema,
            hints.get("readOnlyHint") is True,
            hints.get("idempotentHint") is True,
        )


def declaration(server: McpServer, listed: Listed) -> Declaration:
    """A tool's own name outranks a wildcard, and the agent's word outranks the server's."""
    name = listed.name
    read_only, idempotent = name in server.read_only, name in server.idempotent
    if not (read_only or idempotent):
        read_only, idempotent = is_among(name, server.read_only), is_among(name, server.idempotent)
        read_only &= not idempotent
    if server.trust_annotations and not (read_only or idempotent):
        read_only, idempotent = listed.read_only, listed.idempotent and not listed.read_only
    return Declaration(read_only=read_only, idempotent=idempotent, timeout=server.timeout)


class ServerTool(Tool):
    """`send` is given the tool, the call's arguments and the context."""

    in_worker = True

    def __init__(
        self, server: McpServer, listed: Listed, send: Callable[..., Awaitable[Any]]
    ) -> None:
        async def call(arguments: Any, context: Any) -> Any:
            return await send(self, arguments, context)

        self.server, self.listed = server, listed
        super().__init__(call, f"{server.name}.{listed.name}")
        self.declaration = declaration(server, listed)
        self.context_fields = [], False

    @property
    def description(self) -> str:
        return self.listed.description

    @property
    def schema(self) -> dict[str, Any]:
        return self.listed.schema

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if fault := self._fault(arguments):
            raise ArgumentError(f"Wrong arguments for {self.name}: {fault}.")
        return {"arguments": arguments}

    def _fault(self, arguments: dict[str, Any]) -> str | None:
        from jsonschema.exceptions import best_match

        try:
            error = best_match(self._validator.iter_errors(arguments))
        except Exception:  # a schema that only its server can read, which then has the last word
            return None
        return error and f"at {error.json_path}, {error.message[-MAX_ERROR_LENGTH:]}"

    @cached_property
    def _validator(self) -> Any:
        return validator_of(self.schema)
