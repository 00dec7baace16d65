"""Users' values as JSON, and the digests by which a replay knows them."""

import hashlib
from pathlib import PurePath
from typing import Any

import msgspec

from keylane.errors import StepFailed
from keylane.journal.entries import Stored

MAX_INLINE_BYTES = 64 * 1024
# A larger output is published as a reference to its artifact, so that the result fits a record.
MAX_PUBLISHED_BYTES = 900_000


def _as_json(value: object) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):  # a pydantic model
        return value.model_dump(mode="json")
    raise TypeError(f"a {type(value).__name__} is not JSON")


_encode = msgspec.json.Encoder(enc_hook=_as_json).encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
decode = msgspec.json.Decoder().decode


def encode(value: object, what: str) -> bytes:
    try:
        return _encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        cause = "it holds a lone surrogate" if isinstance(error, UnicodeError) else error
        raise StepFailed(f"{what} cannot be stored: {cause}") from None


def digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).hexdigest()


def request_digest(arguments: bytes) -> str:
    return arguments_digest(decode(arguments))


def arguments_digest(arguments: Any) -> str:
    """The same for the same JSON value, whatever the order of its keys."""
    return digest(_encode_sorted(arguments))


def shown(value: Stored) -> Any:
    """The value as an operator sees it: itself, or a reference to its artifact."""
    reference = value.artifact or value.file
    return msgspec.to_builtins(reference) if reference else decode(value.json)
