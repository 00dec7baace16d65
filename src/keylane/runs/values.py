"""Users' values on their way into the journal and back. Large ones and files become artifacts."""

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec import Raw

from keylane.errors import StepFailed, Unreachable
from keylane.runs.artifacts import Artifact, ArtifactError, Artifacts
from keylane.runs.entries import NOTHING, Stored

LARGEST_INLINE = 64 * 1024
# A larger output is published as a reference to its artifact, so that the result fits a record.
LARGEST_PUBLISHED = 900_000

T = TypeVar("T")
log = structlog.get_logger()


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


async def patiently(operation: Callable[..., T], *arguments: Any) -> T:
    """Use the artifact store off the event loop, waiting out an outage."""
    while True:
        try:
            return await asyncio.to_thread(operation, *arguments)
        except Unreachable as error:
            log.warning("waiting for the artifact store", cause=str(error))
            await asyncio.sleep(2)


class Values:
    """One run's values. A large one must be `fetch`ed, or just stored, before it is `load`ed."""

    def __init__(self, run_id: str, artifacts: Artifacts) -> None:
        self._run_id = run_id
        self._artifacts = artifacts
        self._at_hand: dict[str, bytes] = {}
        self._verified: set[str] = set()

    async def store(self, value: object, what: str) -> Stored:
        if value is None:
            return NOTHING
        if isinstance(value, Path):
            return Stored(file=await self._put(self._artifacts.put_file, value, what))
        return await self.store_json(encode(value, what), what)

    async def store_json(self, data: bytes, what: str, *, keep: bool = True) -> Stored:
        if len(data) <= LARGEST_INLINE:
            return Stored(Raw(data))
        artifact = await self._put(self._artifacts.put_bytes, data, what)
        if keep:
            self._at_hand[artifact.sha256] = data
        return Stored(artifact=artifact)

    async def _put(self, put: Callable[[str, T], Artifact], content: T, what: str) -> Artifact:
        try:
            return await patiently(put, self._run_id, content)
        except ArtifactError as error:
            raise StepFailed(f"{what} cannot be stored: {error}") from None

    async def fetch(self, value: Stored) -> Stored:
        if value.artifact and value.artifact.sha256 not in self._at_hand:
            data = await patiently(self._artifacts.read_bytes, value.artifact)
            self._at_hand[value.artifact.sha256] = data
        return value

    async def verify(self, file: Artifact) -> None:
        if file.sha256 not in self._verified:
            await patiently(self._artifacts.verify, file)
            self._verified.add(file.sha256)

    def json(self, value: Stored) -> bytes | Raw:
        if value.artifact:
            return self._at_hand[value.artifact.sha256]
        return _encode(value.file) if value.file else value.json

    def load(self, value: Stored) -> Any:
        return decode(self.json(value))


def shown(value: Stored) -> Any:
    """The value as an operator sees it: itself, or a reference to its artifact."""
    reference = value.artifact or value.file
    return msgspec.to_builtins(reference) if reference else decode(value.json)
