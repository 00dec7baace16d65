"""A record's headers as `_kafka.headers` shows them: text by name, without credentials."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from keylane.errors import UsageError
from keylane.lanes.payloads import kafka_key_text
from keylane.messages.events import EVENT_ID_HEADER
from keylane.scrubbing import HIDDEN
from keylane.streams.handler import Headers

GivenHeaders = Mapping[str, str | bytes | None]

MAX_SENT_BYTES = 65_536  # of all the headers of an event that is sent

_CREDENTIAL = re.compile(
    r"(authorization|cookie|passw(or)?d|secret|credentials?|jwt|^(x-)?(token|auth)"
    r"|(api|secret|private)[-_.]?key|(access|auth|api|bearer|refresh|security|(?<![a-z])id)[-_.]?token"
    r")$",
    re.IGNORECASE,
)


def is_ours(name: str) -> bool:
    """An envelope, or what a dead letter has gained."""
    return name.startswith("keylane-") and name != EVENT_ID_HEADER


def theirs(headers: Headers) -> Headers:
    return [header for header in headers if not is_ours(header[0])]


def is_credential(name: str, value: bytes | None) -> bool:
    return bool(value and (_names_credential(name[-40:]) or value[:7].lower() == b"bearer "))


@lru_cache(maxsize=1024)
def _names_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def shown(headers: Headers) -> dict[str, str | None]:
    """Of several with one name, the last counts."""
    return {
        name: HIDDEN if is_credential(name, value) else kafka_key_text(value)
        for name, value in headers
        if not is_ours(name)
    }


def to_send(given: Iterable[tuple[str, str | bytes | None]]) -> Headers:
    """The headers of an event that a user sends. Raises `UsageError`."""
    headers: Headers = []
    for name, value in given:
        if not (isinstance(name, str) and name.isprintable() and name):
            raise UsageError("A header's name must be one line of text.")
        if name.startswith("keylane-"):
            raise UsageError(f"The header {name[:100]!r} has a name that is kept for Keylane.")
        if not isinstance(value, str | bytes | None):
            raise UsageError(f"The header {name[:100]!r} must be text, bytes or None.")
        data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
        headers.append((name, data))
    if (size := sum(len(name) + len(value or b"") for name, value in headers)) > MAX_SENT_BYTES:
        raise UsageError(f"The headers have {size:,} bytes, and the limit is {MAX_SENT_BYTES:,}.")
    return headers
