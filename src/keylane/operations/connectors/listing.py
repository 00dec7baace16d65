"""Each connector's position, lag and warnings."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import NamedTuple, get_args

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message
from confluent_kafka.admin import AdminClient

from keylane.messages.results import ENDED
from keylane.operations.connectors.lag import count_behind
from keylane.operations.connectors.progress import Extent, Place, Progress, extent_of
from keylane.operations.connectors.shapes import (
    AgentPosition,
    ConnectorSummary,
    ConnectorWarning,
    PartitionPosition,
    State,
)
from keylane.router.position_records import ROUTER, Connection, Reading, Topology
from keylane.router.sharing import connectors_by_topic
from keylane.settings import Settings
from keylane.streams.clients import Partition

_WORST_LAST = get_args(State)


class _Results(NamedTuple):
    """Those that an outbound connector writes for one agent."""

    names: frozenset[str]
    statuses: frozenset[str]


class _Ending(msgspec.Struct):
    agent_name: str
    status: str


def list_warnings(progress: Progress) -> list[ConnectorWarning]:
    versions = {name: each.version for name, each in progress.topology.connectors.items()}
    found = {
        ConnectorWarning(n.connector, n.kind, None if n.kind == "waiting" else n.path, n.message)
        for n in progress.log.notices.values()
        if n.message and versions.get(n.connector) == n.version
    }
    return sorted(found, key=lambda each: (each.connector, each.kind, each.message))


def list_connectors(
    settings: Settings, admin: AdminClient, progress: Progress, local: Topology | None = None
) -> list[ConnectorSummary]:
    """The deployed ones, by name, and those of a `local` project that are not deployed."""
    deployed, local = progress.topology, local or Topology([], [])
    names = {each.connector for each in deployed.connections}
    connections = deployed.connections + [c for c in local.connections if c.connector not in names]
    topology = Topology([], connections, connectors=local.connectors | deployed.connectors)
    return list(_Listing(settings, admin, progress, topology).connectors())


class _Listing:
    def __init__(
        self, settings: Settings, admin: AdminClient, progress: Progress, topology: Topology
    ) -> None:
        self._settings, self._admin = settings, admin
        self._progress, self._topology = progress, topology
        self._readers = connectors_by_topic(topology)
        self._extent = cache(self._find_extent)
        self._lag = cache(self._count)

    def connectors(self) -> Iterator[ConnectorSummary]:
        by_name: dict[str, list[Connection]] = defaultdict(list)
        for each in self._topology.connections:
            by_name[each.connector].append(each)
        warnings = list_warnings(self._progress)
        for name, connections in sorted(by_name.items()):
            own = [each for each in warnings if each.connector == name]
            waits = any(each.kind == "waiting" for each in own)
            agents = [self._agent(each, waits) for each in connections]
            furthest = max(agents, key=lambda each: -1 if each.lag is None else each.lag)
            yield ConnectorSummary(
                name=name,
                mode="inbound" if connections[0].role == ROUTER else "outbound",
                topic=_users_topic(connections[0]),
                state=max((each.state for each in agents), key=_WORST_LAST.index),
                lag=furthest.lag,
                lag_exact=furthest.lag_exact,
                agents=agents,
                warnings=own,
            )

    def _agent(self, connection: Connection, waits: bool) -> AgentPosition:
        role, topic, agent = connection.role, connection.topic, connection.agent
        if Reading(role, topic, agent) not in self._progress.log.fixed:
            denied = self._extent(_users_topic(connection)) == "denied"
            return AgentPosition(agent_name=agent, state="denied" if denied else "not_started")
        if not isinstance(extent := self._extent(topic), Extent):
            lag = 0 if extent == "no_topic" else None
            return AgentPosition(agent_name=agent, state=extent, lag=lag)
        places = self._progress.places(role, topic, self._readers[role, topic], extent)[agent]
        positions = {p: max(place.offset, extent.first[p]) for p, place in places.items()}
        results = None if role == ROUTER else self._results(connection)
        lag, exact = self._lag(tuple(positions.items()), results)
        state = _state(places.values(), waits) if lag or not exact else "current"
        theirs = self._extent(_users_topic(connection))
        return AgentPosition(
            agent_name=agent,
            state=state if isinstance(theirs, Extent) else theirs,
            lag=lag,
            lag_exact=exact,
            lost=sum(positions[p] - place.offset for p, place in places.items()),
            partitions=[PartitionPosition(p[1], at, extent.ends[p]) for p, at in positions.items()],
        )

    def _results(self, connection: Connection) -> _Results:
        log, agent = self._progress.log, connection.agent
        shares = log.shares.get(Reading(connection.role, connection.topic, agent), frozenset())
        gone = shares.difference(self._progress.topology.agents)
        known = self._topology.connectors.get(connection.connector)
        statuses = frozenset(known.statuses) if known else ENDED
        return _Results(gone.union([agent], log.names.others(agent)), statuses)

    def _find_extent(self, topic: str) -> Extent | State:
        try:
            return extent_of(self._admin, topic) or "no_topic"
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise
            return "denied"

    def _count(
        self, positions: tuple[tuple[Partition, int], ...], results: _Results | None
    ) -> tuple[int, bool]:
        extent = self._extent(positions[0][0][0])
        assert isinstance(extent, Extent)
        concerns = partial(_is_one_of, results) if results else lambda _: True
        return count_behind(self._settings, dict(positions), extent.ends, concerns)


def _users_topic(connection: Connection) -> str:
    return connection.topic if connection.role == ROUTER else connection.role.partition(".")[2]


def _state(places: Collection[Place], waits: bool) -> State:
    """Of an agent that is behind."""
    if waits:
        return "waiting"
    return "rewinding" if any(each.offset < each.reached for each in places) else "behind"


def _is_one_of(results: _Results, message: Message) -> bool:
    try:
        ending = msgspec.json.decode(message.value() or b"", type=_Ending)
    except (ValueError, RecursionError):
        return False
    return ending.agent_name in results.names and ending.status in results.statuses
