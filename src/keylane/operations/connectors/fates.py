"""What a router would make of a connector's records, by the project in a folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import KafkaException, Message
from confluent_kafka.admin import AdminClient

from keylane.errors import NotFound, Unreachable, UsageError
from keylane.formats.codec import Unavailable, Unequipped
from keylane.formats.framing import hint
from keylane.lanes.keys import DotPath
from keylane.lanes.payloads import BadEvent, Payload, kafka_key_text
from keylane.messages.events import EVENT_ID_HEADER
from keylane.operations.connectors.shapes import Fate
from keylane.project.model import Connector, Project
from keylane.project.problems import suggestion
from keylane.router.decoding import Decoded, Decoding, Record, Tombstone, payload_of, record_of
from keylane.router.notices import Notices
from keylane.router.position_records import Topology
from keylane.router.service import reading_jobs
from keylane.router.signals import SignalRule
from keylane.router.watching import Watch
from keylane.scrubbing import scrub
from keylane.settings import Settings
from keylane.streams import topics

_IN_DOUBT = (
    "Some records are dead letters by this terminal's schema registry, or by the codec as it runs "
    "here. Routers that have another registry or environment may read them."
)


class Judged(NamedTuple):
    message: Message
    payload: Payload | None
    fates: list[Fate]  # one for each of the connector's agents
    in_doubt: bool = False  # it cannot be read here, by a codec or a registry that may differ


def topology_of(settings: Settings, project: Project) -> Topology:
    return reading_jobs(settings, project)[0].starts.topology


def inbound_connector(project: Project, name: str, instead: str) -> Connector:
    """`instead` is what to say if it is an outbound one."""
    by_name = {each.spec.name: each for each in project.connectors}
    if any(each.name == name.strip() for each in project.schedules):
        raise UsageError(
            f"{name} is a schedule, which has no records. To run a tick again, give its payload "
            "to `keylane send`."
        )
    if (connector := by_name.get(name) or by_name.get(name.strip())) is None:
        where = f"The project in {project.directory}"
        raise NotFound(f"{where} has no connector {name[:255]!r}{suggestion(name, by_name)}")
    if connector.spec.mode != "inbound":
        raise UsageError(f"{connector.spec.name} is an outbound connector. {instead}")
    return connector


class Fates:
    def __init__(
        self,
        settings: Settings,
        admin: AdminClient,
        project: Project,
        connector: Connector,
        *,
        routers_lack_registry: bool = False,
    ) -> None:
        spec = connector.spec
        self.dedupe_for = spec.dedupe_for
        self._has_codec, self._doubts = bool(spec.decode), 0
        previews = self._has_codec or not routers_lack_registry
        self._decoding = Decoding(settings, project, spec, previews=previews)
        self._limit = _event_limit(admin, [spec.config.topic, settings.topic("health")])
        self._id_paths = [DotPath(path) for path in spec.event_id or ()]
        self._notices = Notices(topology_of(settings, project))
        agents = [project.agents[name] for name in spec.agents]
        self._watches = {agent.name: Watch(self._notices, connector, agent) for agent in agents}
        self._signal = SignalRule(spec) if spec.signal else None
        rules = {agent.name: agent.spec.concurrency for agent in agents}
        self._keys = {name: DotPath(rule.key) for name, rule in rules.items() if rule}

    def warnings(self) -> list[str]:
        """What a router would warn of after the records so far, and where it may differ."""
        found = [notice.message for notice in self._notices.changes({}) if notice.message]
        return found + [_IN_DOUBT] * bool(self._doubts)

    def of(self, messages: Sequence[Message]) -> Iterator[Judged]:
        records = [record_of(message) for message in messages if message.value() is not None]
        decodings = zip(records, self._decode(records), strict=True)
        for message in messages:
            if message.value() is None:
                yield self._tombstone(message)
                continue
            record, decoded = next(decodings)
            try:
                payload = payload_of(record, decoded, self._limit)
            except Tombstone:
                yield self._tombstone(message)
            except BadEvent as fault:
                fates = [_dead_letter(name, fault) for name in self._watches]
                in_doubt = bool(decoded.fault) and (self._has_codec or _is_framed(record))
                self._doubts += in_doubt
                yield Judged(message, None, fates, in_doubt)
            else:
                fates = [self._fate(name, record, payload) for name in self._watches]
                yield Judged(message, payload, fates)

    def _tombstone(self, message: Message) -> Judged:
        fates = [Fate(agent_name=name, outcome="tombstone") for name in self._watches]
        return Judged(message, None, fates)

    def _decode(self, records: list[Record]) -> Iterator[Decoded]:
        while records:
            try:
                decoded = self._decoding.decode(records, self._limit)
            except Unavailable as cause:
                raise Unreachable(f"The records cannot be read now: {cause}") from None
            except Unequipped as cause:
                raise Unreachable(
                    f"A record cannot be read here: {cause}. Give this command the variables, "
                    "libraries and files that the routers have."
                ) from None
            yield from decoded
            records = records[len(decoded) :]

    def _fate(self, agent: str, record: Record, payload: Payload) -> Fate:
        watch, path = self._watches[agent], self._keys.get(agent)
        try:
            holds = watch.holds(payload.value) if watch.when else None
            if self._signal:
                key = None if holds is False else self._signal.key_in(payload)
            else:
                key = payload.key_at(path) if path else None
            header = dict(record.headers).get(EVENT_ID_HEADER)
            id_bytes = payload.id_at(self._id_paths) if self._id_paths else header
        except BadEvent as fault:
            return _dead_letter(agent, fault)
        event_id = kafka_key_text(id_bytes or None)
        if holds is not False:
            watch.routed(payload.value, key, event_id)
        return Fate(
            agent_name=agent,
            outcome="filtered" if holds is False else "signal" if self._signal else "run",
            key=key,
            event_id=event_id,
            condition=holds,
            signal=self._signal.spec.name if self._signal else None,
        )


def _is_framed(record: Record) -> bool:
    key = record.origin.key or b""
    return bool(hint(record.value, record.headers) or hint(key, record.headers, is_key=True))


def _dead_letter(agent: str, fault: BadEvent) -> Fate:
    return Fate(agent_name=agent, outcome="dead_letter", reason=scrub(str(fault)))


def _event_limit(admin: AdminClient, names: Iterable[str]) -> int:
    """As a router finds it, but with no topic changed."""
    limit = topics.DEFAULT_EVENT_LIMIT
    for name in names:
        with suppress(KafkaException):
            limit = max(limit, topics.record_limit(admin, name))
    return limit
