"""One run's values on their way into the journal and back. Large ones become artifacts."""

import asyncio
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import structlog
from msgspec import Raw, structs

from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.errors import StepFailed, Unreachable
from keylane.journal import value_types
from keylane.journal.entries import NOTHING, Artifact, Stored
from keylane.journal.exact import from_exact
from keylane.journal.values import MAX_INLINE_BYTES, Packed, decode, encode, pack, stored_forms

RETRY_SECONDS = 2
POLL_SECONDS = 0.25  # how often a run that waits for the store looks whether it still may
# A run that must end gives a transfer this long, so that a store that works loses no result.
MIN_TRANSFER_SECONDS, MIN_BYTES_A_SECOND = 5, 5_000_000

T = TypeVar("T")
log = structlog.get_logger()


class StoreWaitEnded(StepFailed):
    """The run was cancelled, or its time ran out, while it waited for the artifact store."""


class Values:
    """One run's values. A large one must be `fetch`ed, or just stored, before it is `load`ed."""

    # An outage of the store is waited out until the run is cancelled, or until the loop's time.
    cancelled = False
    deadline = math.inf
    cached_bytes = 0
    typed = False  # whether a value that is stored as JSON gets notes of its types

    def __init__(self, run_id: str, artifacts: Artifacts, secrets: set[str]) -> None:
        """`secrets` is told of those that pass."""
        self.secrets = secrets
        self._run_id = run_id
        self._artifacts = artifacts
        self._cache: dict[str, bytes] = {}
        self._verified: set[str] = set()

    async def store(self, value: object, what: str, *, exact: bool = False) -> Stored:
        """An `exact` value comes back equal and of its type, and any other as JSON."""
        if value is None:
            return NOTHING
        if isinstance(value, Path):
            return Stored(file=await self._put(self._artifacts.put_file, value, _size(value), what))
        if exact:
            return await self.store_packed(pack(value, what), what)
        stored = await self.store_json(data := encode(value, what), what)
        if self.typed:
            return structs.replace(stored, types=value_types.types_of(value, data))
        return stored

    async def output_types(
        self, value: object, data: bytes, results: Iterable[Stored]
    ) -> str | None:
        """A tool's or middleware's result has become JSON on its way. The latest comes first."""
        notes = value_types.notes_of(value, shown := decode(data))
        for result in results:
            if result.types:
                old = decode(self.json(await self.fetch(result)))
                notes = value_types.carried(notes, shown, value_types.unpacked(result.types), old)
        return value_types.packed(notes)

    async def store_packed(self, packed: Packed, what: str, *, keep: bool = True) -> Stored:
        if packed.tree is None:
            return await self.store_json(packed.json, what, keep=keep)
        shown, whole, secrets = stored_forms(packed)
        self.secrets.update(secrets)
        stored = await self.store_json(shown, what, keep=keep)
        exact = await self.store_json(whole, what, keep=keep)
        return structs.replace(stored, exact=exact, secrets=secrets)

    def inline(self, packed: Packed) -> Stored:
        """For a small value, or a payload, which the journal already holds at its full size."""
        if packed.tree is None:
            return Stored(Raw(packed.json))
        shown, whole, secrets = stored_forms(packed)
        self.secrets.update(secrets)
        return Stored(Raw(shown), exact=Stored(Raw(whole)), secrets=secrets)

    async def store_json(self, data: bytes, what: str, *, keep: bool = True) -> Stored:
        if len(data) <= MAX_INLINE_BYTES:
            return Stored(Raw(data))
        artifact = await self._put(self._artifacts.put_bytes, data, len(data), what)
        if keep:
            self._keep(artifact, data)
        return Stored(artifact=artifact)

    async def _put(
        self, put: Callable[[str, T], Artifact], content: T, size: int, what: str
    ) -> Artifact:
        try:
            return await self._transfer(size, put, self._run_id, content)
        except ArtifactError as error:
            raise StepFailed(f"{what} cannot be stored: {error}") from None

    async def fetch(self, value: Stored) -> Stored:
        if value.exact:
            await self.fetch(value.exact)
        if value.artifact and value.artifact.sha256 not in self._cache:
            data = await self._transfer(
                value.artifact.size, self._artifacts.read_bytes, value.artifact
            )
            self._keep(value.artifact, data)
        return value

    async def adopt(self, file: Artifact) -> Artifact:
        """Another run's, as a copy of this one's own."""
        return await self._transfer(file.size, self._artifacts.copy, self._run_id, file)

    def _keep(self, artifact: Artifact, data: bytes) -> None:
        self.cached_bytes += 0 if artifact.sha256 in self._cache else len(data)
        self._cache[artifact.sha256] = data

    async def verify(self, file: Artifact) -> None:
        if file.sha256 not in self._verified:
            await self._transfer(file.size, self._artifacts.verify, file)
            self._verified.add(file.sha256)

    async def copy_to(self, file: Artifact, path: Path) -> None:
        await self._transfer(file.size, self._artifacts.copy_to, file, path)

    async def _transfer(self, size: int, operation: Callable[..., T], *arguments: Any) -> T:
        """Use the artifact store off the event loop, waiting out an outage while the run may."""
        loop = asyncio.get_running_loop()
        while True:
            hung_at = loop.time() + MIN_TRANSFER_SECONDS + size / MIN_BYTES_A_SECOND
            attempt = _in_thread(operation, *arguments)
            try:
                while not (await asyncio.wait([attempt], timeout=POLL_SECONDS))[0]:
                    if loop.time() > hung_at:
                        self._require_time("it does not answer")
                return attempt.result()
            except Unreachable as outage:
                cause = str(outage)
            finally:
                attempt.cancel()
            log.warning("waiting for the artifact store", run_id=self._run_id, cause=cause)
            for _ in range(int(RETRY_SECONDS / POLL_SECONDS)):
                self._require_time(cause)
                await asyncio.sleep(POLL_SECONDS)

    def _require_time(self, cause: str) -> None:
        if self.cancelled or asyncio.get_running_loop().time() > self.deadline:
            how = "was cancelled" if self.cancelled else "timed out"
            raise StoreWaitEnded(f"the run {how} while it waited for the artifact store: {cause}")

    def json(self, value: Stored) -> bytes | Raw:
        if value.artifact:
            return self._cache[value.artifact.sha256]
        return encode(value.file, "a file") if value.file else value.json

    def load(self, value: Stored, misfits: list[str] | None = None) -> Any:
        """An object that no longer fits its class comes as a dict, and `misfits` is told."""
        if not value.exact:
            return decode(self.json(value))
        self.secrets.update(value.secrets)
        return from_exact(decode(self.json(value.exact)), [] if misfits is None else misfits)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):  # storing it will say why
        return 0


def _in_thread(operation: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    loop = asyncio.get_running_loop()
    try:
        return loop.run_in_executor(None, operation, *arguments)
    except RuntimeError:  # other runs' calls have them all
        refused: asyncio.Future[T] = loop.create_future()
        refused.set_exception(Unreachable("the worker cannot start a thread"))
        return refused
