"""Reading the `verdicts` topic."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import msgspec
from confluent_kafka import Message

from keylane.clock import from_datetime
from keylane.errors import NotFound
from keylane.messages.verdicts import Verdict
from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.scratch import Scratch, scratch

_decode = msgspec.json.Decoder(Verdict).decode
_compared = attrgetter("verdict", "reason", "acknowledged_by", "resolved_by")


class VerdictReader:
    """The current verdicts, kept on disk, and then their changes."""

    def __init__(
        self, settings: Settings, db: Scratch, run_id: str | None, listed_as: str | None
    ) -> None:
        self._settings, self._db = settings, db
        self._topic = settings.topic("verdicts")
        self._run_id, self._listed_as = run_id, listed_as
        self._key_ends = b"" if run_id is None else f"/{run_id}".encode(errors="replace")
        self._read_up_to: dict[int | None, int] = {}

    def current(self) -> Iterator[Verdict]:
        """Oldest first."""
        for message in clients.read_to_end(self._settings, self._topic):
            self._read_up_to[message.partition()] = clients.offset_of(message)
            self._apply(message)
        if not self._read_up_to:
            self._require_topic()
        for (body,) in self._db.execute("SELECT body FROM verdicts ORDER BY at, rowid"):
            yield _decode(body)

    def changes(self, stop: threading.Event | None = None) -> Iterator[Verdict]:
        """Since `current`. A record that only brings newer evidence is no change."""
        for message in clients.follow(self._settings, self._topic, stop, self._starts()):
            kept = self._db.execute("SELECT body FROM verdicts WHERE key = ?", [message.key()])
            old, new = kept.fetchone(), self._apply(message)
            if new and (old is None or _compared(_decode(old[0])) != _compared(new)):
                yield new

    def _starts(self) -> dict[clients.Partition, int]:
        return {(self._topic, number or 0): last + 1 for number, last in self._read_up_to.items()}

    def _apply(self, message: Message) -> Verdict | None:
        key, value = message.key() or b"", message.value()
        if not key.endswith(self._key_ends):
            return None
        verdict: Verdict | None = _decode(value) if value else None
        if verdict and self._wanted(verdict):
            row = key, from_datetime(verdict.at), value
            self._db.execute("REPLACE INTO verdicts VALUES (?, ?, ?)", row)
            return verdict
        self._db.execute("DELETE FROM verdicts WHERE key = ?", [key])
        return None

    def _wanted(self, each: Verdict) -> bool:
        return self._run_id in (None, each.run_id) and self._listed_as in (None, each.listed_as)

    def _require_topic(self) -> None:
        with clients.reaching(self._settings):
            exists = clients.partitions_of(clients.admin(self._settings), self._topic)
        if not exists:
            raise NotFound(
                f"There is no topic {self._topic}. "
                "Check KEYLANE_ENVIRONMENT, or start `keylane run --role health`."
            )


@contextmanager
def read_published(
    settings: Settings, run_id: str | None = None, listed_as: str | None = None
) -> Iterator[VerdictReader]:
    with scratch("CREATE TABLE verdicts (key BLOB PRIMARY KEY, at, body)") as db:
        yield VerdictReader(settings, db, run_id, listed_as)
