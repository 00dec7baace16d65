"""Dead letters that were written for a schema registry, and that no connector could read."""

from contextlib import suppress

import structlog

from keylane.errors import UsageError
from keylane.formats.choice import reader_for
from keylane.formats.codec import BadRecord, Reader, Unavailable
from keylane.formats.framing import hint
from keylane.formats.registry import FORMATS
from keylane.messages.events import DECODED_HEADER, DECODED_KEY_HEADER
from keylane.operations.dead_letters import Stored
from keylane.settings import Settings
from keylane.streams.handler import Headers

log = structlog.get_logger()


class Framed:
    """The registry knows each one's format, so this needs no project."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._readers: dict[bool, list[Reader]] = {}  # for keys, and for values
        self._away = False

    def decoded(self, stored: Stored) -> Stored | None:
        """As if its connector had had the right formats. None if that adds nothing."""
        headers, added = stored.headers, []
        for name, data in (DECODED_HEADER, stored.value), (DECODED_KEY_HEADER, stored.key):
            is_key = name == DECODED_KEY_HEADER
            framed = data and not dict(headers).get(name) and hint(data, headers, is_key)
            if framed and (text := self._read(data or b"", headers, is_key)):
                added.append((name, text))
        return stored._replace(added=tuple(added)) if added else None

    def _read(self, data: bytes, headers: Headers, is_key: bool) -> bytes | None:
        if is_key not in self._readers:
            self._readers[is_key] = []
            for format in FORMATS.values():
                with suppress(UsageError):  # its extra is not installed
                    self._readers[is_key].append(reader_for(self._settings, format, is_key))
        for reader in self._readers[is_key]:
            try:
                if not self._away or reader.ready(data, headers):
                    return reader.read(data, headers)
            except BadRecord:
                continue
            except Unavailable as outage:
                self._away = True
                event = "Some dead letters cannot be decoded, so only their text is searched"
                log.warning(event, cause=str(outage))
        return None


def is_in_framed(stored: Stored, spellings: frozenset[str]) -> bool:
    """In Avro and Protobuf a text follows its length, and no mark sets it off from the rest."""
    parts = (stored.readable, False), (stored.key or b"", True)
    framed = [data for data, is_key in parts if hint(data, stored.headers, is_key)]
    texts = [each.encode() for each in spellings]
    wanted = [_varint(len(text) * factor) + text for text in texts for factor in (1, 2)]
    return any(each in data for each in wanted for data in framed)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)
