"""A payload or a signal's value as JSON, unless it would arrive as something else."""

import math
from typing import Any

import msgspec

_MASK = b"**********"  # what pydantic writes for a secret
_SECRET = "a secret would arrive masked. Send its get_secret_value()"


def json_body(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        raise TypeError("bytes cannot be sent as JSON. If they are JSON, send json.loads() of them")
    body = msgspec.json.encode(value, enc_hook=_dumped)
    if (masked := _MASK in body) or b"null" in body:
        _refuse_changes(value, masked)
    return body


def _dumped(value: Any) -> Any:
    if hasattr(value, "get_secret_value"):
        raise TypeError(_SECRET)
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.model_dump(mode="json", by_alias=True)


def _refuse_changes(value: Any, masked: bool) -> None:
    def opened(part: Any) -> Any:
        if masked and hasattr(part, "get_secret_value"):
            raise TypeError(_SECRET)
        return part.model_dump() if hasattr(part, "model_dump") else ""

    parts = [msgspec.to_builtins(value, enc_hook=opened)]
    while parts:
        part = parts.pop()
        if isinstance(part, float) and not math.isfinite(part):
            raise TypeError(f"{part} cannot be sent as JSON. Send None or a text")
        if isinstance(part, dict | list | tuple):
            parts.extend(part.values() if isinstance(part, dict) else part)
