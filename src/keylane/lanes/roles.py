"""The router's services: one loop for all that comes in, and one for each outbound topic."""

from collections import defaultdict
from collections.abc import Sequence

from confluent_kafka import Message

from keylane.lanes.outbound import Outbound
from keylane.lanes.positions import Deliver, ReadingJob
from keylane.lanes.routing import Routes
from keylane.lanes.starts import Reading, Starts
from keylane.project.model import Project
from keylane.service import Service
from keylane.settings import Settings
from keylane.streams.handler import Output
from keylane.streams.loop import Loop
from keylane.streams.topics import DEFAULT_EVENT_LIMIT, event_limit

ROUTER = "router"
_ANY_AGENT = ""  # a record of `events` names its own


def router_services(settings: Settings, project: Project) -> list[Service]:
    from_earliest = {Reading(ROUTER, settings.topic("events"), _ANY_AGENT): True}
    outbound: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for connector in project.connectors:
        spec, topic = connector.spec, connector.spec.config.topic
        for agent in spec.agents:
            if spec.mode == "inbound":
                reading = Reading(ROUTER, topic, agent)
                earliest = spec.config.auto_offset_reset == "earliest"
                # History goes to an agent only if all its connectors on that topic ask for it.
                from_earliest[reading] = earliest and from_earliest.get(reading, True)
            else:
                from_earliest[Reading(_outbound(topic), settings.topic("results"), agent)] = False
                outbound[topic][agent].update(spec.statuses)
    starts = Starts(settings, from_earliest)

    def loop(role: str, destination: _Inbound | Outbound) -> Loop:
        readings = [reading for reading in from_earliest if reading.role == role]
        job = ReadingJob(settings, readings, starts, destination)
        return Loop(settings, role, job, foreign=role != ROUTER)

    return [
        loop(ROUTER, _Inbound(settings, project)),
        *(loop(_outbound(topic), Outbound(topic, wanted)) for topic, wanted in outbound.items()),
    ]


def _outbound(topic: str) -> str:
    return f"outbound.{topic}"


class _Inbound:
    def __init__(self, settings: Settings, project: Project) -> None:
        self._settings = settings
        self._routes = Routes(settings, project, DEFAULT_EVENT_LIMIT)
        self._events = settings.topic("events")

    def prepare(self, sources: Sequence[str]) -> None:
        theirs = [topic for topic in sources if topic != self._events]
        self._routes.event_limit = event_limit(self._settings, theirs)

    def deliver_from(self, topic: str) -> Deliver:
        return self._route_event if topic == self._events else self._routes.route_source

    def _route_event(self, message: Message, _: Sequence[str], out: Output, now: int) -> None:
        self._routes.route_event(message, out, now)
