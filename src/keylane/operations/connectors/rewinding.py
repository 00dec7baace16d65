"""Running a connector's history again: counting it, and asking the routers for it."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b

from confluent_kafka import Message
from confluent_kafka.admin import AdminClient
from msgspec import json, structs

from keylane.clock import from_datetime
from keylane.errors import Conflict, NotFound, UsageError
from keylane.operations.connectors.erased import Erased, erased_records, last_erasure
from keylane.operations.connectors.fates import Fates, inbound_connector, topology_of
from keylane.operations.connectors.progress import Extent, Place, Progress, required_extent
from keylane.operations.connectors.shapes import AgentHistory, Fate, RewindReport
from keylane.project.model import Connector, Project
from keylane.project.renames import agent_hint
from keylane.router.position_records import ROUTER, Rewind
from keylane.router.sharing import connectors_by_topic
from keylane.router.start_log import StartLog
from keylane.settings import Settings
from keylane.store.database import connect
from keylane.streams import clients, topics
from keylane.streams.clients import Partition, offset_of, partition_of

MAX_LEFT_OUT = 40_000  # their offsets must fit in one record
_OUTBOUND = (
    "It writes each result exactly once, so it cannot be rewound. To make the results again, "
    "rewind the inbound connector."
)
_COUNTED_AS = {
    "run": "runs",
    "filtered": "filtered",
    "dead_letter": "dead_letters",
    "tombstone": "tombstones",
}


@dataclass(frozen=True)
class Plan:
    report: RewindReport
    rewind: Rewind
    last_erasure: int | None

    @property
    def is_empty(self) -> bool:
        return not any(each.records for each in self.report.agents)


def plan(
    settings: Settings, project: Project, name: str, to: datetime, only: Sequence[str] = ()
) -> Plan:
    """It reads the whole history, and changes nothing."""
    connector = inbound_connector(project, name, _OUTBOUND)
    spec, topic = connector.spec, connector.spec.config.topic
    agents = _chosen(project, connector, only)
    with topics.connected(settings) as admin:
        progress = Progress(settings)
        progress.catch_up(admin)
        extent = required_extent(admin, topic)
        local = topology_of(settings, project)
        readers = connectors_by_topic(local)[ROUTER, topic]
        started = progress.places(ROUTER, topic, readers, extent)
        if missing := [agent for agent in agents if agent not in started]:
            raise Conflict(
                f"No router has read {topic} for {', '.join(missing)}, so there is no position to "
                "rewind. Deploy the connector first, or give it `auto_offset_reset: earliest`."
            )
        with connect(settings) as db:
            erased = erased_records(settings, admin, db, topic)
        starts = clients.offsets_at(admin, extent.ends, max(0, from_datetime(to)))
        fates = Fates(settings, admin, project, connector)
        history = _History({agent: started[agent] for agent in agents}, erased)
        history.read(settings, fates, extent, starts)
        notes = [*_removed(admin, extent, starts), *history.erasure_notes()]
    if history.counts:
        notes[:0] = _effects(project, history, len(readers) > len(agents))
        notes += fates.warnings()
        if progress.topology.connectors.get(spec.name) != local.connectors[spec.name]:
            notes.append(
                "The router that ran last has another version of this connector, or is an older "
                "Keylane. These counts are by this folder's: deploy it first."
            )
    rewind = Rewind(
        id=uuid.uuid4().hex,
        topic_id=extent.topic_id,
        agents=agents,
        offsets={number: offset for (_, number), offset in starts.items()},
        left_out={number: sorted(offsets) for number, offsets in history.left_out.items()},
    )
    counted = [history.of(agent) for agent in agents]
    report = RewindReport(connector=spec.name, topic=topic, to=to, agents=counted, notes=notes)
    return Plan(report, rewind, erased.last_at)


def rewind(settings: Settings, planned: Plan) -> RewindReport:
    """One record asks for all of it. Each partition's router takes it from there, now or later."""
    with connect(settings) as db:
        if last_erasure(db) != planned.last_erasure:
            raise Conflict("Nothing was rewound: someone was erased since the preview. Try again.")
    with topics.connected(settings):
        StartLog(settings).write_rewind(planned.report.topic, planned.rewind)
    return structs.replace(planned.report, rewound=True)


def _chosen(project: Project, connector: Connector, only: Sequence[str]) -> list[str]:
    agents, names = connector.spec.agents, [name.strip() for name in only]
    for name in names:
        if name not in agents:
            hint = agent_hint(name, agents, project.agents)
            raise NotFound(f"The connector {connector.spec.name} has no agent {name[:100]!r}{hint}")
    return [agent for agent in agents if agent in names or not names]


