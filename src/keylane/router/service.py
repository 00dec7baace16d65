"""The router's services: one loop for all that comes in, and one for each outbound topic."""

from collections import defaultdict
from functools import partial
from itertools import product

import structlog

from keylane.formats.choice import report_registry
from keylane.formats.custom import Encoder
from keylane.formats.registry import URL
from keylane.messages.depth import make_room
from keylane.project.fields.change_events import shared_id
from keylane.project.model import Project
from keylane.router.notices import version_of
from keylane.router.outbound import Outbound
from keylane.router.outbound_records import Shape
from keylane.router.position_records import ROUTER, Connection, DeployedConnector, Reading, Topology
from keylane.router.positions import ReadingJob
from keylane.router.routing import Routes
from keylane.router.starts import Readers, Starts
from keylane.service import Service
from keylane.settings import Settings
from keylane.streams.loop import Loop

log = structlog.get_logger()

_ANY_AGENT = ""  # a record of `events` or `replays` names its own


def router_services(settings: Settings, project: Project) -> list[Service]:
    make_room()  # to pass on a deeply nested result
    report_registry(settings, [connector.spec for connector in project.connectors])
    for connector in project.connectors:
        if cause := shared_id(connector.spec):
            log.warning("A connector may lose rows", connector=connector.spec.name, cause=cause)
    jobs = reading_jobs(settings, project)
    return [Loop(settings, job.role, job, to_user_topic=job.role != ROUTER) for job in jobs]


def reading_jobs(settings: Settings, project: Project) -> list[ReadingJob]:
    """The inbound job, and then one for each outbound topic."""
    from_earliest = {Reading(ROUTER, settings.topic("events"), _ANY_AGENT): True}
    outbound: dict[str, dict[tuple[str, str], Shape]] = defaultdict(dict)
    connections = []
    for connector in project.connectors:
        spec, topic = connector.spec, connector.spec.config.topic
        if spec.mode == "outbound":
            encoder = Encoder(project, spec.encode, settings.hash_seed) if spec.encode else None
            shape = Shape(settings, spec, encoder.write_many if encoder else None)
            outbound[topic] |= dict.fromkeys(product(spec.agents, spec.statuses), shape)
            from_earliest[Reading(_outbound(topic), settings.topic("replays"), _ANY_AGENT)] = True
        for agent in spec.agents:
            if spec.mode == "inbound":
                reading = Reading(ROUTER, topic, agent)
                earliest = spec.config.auto_offset_reset == "earliest"
                # History goes to an agent only if all its connectors on that topic ask for it.
                from_earliest[reading] = earliest and from_earliest.get(reading, True)
            else:
                reading = Reading(_outbound(topic), settings.topic("results"), agent)
                from_earliest[reading] = False
            connections.append(Connection(reading.role, reading.topic, agent, spec.name))
    shaped = [topic for topic, own in outbound.items() if not all(s.plain for s in own.values())]
    deployed = {
        each.spec.name: DeployedConnector(version_of(project, each), list(each.spec.statuses))
        for each in project.connectors
    }
    lacks_registry = not settings.variables.get(URL)
    topology = Topology(list(project.agents), connections, shaped, deployed, lacks_registry)
    starts = Starts(settings, project, topology, from_earliest)

    def to_topic(topic: str, readers: Readers) -> Outbound:
        shapes = dict(outbound[topic])
        for (agent, status), shape in outbound[topic].items():
            reading = Reading(_outbound(topic), settings.topic("results"), agent)
            for name in readers.others[reading]:
                shapes.setdefault((name, status), shape)
        return Outbound(settings, topic, shapes)

    def to_agents(readers: Readers) -> Routes:
        return Routes(settings, project, readers.names, starts.notices)

    return [ReadingJob(settings, ROUTER, starts, to_agents)] + [
        ReadingJob(settings, _outbound(topic), starts, partial(to_topic, topic))
        for topic in outbound
    ]


def _outbound(topic: str) -> str:
    return f"outbound.{topic}"
