"""Running a connector's history again: counting it, and asking the routers for it."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from confluent_kafka.admin import AdminClient
from msgspec import structs

from keylane.clock import from_datetime, now
from keylane.errors import Conflict, NotFound
from keylane.operations.connectors.erased import Erased, erased_records, last_erasure
from keylane.operations.connectors.fates import Fates, inbound_connector, topology_of
from keylane.operations.connectors.history import History
from keylane.operations.connectors.progress import Extent, Progress, required_extent
from keylane.operations.connectors.shapes import RewindReport
from keylane.operations.connectors.stored_runs import Spot, with_runs
from keylane.project.model import Connector, Project
from keylane.project.renames import agent_hint
from keylane.router.position_records import ROUTER, Rewind, Superseded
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
_SHARED = (
    "These agents also read the topic through {}, which is rewound too. A record is counted once "
    "for each connector."
)
_DIFFERS = "The router that ran last has another version of this connector, or is an older Keylane."


@dataclass(frozen=True)
class Plan:
    report: RewindReport
    rewind: Rewind
    last_erasure: int | None
    oldest: int  # the history's earliest timestamp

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
            advice = "Deploy the connector: it will read the topic from its earliest record."
            if spec.config.auto_offset_reset != "earliest":
                advice = "Deploy the connector first, or give it `auto_offset_reset: earliest`."
            raise Conflict(
                f"No router has read {topic} for {', '.join(missing)}, so there is no position to "
                f"rewind. {advice}"
            )
        with connect(settings) as db:
            erased = erased_records(settings, admin, db, topic, agents)
        deployed = progress.topology
        differs = deployed.connectors.get(spec.name) != local.connectors[spec.name]
        if differs and erased.records:
            raise Conflict(
                f"{_DIFFERS} The topic has erased events, whose duplicates only that version can "
                "tell. Deploy this folder first, or rewind from the one that is deployed."
            )
        starts = clients.offsets_at(admin, extent.ends, max(0, from_datetime(to)))
        history = History({agent: started[agent] for agent in agents}, erased)
        # An agent has one position on a topic, whatever connectors it has there.
        others = sorted({name for agent in agents for name in readers[agent]} - {spec.name})
        warnings = []
        for each in (connector, *(inbound_connector(project, it, _OUTBOUND) for it in others)):
            fates = Fates(
                settings, admin, project, each, routers_lack_registry=deployed.lacks_registry
            )
            history.read(settings, fates, extent, starts)
            warnings += fates.warnings()
        _require_readable(settings, topic, erased, history.in_doubt, agents)
        notes = [*_removed(admin, extent, starts), *history.erasure_notes()]
    if history.counts:
        notes[:0] = _effects(project, history, len(readers) > len(agents))
        if others:
            notes.insert(0, _SHARED.format(", ".join(others)))
        notes += warnings
        if differs:
            notes.append(f"{_DIFFERS} These counts are by this folder's: deploy it first.")
    rewind = Rewind(
        id=uuid.uuid4().hex,
        topic_id=extent.topic_id,
        agents=agents,
        offsets={number: offset for (_, number), offset in starts.items()},
        left_out=history.left_out,
    )
    counted = [history.of(agent) for agent in agents]
    report = RewindReport(connector=spec.name, topic=topic, to=to, agents=counted, notes=notes)
    return Plan(report, rewind, erased.last_at, history.oldest or 0)


def rewind(settings: Settings, planned: Plan) -> RewindReport:
    """One record asks for all of it. Each partition's router takes it from there, now or later."""
    with connect(settings) as db:
        if last_erasure(db) != planned.last_erasure:
            raise Conflict("Nothing was rewound: someone was erased since the preview. Try again.")
    with topics.connected(settings) as admin:
        letters = clients.partitions_of(admin, settings.topic("dead-letters"))
        ends = {number: end for (_, number), end in clients.end_offsets(admin, letters).items()}
        superseded = Superseded(ends=ends, at=now() // 1000, oldest=planned.oldest)
        asked = structs.replace(planned.rewind, superseded=superseded)
        StartLog(settings).write_rewind(planned.report.topic, asked)
    return structs.replace(planned.report, rewound=True)


def _require_readable(
    settings: Settings,
    topic: str,
    erased: Erased,
    in_doubt: Mapping[Spot, str | None],
    agents: Sequence[str],
) -> None:
    """A run proves that routers could read a record, so the fault is this terminal's."""
    if not in_doubt:
        return
    ran = {spot for own in erased.own.values() for spot in own & in_doubt.keys()}
    with connect(settings) as db:
        for agent in agents:
            ran = ran or with_runs(db, topic, agent, in_doubt)
    if ran:
        partition, offset, _ = spot = min(ran)
        raise Conflict(
            f"Offset {offset} of partition {partition} has had a run, but here {in_doubt[spot]}. "
            "Give this command the schema registry and the environment that the routers have."
        )


def _chosen(project: Project, connector: Connector, only: Sequence[str]) -> list[str]:
    agents, names = connector.spec.agents, [name.strip() for name in only]
    for name in names:
        if name not in agents:
            hint = agent_hint(name, agents, project.agents)
            raise NotFound(f"The connector {connector.spec.name} has no agent {name[:100]!r}{hint}")
    return [agent for agent in agents if agent in names or not names]


def _effects(project: Project, history: History, has_others: bool) -> Iterator[str]:
    if any(counts["signals"] for counts in history.counts.values()):
        yield (
            "Each signal is sent again, even if a run has had it: to the run that holds its key "
            "now, or else to the key's next run."
        )
        if not any(counts["runs"] for counts in history.counts.values()):
            return
    yield (
        "Each run is a new one, so its effects happen again, and outbound connectors write its "
        "result. An event runs even if its id is remembered. Duplicates within this history are "
        "one run."
    )
    for name in history.counts:
        if (rule := project.agents[name].spec.concurrency) and rule.on_conflict != "queue":
            outcome = (
                f"a key's events will share runs, up to {rule.max_events} in each"
                if rule.on_conflict == "collect"
                else "most runs of a busy key will be dropped or replaced"
            )
            yield (
                f"{name} has `on_conflict: {rule.on_conflict}`. History arrives all at once, so "
                f"{outcome}."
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
