"""Reading the `verdicts` topic."""

import threading
from collections.abc import Callable, Iterator
from operator import attrgetter

import msgspec
from confluent_kafka import Message

from keylane.errors import NotFound
from keylane.messages.verdicts import Verdict
from keylane.settings import Settings
from keylane.streams import clients

_decode = msgspec.json.Decoder(Verdict).decode
_compared = attrgetter("verdict", "reason", "acknowledged_by")


class VerdictReader:
    """The verdicts that `wanted` accepts: the current ones, and then their changes."""

    def __init__(self, settings: Settings, wanted: Callable[[Verdict], bool]) -> None:
        self._settings = settings
        self._topic = settings.topic("verdicts")
        self._wanted = wanted
        self._current: dict[bytes | None, Verdict] = {}
        self._read_up_to: dict[int | None, int] = {}

    def current(self) -> list[Verdict]:
        """Oldest first."""
        for message in clients.read_to_end(self._settings, self._topic):
            self._read_up_to[message.partition()] = clients.offset_of(message)
            self._apply(message)
        if not self._read_up_to:
            self._require_topic()
        return sorted(self._current.values(), key=attrgetter("at"))

    def changes(self, stop: threading.Event | None = None) -> Iterator[Verdict]:
        """Since `current`. A record that only brings newer evidence is no change."""
        for message in clients.follow(self._settings, self._topic, stop):
            if clients.offset_of(message) > self._read_up_to.get(message.partition(), -1):
                old, new = self._current.get(message.key()), self._apply(message)
                if new and (old is None or _compared(old) != _compared(new)):
                    yield new

    def _apply(self, message: Message) -> Verdict | None:
        value = message.value()
        verdict: Verdict | None = _decode(value) if value else None
        if verdict and self._wanted(verdict):
            self._current[message.key()] = verdict
            return verdict
        self._current.pop(message.key(), None)
        return None

    def _require_topic(self) -> None:
        with clients.reaching(self._settings):
            exists = clients.partitions_of(clients.admin(self._settings), self._topic)
        if not exists:
            raise NotFound(
                f"There is no topic {self._topic}. "
                "Check KEYLANE_ENVIRONMENT, or start `keylane run --role health`."
            )
