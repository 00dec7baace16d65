"""The user's cache, and the locks that let several processes share a folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from keylane.errors import KeylaneError


def cache_folder() -> Path:
    return user_cache_path("keylane")


@contextmanager
def filling(folder: Path) -> Iterator[None]:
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
