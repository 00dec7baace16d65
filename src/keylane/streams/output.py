"""What one transaction writes, gathered in memory until the loop sends it."""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

from confluent_kafka import Message

from keylane import metrics
from keylane.messages.events import DECODED_HEADER, DECODED_KEY_HEADER
from keylane.scrubbing import scrub
from keylane.streams.clients import Partition, partition_of
from keylane.streams.handler import Action, Headers, Prepare
from keylane.streams.waiting import Backlog, Wait

T = TypeVar("T")
ANY_PARTITION = -1
KafkaRecord = tuple[str, bytes | None, bytes | None, int, Headers | None]

_HEADROOM = 4096  # for the framing of a record and its batch
_COPIES = DECODED_KEY_HEADER, DECODED_HEADER  # they are cut short before the record itself is


class Batch:
    def __init__(self, role: str, dead_letters: str, dead_letter_limit: int) -> None:
        self.records: list[KafkaRecord] = []
        self.state: list[KafkaRecord] = []  # changelog rows and positions
        self.actions: list[Action] = []
        self.dead_lettered: list[Message] = []
        self.partition = 0  # the input partition being handled, of `partitions`
        self.partitions = 1
        self.in_order_partition = 0
        self.timers: dict[tuple[str, int], int] = {}  # how far each partition's timers may run
        self.rejected: Mapping[tuple[str, bytes | None, bytes | None], str] = {}
        self.backlogs: Mapping[Partition, Backlog] | None = None  # outside a loop, nothing waits
        self.waits: dict[Partition, Wait] = {}  # why a task stopped short of its last record
        self._role = role
        self._dead_letters = dead_letters
        self._dead_letter_limit = dead_letter_limit

    def send(
        self, topic: str, key: bytes | None, value: bytes | None, headers: Headers | None = None
    ) -> None:
        self.records.append((topic, value, key, ANY_PARTITION, headers))

    def send_in_order(self, topic: str, key: bytes, value: bytes, headers: Headers | None) -> None:
        self.records.append((topic, value, key, self.in_order_partition, headers))

    def rejection(self, topic: str, key: bytes | None, value: bytes | None) -> str | None:
        return self.rejected.get((topic, key, value)) if self.rejected else None

    def prepared(self, prepare: Prepare[T], message: Message) -> T:
        if self.backlogs is None:
            return prepare([message])[0]
        if backlog := self.backlogs.get(partition_of(message)):
            return backlog.prepared(prepare, message)
        raise Wait(prepare, None)

    def store(self, topic: str, partition: int, key: bytes, value: bytes | None) -> None:
        self.state.append((topic, value, key, partition, None))

    def dead_letter(self, message: Message, reason: str, headers: Headers | None = None) -> None:
        origin = {
            "keylane-reason": scrub(reason[:10_000])[:1000],
            "keylane-topic": message.topic(),
            "keylane-partition": message.partition(),
            "keylane-offset": message.offset(),
            "keylane-timestamp": message.timestamp()[1],
            "keylane-role": self._role,
        }
        ours: Headers = [
            (name, str(value).encode(errors="backslashreplace")) for name, value in origin.items()
        ]
        ours += headers or ()
        names = {name for name, _ in ours}
        theirs = [(name, value) for name, value in headers_of(message) if name not in names]
        key, value, headers = message.key(), message.value(), theirs + ours
        copies = [header for header in headers if header[0] in _COPIES]
        headers = [header for header in headers if header[0] not in _COPIES]
        size = sum(len(name.encode()) + len(text or b"") + 10 for name, text in headers)
        size += len(key or b"") + len(value or b"")
        room = self._dead_letter_limit - _HEADROOM - size
        if room < 0:
            # It was compressed on its topic. Whole, it would be refused and block its partition.
            part = self._dead_letter_limit // 4
            key, value = key and key[:part], value and value[:part]
            headers = [header for header in ours if header[0] not in _COPIES]
            headers.append(("keylane-truncated", str(size).encode()))
            room = part
        for name, copy in copies:
            headers.append((name, copy and copy[:room].decode(errors="ignore").encode()))
            room = max(0, room - len(copy or b""))
        self.send(self._dead_letters, key, value, headers)
        self.dead_lettered.append(message)
        self.after_commit(metrics.DEAD_LETTERS.labels(self._role).inc)

    def owns(self, key: bytes) -> bool:
        return self.partitions == 1 or key_hash(key) % self.partitions == self.partition

    def after_commit(self, action: Action) -> None:
        self.actions.append(action)


def headers_of(message: Message) -> Headers:
    try:
        return list(message.headers() or ())  # type: ignore[arg-type]
    except (UnicodeDecodeError, SystemError):  # the client cannot read a name that is not UTF-8
        return []


def key_hash(key: bytes) -> int:
    """The hash by which Kafka's Java client, and Keylane, choose a key's partition."""
    return _short_key_hash(key) if len(key) <= 256 else _murmur2(key)


def _murmur2(data: bytes) -> int:
    factor, mask = 0x5BD1E995, 0xFFFFFFFF
    words, rest = divmod(len(data), 4)
    code = 0x9747B28C ^ len(data)
    for word in struct.unpack_from(f"<{words}I", data):
        word = word * factor & mask
        code = (code * factor ^ (word ^ word >> 24) * factor) & mask
    if rest:
        code = (code ^ int.from_bytes(data[-rest:], "little")) * factor & mask
    code = (code ^ code >> 13) * factor & mask
    return (code ^ code >> 15) & 0x7FFFFFFF


_short_key_hash = lru_cache(maxsize=2**14)(_murmur2)
