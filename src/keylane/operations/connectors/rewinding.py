"""Running a connector's history again: counting it, and asking the routers for it."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from confluent_kafka.admin import AdminClient
from msgspec import structs

from keylane.clock import from_datetime
from keylane.errors import Conflict, NotFound
from keylane.operations.connectors.erased import erased_records, last_erasure
from keylane.operations.connectors.fates import Fates, inbound_connector, topology_of
from keylane.operations.connectors.history import History
from keylane.operations.connectors.progress import Extent, Progress, required_extent
from keylane.operations.connectors.shapes import RewindReport
from keylane.project.model import Connector, Project
from keylane.project.renames import agent_hint
from keylane.router.position_records import ROUTER, Rewind
from keylane.router.sharing import connectors_by_topic
from keylane.router.start_log import StartLog
from keylane.settings import Settings
from keylane.store.database import connect
from keylane.streams import clients, topics
from keylane.streams.clients import Partition

_OUTBOUND = (
    "It writes each result exactly once, so it cannot be rewound. To make the results again, "
    "rewind the inbound connector."
)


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
        history = History({agent: started[agent] for agent in agents}, erased)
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


def _effects(project: Project, history: History, has_others: bool) -> Iterator[str]:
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
