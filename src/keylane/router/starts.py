"""Where each connector starts: fixed once, by the first router that sees it.

Routers append proposals to partition 0 of `positions`, each under a key of its own, and the first
in the log wins. They are written outside transactions, so a dead router never holds them up.
Renames, and who shares a position with whom, are kept there too.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import structlog
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, TopicDescription  # type: ignore[attr-defined]

from keylane.project.model import Project
from keylane.project.renames import Names
from keylane.router import sharing
from keylane.router.notices import Notices
from keylane.router.position_records import (
    ROUTER,
    Connection,
    Position,
    PositionKey,
    Reading,
    Rewind,
    Start,
    Topology,
    read_positions,
    topology_key,
)
from keylane.router.start_log import StartLog
from keylane.settings import Settings
from keylane.streams import clients, topics

log = structlog.get_logger()


@dataclass(frozen=True)
class Readers:
    """The agents that one role reads for, each with the other names that share its position."""

    others: Mapping[Reading, frozenset[str]]
    names: Names
    rewinds: Sequence[tuple[str, Rewind]] = ()  # each with its topic

    @property
    def readings(self) -> list[Reading]:
        """A result bears one name, and a router cannot pass on those whose name it does not know.

        So on the way out each name keeps an offset of its own, and is read for in its own right.
        """
        outbound = [
            Reading(reading.role, reading.topic, name)
            for reading, names in self.others.items()
            if reading.role != ROUTER
            for name in sorted(names)
        ]
        return list(dict.fromkeys([*self.others, *outbound]))

    def followers(self, reading: Reading) -> frozenset[str]:
        """The names whose offset moves with this reading's."""
        return self.others[reading] if reading.role == ROUTER else frozenset()


