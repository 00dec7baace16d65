"""Locks, secrets and settings in a data folder, and the user's cache."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from keylane.errors import KeylaneError


@contextmanager
def explain_disk_errors(folder: Path) -> Iterator[None]:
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


def stored_secret(path: Path) -> str:
    """A random secret, made on first use and the same ever after."""
    if not path.exists():
        write_private(path, os.urandom(24).hex())
    return path.read_text().strip()


def cache_folder() -> Path:
    return user_cache_path("keylane")


@contextmanager
def cache_lock(folder: Path) -> Iterator[None]:
    """Be the only process that writes to this folder of the cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise KeylaneError(
            f"Cannot write to the cache {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
