"""The records on `positions`: starts, rewinds and notices in partition 0, positions in partition 1.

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
REWOUND = "rewound"  # in a role's place: the record of what rewinds have done to a partition
STARTS_PARTITION = 0
POSITIONS_PARTITION = 1


class Reading(msgspec.Struct, frozen=True):
    """What a position belongs to. No connector's name is part of it."""

    role: str
    topic: str
    agent: str


class Superseded(msgspec.Struct, frozen=True, kw_only=True):
    """Tells the dead letters whose records a rewind reads again. Times are in milliseconds."""

    ends: dict[int, int]  # of `dead-letters`, by partition: the rewind's own letters come after
    at: int  # and so do those of a remade `dead-letters`
    oldest: int  # the history's timestamp. An older letter is of a former topic of that name


class Rewind(msgspec.Struct, frozen=True, kw_only=True):
    """Asks each partition's owner to take these agents back, once."""

    id: str
    topic_id: str
    agents: list[str]
    offsets: dict[int, int]  # by partition
    left_out: dict[str, dict[int, list[int]]]  # erased events' offsets, by agent and partition
    superseded: Superseded | None = None


class Notice(msgspec.Struct, frozen=True, kw_only=True):
    """A router's word of what is wrong with a connector, or no longer is."""

    id: str  # a digest of the connector's version, and of what it is about
    connector: str
    version: str
    kind: str
    path: str | None = None
    at: int
    message: str | None  # None: it has cleared


class Start(msgspec.Struct, frozen=True, kw_only=True):
    """The first record of a reading fixes its start. Of `shares` and `original`, the latest wins.

    A record with a rewind or a notice starts nothing. It has this form for the older routers.
    """

    v: Literal[1] = 1
    reading: Reading
    topic_id: str | None  # None: the topic did not exist yet
    offsets: list[int]
    shares: list[str] | None = None  # the agents that it has replaced, or that have replaced it
    original: str | None = None  # on `events`: the original name of an agent that is in a rename
    rewind: Rewind | msgspec.UnsetType = msgspec.UNSET
    notice: Notice | msgspec.UnsetType = msgspec.UNSET

    def offset(self, topic_id: str, partition: int) -> int:
        """A partition or topic that was created later is read from its beginning."""
        known = self.topic_id is not None and same_topic(self.topic_id, topic_id)
        return self.offsets[partition] if known and partition < len(self.offsets) else 0


class Connection(msgspec.Struct, frozen=True, array_like=True):
    role: str
    topic: str
    agent: str
    connector: str


class DeployedConnector(msgspec.Struct, frozen=True):
    version: str  # a digest of its fields, its codec and its agents' keys
    statuses: list[str]


class Topology(msgspec.Struct, frozen=True):
    """What a router's project has, so that the next deployment can tell who left and who joined."""

    agents: list[str]
    connections: list[Connection]
    shaped: list[str] = []  # the outbound topics that get more than a copy of each result
    connectors: dict[str, DeployedConnector] = {}
    lacks_registry: bool = False


class Rerun(msgspec.Struct, frozen=True):
    """The history of one partition that an agent gets again."""

    rewind: str
    until: int  # where it was before
    resume: int  # where it goes on from there: further, if a recovery has routed those between
    left_out: frozenset[int]


class Rewound(msgspec.Struct, frozen=True):
    applied: frozenset[tuple[str, str]] = frozenset()  # each rewind's id, with each of its agents
    reruns: dict[str, Rerun] = {}  # by agent


class Position(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A partition's record: the offset of each agent's next record.

    The first partition of `events` always has an owner, so its record holds that router's topology.
    """

    v: Literal[1]
    topic_id: str
    offsets: dict[str, int]
    topology: Topology | None = msgspec.field(default=None, name="roster")
    rewound: Rewound | None = None  # under a key of its own, which an older router leaves alone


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
    return dict(map(position_in, latest.values()))


def read_starts(settings: Settings, end: int, first: int = 0) -> list[Start]:
    """In the order of the log."""
    partition = settings.topic("positions"), STARTS_PARTITION
    messages = clients.read_range(settings, {partition: end}, {partition: first})
    return [decoded(_decode_start, message) for message in messages]


def _encoded(key: PositionKey) -> bytes:
    return f"{key.role}/{key.topic}/{key.partition}".encode()


def position_in(message: Message) -> tuple[PositionKey, Position]:
    try:
        role, topic, number = (message.key() or b"").decode().split("/")
        return PositionKey(role, topic, int(number)), _decode_position(message.value() or b"")
    except ValueError:
        raise unreadable(message) from None
