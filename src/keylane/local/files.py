"""The small files in a data folder: locks, secrets and settings."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from keylane.errors import KeylaneError


@contextmanager
def keeping_data(folder: Path) -> Iterator[None]:
    """Turn a full disk, or another user's file, into a message."""
    try:
        yield
    except OSError as error:
        raise KeylaneError(f"Cannot keep data in {folder}: {error}") from None


def try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, with one that only its owner may read."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def kept_secret(path: Path) -> str:
    """A random secret, made on first use and the same ever after."""
    if not path.exists():
        write_private(path, os.urandom(24).hex())
    return path.read_text().strip()
