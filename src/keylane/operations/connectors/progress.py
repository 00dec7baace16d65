"""Where the routers have got to, as `positions` has it. It needs no project and no router."""

from collections.abc import Collection
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from keylane.errors import NotFound
from keylane.router.position_records import (
    POSITIONS_PARTITION,
    Position,
    PositionKey,
    Reading,
    Topology,
    position_in,
    topology_key,
)
from keylane.router.rewinds import Reruns, rewound_key
from keylane.router.start_log import StartLog
from keylane.settings import Settings
from keylane.streams import clients, topics
from keylane.streams.clients import Partition
from keylane.streams.topic_ids import same_topic


class Extent(NamedTuple):
    """What a reader of committed records can get from a topic now."""

    topic_id: str
    first: dict[Partition, int]
    ends: dict[Partition, int]


class Place(NamedTuple):
    offset: int
    reached: int  # further than its offset while it is rewound


def extent_of(admin: AdminClient, topic: str) -> Extent | None:
    """None if there is no such topic."""
    try:
        found = topics.describe(admin, [topic])[topic].result()
    except KafkaException as failure:
        if failure.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            return None
        raise
    partitions = [(topic, number) for number in range(len(found.partitions))]
    first = clients.first_offsets(admin, partitions)
    return Extent(str(found.topic_id), first, clients.stable_offsets(admin, partitions))


def required_extent(admin: AdminClient, topic: str) -> Extent:
    if (extent := extent_of(admin, topic)) is None:
        raise NotFound(f"The topic {topic} does not exist.")
    return extent


class Progress:
    """Each `catch_up` reads only what is new."""

    def __init__(self, settings: Settings) -> None:
        self.log = StartLog(settings)
        self.positions: dict[PositionKey, Position] = {}
        self._settings = settings
        self._partition = settings.topic("positions"), POSITIONS_PARTITION
        self._end = 0

    def catch_up(self, admin: AdminClient) -> None:
        if not clients.partitions_of(admin, self._partition[0]):
            return  # no node has ever started
        ends = clients.stable_offsets(admin, [self._partition])
        messages = clients.read_range(self._settings, ends, {self._partition: self._end})
        latest = {message.key(): message for message in messages}
        self.positions |= dict(map(position_in, latest.values()))
        self._end = ends[self._partition]
        self.log.catch_up(admin)

    @property
    def topology(self) -> Topology:
        """Of the router that ran last."""
        stored = self.positions.get(topology_key(self._settings))
        return (stored and stored.topology) or Topology([], [])

    def places(
        self, role: str, topic: str, agents: Collection[str], extent: Extent
    ) -> dict[str, dict[Partition, Place]]:
        """Where a router would go on, after every rewind. Only agents that have a start are in it.

        `agents` are all that read the topic in this role.
        """
        readings = [Reading(role, topic, agent) for agent in agents]
        starts = {each.agent: self.log.fixed[each] for each in readings if each in self.log.fixed}
        followers = {
            agent: self.log.shares.get(start.reading, frozenset()).difference(agents)
            for agent, start in starts.items()
        }
        places: dict[str, dict[Partition, Place]] = {agent: {} for agent in starts}
        for partition, end in extent.ends.items():
            number, first = partition[1], extent.first[partition]
            saved = self.positions.get(PositionKey(role, *partition))
            stored = saved.offsets if saved else {}
            if saved and not same_topic(saved.topic_id, extent.topic_id):
                stored = dict.fromkeys(stored, 0)
            offsets = {}
            for agent, start in starts.items():
                known = [stored[name] for name in (agent, *followers[agent]) if name in stored]
                offsets[agent] = min(end, max(known, default=start.offset(extent.topic_id, number)))
            key = rewound_key(*partition)
            reruns = Reruns(key, extent.topic_id, self.positions.get(key), followers)
            for agent, offset in reruns.apply(self.log.rewinds, offsets, first).items():
                places[agent][partition] = Place(offset, reruns.reached(agent, offset))
        return places