class Starts:
    """A router's loops share one, so that no run ends before the outbound starts are fixed."""

    def __init__(
        self,
        settings: Settings,
        project: Project,
        topology: Topology,
        from_earliest: dict[Reading, bool],
    ) -> None:
        self.topology = topology
        self._settings = settings
        self._project = project
        self.from_earliest = from_earliest
        self.log = StartLog(settings)
        self.fixed = self.log.fixed
        self.notices = Notices(topology)
        self._deployment_recorded = False
        self._spare_admin: AdminClient | None = None
        self._lock = threading.RLock()

    def readers(self, role: str) -> Readers:
        with self._lock:
            readings = [reading for reading in self.from_earliest if reading.role == role]
            others = {reading: self._others(reading) for reading in readings}
            return Readers(
                others, self.log.names, tuple(self.log.rewinds) if role == ROUTER else ()
            )

    def _others(self, reading: Reading) -> frozenset[str]:
        names = self.log.shares.get(reading, frozenset())
        if reading.role != ROUTER:
            # The results of an agent that is still there go only where its own connectors say.
            gone = names.difference(self.log.names.agents(self._project))
            return gone.union(self.log.names.others(reading.agent))
        return frozenset(
            name
            for name in names
            if Reading(reading.role, reading.topic, name) not in self.from_earliest
        )

    def fix(self, admin: AdminClient) -> None:
        """Give each new reading its start. One whose topic cannot be inspected waits."""
        with self._lock:
            if self._deployment_recorded:
                self._refresh(admin)
            else:
                topics.ensure_topics(self._settings)
                self._record_deployment(admin)
            roles = dict.fromkeys(reading.role for reading in self.from_earliest)
            new = [r for role in roles for r in self.readers(role).readings if r not in self.fixed]
            if new and (proposals := self._propose(admin, new)):
                self.write(proposals)
                self.log.catch_up(admin)
                for proposal in proposals:
                    self._log_start(self.fixed[proposal.reading])

    def _record_deployment(self, admin: AdminClient) -> None:
        """Record what this project changes of the last one that a router ran."""
        # In this order: a router records its changes before it stores its topology.
        positions = read_positions(self._settings, admin, wait=False)
        self.log.catch_up(admin)
        stored = positions.get(topology_key(self._settings))
        last = stored.topology if stored else None
        last = last or sharing.likely_topology(self.fixed, positions, self.topology)
        names = self.log.names.after(self._project, [last.agents])
        changes = [*self._renames(names), *self._replacements(last, names, positions)]
        if changes := [*changes, *self._new_destinations(last, names, positions)]:
            self.write(changes)
            self.log.catch_up(admin)
        self._deployment_recorded = True

    def _renames(self, names: Names) -> Iterator[Start]:
        for name, original in names.originals.items() - self.log.names.originals.items():
            reading = Reading(ROUTER, self._settings.topic("events"), name)
            yield Start(reading=reading, topic_id=None, offsets=[], original=original)

    def _replacements(
        self, last: Topology, names: Names, positions: Mapping[PositionKey, Position]
    ) -> Iterator[Start]:
        before = sharing.connectors_by_topic(last)
        for (role, topic), has in sharing.connectors_by_topic(self.topology).items():
            had = before[role, topic]
            starts = {
                reading.agent: start
                for reading, start in self.fixed.items()
                if (reading.role, reading.topic) == (role, topic)
            }
            shares = {
                a: self.log.shares.get(start.reading, frozenset()) for a, start in starts.items()
            }
            replaced = sharing.replacements(had, has, starts, names)
            for agent, others in sharing.shares_after(shares, had, has, replaced).items():
                if others == shares.get(agent, set()):
                    continue
                if agent not in starts:
                    other = starts[min(replaced[agent], key=lambda name: (name not in had, name))]
                    reading = Reading(role, topic, agent)
                    starts[agent] = sharing.start_in_place_of(reading, other, positions)
                if agent in replaced:
                    event = "An agent goes on from the position of another"
                    log.info(event, role=role, topic=topic, agent=agent, others=sorted(others))
                yield msgspec.structs.replace(starts[agent], shares=sorted(others))

    def _new_destinations(
        self, last: Topology, names: Names, positions: Mapping[PositionKey, Position]
    ) -> Iterator[Start]:
        """An outbound connector takes the results that still wait along to its new topic."""
        roles = {each.connector: each.role for each in last.connections if each.role != ROUTER}
        for role, topic, agent, connector in map(
            msgspec.structs.astuple, self.topology.connections
        ):
            if role == ROUTER or roles.get(connector, role) == role:
                continue
            for name in {agent, *names.others(agent)}:
                old, new = Reading(roles[connector], topic, name), Reading(role, topic, name)
                had = Connection(old.role, topic, name, connector) in last.connections
                if old in self.fixed and new not in self.fixed and (had or name != agent):
                    event = "A connector goes on with its new topic from where it was"
                    log.info(event, role=role, agent=name, connector=connector)
                    start = sharing.start_in_place_of(old, self.fixed[old], positions)
                    yield msgspec.structs.replace(start, reading=new)

    def _refresh(self, admin: AdminClient) -> None:
        """Learn of later deployments. This router may outlive them, as in a rollback."""
        admin = self._spare_admin or admin
        try:
            admin.poll(0)
            self.log.catch_up(admin)
            self.notices.publish(self.log)
        except KafkaException as failure:
            self._spare_admin = clients.admin(self._settings)  # it may keep to a former leader
            event = "Cannot look for other routers' connectors"
            clients.problems.report(event, event, cause=failure.args[0].str())

    def _propose(self, admin: AdminClient, readings: Sequence[Reading]) -> list[Start]:
        described = topics.describe(admin, {reading.topic for reading in readings})
        proposals = []
        for reading in readings:
            try:
                proposals.append(self._start(admin, reading, described[reading.topic].result()))
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    proposals.append(Start(reading=reading, topic_id=None, offsets=[]))
                elif reading.topic in map(self._settings.topic, ("events", "results")):
                    raise
                else:
                    event = "Cannot tell where a connector starts"
                    clients.problems.report(reading, event, topic=reading.topic, cause=error.str())
        return proposals

    def _start(self, admin: AdminClient, reading: Reading, topic: TopicDescription) -> Start:
        partitions = [(reading.topic, number) for number in range(len(topic.partitions))]
        # The stable end, because a transaction that is still open commits after this moment.
        find = clients.first_offsets if self.from_earliest.get(reading) else clients.stable_offsets
        found = find(admin, partitions)
        offsets = [found[partition] for partition in partitions]
        return Start(reading=reading, topic_id=str(topic.topic_id), offsets=offsets)

    def write(self, proposals: list[Start]) -> None:
        self.log.write(proposals)

    def _log_start(self, start: Start) -> None:
        reading = start.reading
        if not reading.agent or reading not in self.from_earliest:
            return
        if start.topic_id is None:
            where = "the beginning of its topic, which does not exist yet"
        elif self.from_earliest[reading]:
            where = "the earliest record of its topic"
        else:
            where = "the end of its topic, and skips the history"
        fields = msgspec.structs.asdict(reading)
        log.info(f"A new connector starts at {where}", **fields, offsets=start.offsets)
