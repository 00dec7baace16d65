"""The artifact store: large values and files, kept by run and checked on every read."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import structs

from keylane.artifacts.folder import ArtifactError, Blobs, Folder, read_chunks, write_atomically
from keylane.errors import UsageError
from keylane.journal.entries import RUN_ID, SHA256, Artifact
from keylane.settings import Settings


class Artifacts:
    """Every method blocks, and may be called from any thread.

    A missing or altered artifact raises `ArtifactError`, and an outage `Unreachable`.
    """

    def __init__(self, settings: Settings) -> None:
        self._blobs = _open(settings)
        self._prefix = f"{settings.environment}/v1"
        self._marks = f"{settings.environment}/marks-v1"
        self.place = self._blobs.locate("").rstrip("/")

    def check(self) -> None:
        """Raises `StoreRefused` if the store answers that it cannot be used."""
        self._blobs.check(self._marks)

    def put_mark(self, name: str) -> None:
        """Marks tell one store from another: see `store.artifact_marks`."""
        self._blobs.write(f"{self._marks}/{name}", [name.encode()], len(name))

    def has_mark(self, name: str) -> bool:
        return self._blobs.exists(f"{self._marks}/{name}")

    def delete_mark(self, name: str) -> None:
        self._blobs.delete(f"{self._marks}/{name}")

    def has(self, run_id: str, sha256: str) -> bool:
        return self._blobs.exists(self._key(Artifact(run_id=run_id, sha256=sha256, size=0)))

    def put_bytes(self, run_id: str, data: bytes) -> Artifact:
        artifact = Artifact(run_id=run_id, sha256=hashlib.sha256(data).hexdigest(), size=len(data))
        self._blobs.write(self._key(artifact), [data], artifact.size)
        return artifact

    def put_file(self, run_id: str, path: Path) -> Artifact:
        """Store a file, a piece at a time. If it changes meanwhile, nothing is stored."""
        # The digest names the artifact, so it takes one pass to learn it and another to copy.
        digest, size = hashlib.sha256(), 0
        for chunk in _read_source(path):
            digest.update(chunk)
            size += len(chunk)
        name = os.fsencode(path.name).decode(errors="replace")
        artifact = Artifact(run_id=run_id, sha256=digest.hexdigest(), size=size, name=name)
        chunks = _checked(_read_source(path), artifact, f"{path} changed while it was being stored")
        self._blobs.write(self._key(artifact), chunks, size)
        return artifact

    def copy(self, run_id: str, artifact: Artifact) -> Artifact:
        own = structs.replace(artifact, run_id=run_id)
        self._blobs.write(self._key(own), self.stream(artifact), own.size)
        return own

    def stream(self, artifact: Artifact) -> Iterator[bytes]:
        """The content in pieces. If it was altered, this raises in place of the last piece."""
        key = self._key(artifact)
        fault = f"the artifact {self._blobs.locate(key)} was altered: its SHA-256 does not match"
        return _checked(self._blobs.read(key), artifact, fault)

    def read_bytes(self, artifact: Artifact) -> bytes:
        return b"".join(self.stream(artifact))

    def verify(self, artifact: Artifact) -> None:
        for _ in self.stream(artifact):
            pass

    def copy_to(self, artifact: Artifact, path: Path) -> None:
        """Write the content to a file, which appears only when it is whole and checked."""
        try:
            write_atomically(path, self.stream(artifact))
        except OSError as error:
            raise ArtifactError(f"cannot write {path}: {error.strerror}") from None

    def delete(self, artifact: Artifact) -> None:
        self._blobs.delete(self._key(artifact))

    def delete_runs(self, run_ids: Iterable[str]) -> None:
        """Whatever they have stored, recorded or not. It is cheapest for runs of about one age."""
        if folders := {self._folder(run_id) for run_id in run_ids}:
            self._blobs.delete_folders(self._prefix, folders)

    def _folder(self, run_id: str) -> str:
        if not re.match(RUN_ID, run_id):
            raise ArtifactError(f"{run_id!r} is not a run id")
        return f"{self._prefix}/{run_id}"

    def _key(self, artifact: Artifact) -> str:
        if not re.match(SHA256, artifact.sha256):
            raise ArtifactError(f"{artifact.sha256!r} is not a SHA-256")
        return f"{self._folder(artifact.run_id)}/{artifact.sha256}"


def _open(settings: Settings) -> Blobs:
    place = settings.artifacts or ".keylane/artifacts"
    if place.startswith("s3://"):
        from keylane.artifacts.s3 import Bucket  # obstore is slow to import

        return Bucket(place)
    if "://" in place:
        raise UsageError("KEYLANE_ARTIFACTS must be a folder or an s3:// URL")
    return Folder(settings.directory / Path(place).expanduser())


def _read_source(path: Path) -> Iterator[bytes]:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device might never end
            raise ArtifactError(f"cannot store {path}: it is not a regular file")
        yield from read_chunks(path)
    except OSError as error:
        raise ArtifactError(f"cannot store {path}: {error.strerror}") from None


def _checked(chunks: Iterable[bytes], artifact: Artifact, fault: str) -> Iterator[bytes]:
    """Holds one piece back, so that nobody receives the whole of a wrong content."""
    digest, size, previous = hashlib.sha256(), 0, b""
    for chunk in chunks:
        size += len(chunk)
        if size > artifact.size:
            raise ArtifactError(fault)
        digest.update(chunk)
        if previous:
            yield previous
        previous = chunk
    if size != artifact.size or digest.hexdigest() != artifact.sha256:
        raise ArtifactError(fault)
    yield previous
