"""Where artifacts' bytes are kept: what any such place must do, and a folder that does it."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from keylane.errors import KeylaneError, Unreachable

CHUNK = 1 << 20
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


class ArtifactError(KeylaneError):
    """An artifact is missing or altered, or a file cannot become one."""


class StoreRefused(Unreachable):
    """The store answers, and says no. That ends a start, but a run in progress waits for a fix."""


class Blobs(Protocol):
    def check(self, prefix: str) -> None:
        """Raise if the place itself is wrong, which `exists` would take for a missing key."""

    def exists(self, key: str) -> bool: ...

    def delete(self, key: str) -> None: ...

    def write(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        """Store durably. If `chunks` raises, nothing is stored."""

    def read(self, key: str) -> Iterator[bytes]: ...

    def delete_folders(self, parent: str, folders: set[str]) -> None:
        """Each is the whole key of a folder in `parent`. Most of them may not exist."""

    def locate(self, key: str) -> str:
        """The path or URL to show in a message."""


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def check(self, prefix: str) -> None:
        self.exists(prefix)  # a folder that is not there is made by the first write

    def exists(self, key: str) -> bool:
        with self._reaching(), suppress(FileNotFoundError):
            return bool((self._root / key).stat())
        return False

    def delete(self, key: str) -> None:
        with self._reaching():
            (self._root / key).unlink(missing_ok=True)

    def write(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        path = self._root / key
        with self._reaching():
            _make_folder(path.parent)
            write_atomically(path, chunks)

    def read(self, key: str) -> Iterator[bytes]:
        with self._reaching(), suppress(FileNotFoundError):
            yield from read_chunks(self._root / key)
            return
        raise ArtifactError(
            f"the artifact {self.locate(key)} is missing. Restore it, or check that "
            "KEYLANE_ARTIFACTS names the workers' store."
        )

    def delete_folders(self, parent: str, folders: set[str]) -> None:
        for folder in folders:
            while self.exists(folder):  # another process may be deleting it too
                with self._reaching(), suppress(FileNotFoundError):
                    shutil.rmtree(self._root / folder)

    def locate(self, key: str) -> str:
        return str(self._root / key)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = StoreRefused if error.errno in _REFUSALS else Unreachable
            raise kind(f"cannot use the artifact folder {self._root}: {error.strerror}") from None


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """After a power cut the file is whole or absent; once this returns, it is whole."""
    draft = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