class _History:
    """The records between a time and each agent's position, counted by their fates."""

    def __init__(self, places: Mapping[str, Mapping[Partition, Place]], erased: Erased) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.left_out: dict[int, set[int]] = defaultdict(set)
        self._places, self._erased = places, erased
        self._seen: set[bytes] = set()
        self._erased_ids: set[bytes] = set()
        self._oldest: int | None = None  # in milliseconds

    def of(self, agent: str) -> AgentHistory:
        counts = self.counts.get(agent, Counter())
        return AgentHistory(agent_name=agent, records=counts.total(), **counts)

    def read(
        self, settings: Settings, fates: Fates, extent: Extent, starts: dict[Partition, int]
    ) -> None:
        ends = {p: max(places[p].offset for places in self._places.values()) for p in starts}
        self._note_erased_ids(settings, fates, extent)
        for batch in clients.read_batches(settings, ends, starts=starts):
            for message, _, each in fates.of([m for m in batch if _is_before(m, ends)]):
                self._count(message, each)
        if sum(map(len, self.left_out.values())) > MAX_LEFT_OUT:
            raise UsageError(
                f"That history has over {MAX_LEFT_OUT:,} erased events, which is more than a "
                "rewind can leave out. Choose a later time."
            )

    def _note_erased_ids(self, settings: Settings, fates: Fates, extent: Extent) -> None:
        """A duplicate of an erased event made no run of its own, and must make none now."""
        starts: dict[Partition, int] = {}
        ends: dict[Partition, int] = {}
        for partition, end in extent.ends.items():
            own = (offset for number, offset, _ in self._erased.records if number == partition[1])
            if kept := [offset for offset in own if extent.first[partition] <= offset < end]:
                starts[partition], ends[partition] = min(kept), max(kept) + 1
        for batch in clients.read_batches(settings, ends, starts=starts):
            for judged in fates.of([message for message in batch if self._erased.has(message)]):
                self._erased_ids.update(filter(None, map(_identity, judged.fates)))

    def _count(self, message: Message, fates: list[Fate]) -> None:
        partition, offset = partition_of(message), offset_of(message)
        identities = [_identity(fate) for fate in fates]
        erased = self._erased.has(message) or not self._erased_ids.isdisjoint(identities)
        if erased:
            self.left_out[partition[1]].add(offset)
        at = message.timestamp()[1]
        self._oldest = at if self._oldest is None else min(at, self._oldest)
        for fate, identity in zip(fates, identities, strict=True):
            places = self._places.get(fate.agent_name)
            if not places or offset >= places[partition].offset:
                continue
            counted_as = "erased" if erased else _COUNTED_AS[fate.outcome]
            if counted_as == "runs" and identity:
                counted_as = "duplicates" if identity in self._seen else counted_as
                self._seen.add(identity)
            self.counts[fate.agent_name][counted_as] += 1

    def erasure_notes(self) -> Iterator[str]:
        last_at = self._erased.last_at
        if self.left_out or (
            last_at and self._oldest is not None and self._oldest < last_at / 1000
        ):
            yield (
                "People have been erased since this history began. The events of their erased runs "
                "and dead letters are left out. Any others of theirs will run: those that had no "
                "stored run then, and all of an erasure older than KEYLANE_RETENTION_DAYS. Repeat "
                "your erasures when the rewind is done."
            )


def _is_before(message: Message, ends: Mapping[Partition, int]) -> bool:
    return offset_of(message) < ends[partition_of(message)]


def _identity(fate: Fate) -> bytes | None:
    """Events are duplicates if they have one id in one lane."""
    if fate.event_id is None:
        return None
    return blake2b(json.encode((fate.agent_name, fate.key, fate.event_id)), digest_size=12).digest()


def _effects(project: Project, history: _History, has_others: bool) -> Iterator[str]:
    yield (
        "Each run is a new one, so its effects happen again, and outbound connectors write its "
        "result. An event runs even if its id is remembered. Duplicates within this history are "
        "one run."
    )
    for name in history.counts:
        if (rule := project.agents[name].spec.concurrency) and rule.on_conflict != "queue":
            yield (
                f"{name} has `on_conflict: {rule.on_conflict}`. History arrives all at once, so "
                "most runs of a busy key will be dropped or replaced."
            )
    if has_others:
        yield "The topic's other agents get nothing twice, but they wait while it is read."


def _removed(admin: AdminClient, extent: Extent, starts: dict[Partition, int]) -> Iterator[str]:
    """Of the partitions that have lost records, and have none left from before the time."""
    oldest = clients.offsets_at(admin, extent.ends, 0)
    if cut := [p for p, first in extent.first.items() if first and starts[p] <= oldest[p]]:
        numbers = ", ".join(f"{extent.first[p]:,} of partition {p[1]}" for p in cut)
        yield (
            f"Retention has removed the first offsets ({numbers}), so the history may begin later "
            "than you asked."
        )
