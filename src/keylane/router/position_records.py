"""The records on `positions`: starts in partition 0, and positions in partition 1.

Routers of 0.1.0 read the same records. They ignore the fields that they do not know.
"""

import threading
from collections.abc import Collection
from typing import Literal, NamedTuple

import msgspec
from confluent_kafka import Message
from confluent_kafka.admin import AdminClient

from keylane.settings import Settings
from keylane.streams import clients
from keylane.streams.job import decoded, unreadable
from keylane.streams.topic_ids import same_topic

ROUTER = "router"  # the role that reads what comes in. Each outbound topic has a role of its own
STARTS_PARTITION = 0
POSITIONS_PARTITION = 1


class Reading(msgspec.Struct, frozen=True):
    """What a position belongs to. No connector's name is part of it."""

    role: str
    topic: str
    agent: str


class Start(msgspec.Struct, frozen=True, kw_only=True):
    """The first record of a reading fixes its start. Of the last two fields, the latest wins."""

    v: Literal[1] = 1
    reading: Reading
    topic_id: str | None  # None: the topic did not exist yet
    offsets: list[int]
    shares: list[str] | None = None  # the agents that it has replaced, or that have replaced it
    original: str | None = None  # on `events`: the original name of an agent that is in a rename

    def offset(self, topic_id: str, partition: int) -> int:
        """A partition or topic that was created later is read from its beginning."""
        known = self.topic_id is not None and same_topic(self.topic_id, topic_id)
        return self.offsets[partition] if known and partition < len(self.offsets) else 0


class Connection(msgspec.Struct, frozen=True, array_like=True):
    role: str
    topic: str
    agent: str
    connector: str


class Topology(msgspec.Struct, frozen=True):
    """What a router's project has, so that the next deployment can tell who left and who joined."""

    agents: list[str]
    connections: list[Connection]
    shaped: list[str] = []  # the outbound topics that get more than a copy of each result


class Position(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A partition's record: the offset of each agent's next record.

    The first partition of `events` always has an owner, so its record holds that router's topology.
    """

    v: Literal[1]
    topic_id: str
    offsets: dict[str, int]
    topology: Topology | None = msgspec.field(default=None, name="roster")


class PositionKey(NamedTuple):
    role: str
    topic: str
    partition: int


_decode_start = msgspec.json.Decoder(Start).decode
_decode_position = msgspec.json.Decoder(Position).decode


def topology_key(settings: Settings) -> PositionKey:
    return PositionKey(ROUTER, settings.topic("events"), 0)


def position_record(key: PositionKey, position: Position) -> tuple[bytes, bytes, int]:
    """The key, value and partition of the record that sets a position."""
    return _encoded(key), msgspec.json.encode(position), POSITIONS_PARTITION


def read_positions(
    settings: Settings,
    admin: AdminClient,
    keys: Collection[PositionKey] | None = None,
    cancel: threading.Event | None = None,
    *,
    wait: bool = True,
) -> dict[PositionKey, Position]:
    """These positions, or all. Unless it may `wait`, it stops at the first open transaction."""
    find_ends = clients.end_offsets if wait else clients.stable_offsets
    ends = find_ends(admin, [(settings.topic("positions"), POSITIONS_PARTITION)])
    wanted = None if keys is None else set(map(_encoded, keys))
    latest = {
        key: message
        for batch in clients.read_batches(settings, ends, cancel)
        for message in batch
        if (key := message.key()) and (wanted is None or key in wanted)
    }
    return dict(map(_position, latest.values()))


def read_starts(settings: Settings, end: int) -> list[Start]:
    """In the order of the log, at least as far as this offset."""
    ends = {(settings.topic("positions"), STARTS_PARTITION): end}
    batches = clients.read_batches(settings, ends)
    return [decoded(_decode_start, message) for batch in batches for message in batch]


def _encoded(key: PositionKey) -> bytes:
    return f"{key.role}/{key.topic}/{key.partition}".encode()


def _position(message: Message) -> tuple[PositionKey, Position]:
    try:
        role, topic, number = (message.key() or b"").decode().split("/")
        return PositionKey(role, topic, int(number)), _decode_position(message.value() or b"")
    except ValueError:
        raise unreadable(message) from None
