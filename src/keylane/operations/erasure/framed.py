"""Dead letters that were written for a schema registry, and that no connector could read."""

from collections.abc import Collection
from contextlib import suppress

from keylane.errors import UsageError
from keylane.formats.choice import reader_for
from keylane.formats.codec import BadRecord, Reader, Unavailable
from keylane.formats.framing import hint
from keylane.formats.registry import FORMATS, URL
from keylane.messages.events import DECODED_HEADER, DECODED_KEY_HEADER
from keylane.operations.connectors.progress import Progress
from keylane.operations.dead_letters import Stored
from keylane.scrubbing import scrub
from keylane.settings import Settings
from keylane.streams import topics
from keylane.streams.handler import Headers


class Framed:
    """The registry knows each one's format, so this needs no project."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._readers: dict[bool, list[Reader]] = {}  # for keys, and for values
        self._outage: str | None = None
        self._unread: set[str] = set()

    def decoded(self, stored: Stored) -> Stored | None:
        """As if its connector had had the right formats. None if that adds nothing."""
        headers, added = stored.headers, []
        for name, data in (DECODED_HEADER, stored.value), (DECODED_KEY_HEADER, stored.key):
            is_key = name == DECODED_KEY_HEADER
            framed = data and not dict(headers).get(name) and hint(data, headers, is_key)
            try:
                if framed and (text := self._read(data or b"", headers, is_key)):
                    added.append((name, text))
            except Unavailable as outage:
                self._outage = self._outage or scrub(str(outage))
                self._unread.add(stored.letter.letter_id)
        return stored._replace(added=tuple(added)) if added else None

    def doubt(self, found: Collection[str]) -> str | None:
        """Why there may be more letters of the person than those with these ids."""
        if not (unread := self._unread.difference(found)) or not self._is_registry_in_use():
            return None
        letters = f"{len(unread):,} dead letter{'' if len(unread) == 1 else 's'}"
        return f"Erase again, since {letters} may be theirs and could not be read: {self._outage}."

    def _is_registry_in_use(self) -> bool:
        """If it is not, a stray record would keep every erasure from being done."""
        if self._settings.variables.get(URL):
            return True
        with topics.connected(self._settings) as admin:
            progress = Progress(self._settings)
            progress.catch_up(admin)
        return not progress.topology.lacks_registry

    def _read(self, data: bytes, headers: Headers, is_key: bool) -> bytes | None:
        if is_key not in self._readers:
            self._readers[is_key] = []
            for format in FORMATS.values():
                with suppress(UsageError):  # its extra is not installed
                    self._readers[is_key].append(reader_for(self._settings, format, is_key))
        for reader in self._readers[is_key]:
            if self._outage and not reader.ready(data, headers):
                raise Unavailable(self._outage)
            with suppress(BadRecord):
                return reader.read(data, headers)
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
