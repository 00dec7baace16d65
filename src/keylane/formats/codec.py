"""What every format offers. Inside Keylane a value is JSON text, which keeps each digit."""

from typing import Protocol

from keylane.journal.value_types import Notes
from keylane.streams.handler import Headers


class BadRecord(Exception):
    """These bytes cannot be read, or this value does not fit. The text quotes nothing of it."""


class Unequipped(BadRecord):
    """This process lacks a setting, a library or a file for it. Another may have that."""


class Unavailable(Exception):
    """Nothing is known against the record: what could tell, such as the registry, is away."""


class Reader(Protocol):
    def ready(self, data: bytes, headers: Headers) -> bool:
        """Whether `read` would need no I/O."""

    def read(self, data: bytes, headers: Headers) -> bytes:
        """A key or value as JSON. Raises `BadRecord`, or `Unavailable` if it was not ready."""


class Writer(Protocol):
    def ready(self) -> bool:
        """Whether `write` would need no I/O."""

    def write(self, value: bytes, types: Notes = None) -> bytes:
        """JSON as a key or value. Raises `BadRecord`, or `Unavailable` if it was not ready."""
