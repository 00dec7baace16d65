"""Room on disk for what a command reads from a topic and cannot hold in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from keylane.errors import KeylaneError

Scratch = sqlite3.Connection


@contextmanager
def scratch(schema: str) -> Iterator[Scratch]:
    """A private SQLite file, which has no name and goes with the process."""
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as db:
            db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {schema}")
            yield db
    except sqlite3.OperationalError as error:
        raise KeylaneError(
            f"Cannot use a temporary file: {error}. Set TMPDIR to a folder that has room."
        ) from None
