"""Routing: an event becomes a `Submit` for each agent that it concerns, or a dead letter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from confluent_kafka import Message

from keylane import metrics
from keylane.formats.framing import KEY_HEADER
from keylane.ids import new_run_id
from keylane.lanes import keys
from keylane.lanes.payloads import BadEvent, Payload
from keylane.lanes.submits import DEFAULT_DEDUPE, LaneRules, rules_of, submit_for
from keylane.messages.events import (
    DECODED_HEADER,
    DECODED_KEY_HEADER,
    ENVELOPE_HEADER,
    EVENT_ID_HEADER,
    FILTERED,
    Envelope,
    Origin,
)
from keylane.messages.results import Source
from keylane.project.model import Agent, Connector, Project
from keylane.project.renames import Names
from keylane.router.decoding import AS_IT_IS, Decoded, Record, Tombstone, origin_of, payload_of
from keylane.router.notices import Notices
from keylane.router.positions import Deliver
from keylane.router.record_readers import RecordReader, readers_of
from keylane.router.watching import Watch
from keylane.settings import Settings
from keylane.streams.handler import Headers, Output
from keylane.streams.output import headers_of
from keylane.streams.topics import DEFAULT_EVENT_LIMIT, event_limit
from keylane.tracing import current as tracing

_encode = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(Envelope).decode
_NO_AGENT = ""  # the metrics' label where the name is not one of the project's


@dataclass(frozen=True, slots=True)
class _Route:
    """One way to an agent: through a connector, or directly."""

    rules: LaneRules
    connector: str | None = None
    watch: Watch | None = None
    event_id: tuple[keys.DotPath, ...] = ()
    dedupe_for: float = DEFAULT_DEDUPE
    event_id_path: str | None = None
    reader: RecordReader | None = None  # None for plain JSON


def _route(
    agent: Agent,
    names: Names,
    connector: Connector | None = None,
    reader: RecordReader | None = None,
    watch: Watch | None = None,
) -> _Route:
    direct = _Route(rules_of(agent, names))
    if connector is None:
        return direct
    spec = connector.spec
    return replace(
        direct,
        connector=spec.name,
        watch=watch,
        event_id=tuple(map(keys.DotPath, spec.event_id or ())),
        dedupe_for=spec.dedupe_for,
        event_id_path=",".join(spec.event_id or ()),
        reader=reader,
    )


def _person_paths(project: Project) -> set[str]:
    """Where a session or an erasure looks for a key, when the record's schema is long gone."""
    paths: set[str | None] = set()
    for spec in (agent.spec for agent in project.agents.values()):
        paths |= {spec.subject, spec.concurrency.key if spec.concurrency else None}
        paths.add(spec.session.payload_path if spec.session else None)
    return set(filter(None, paths))


class Routes:
    """The `Destination` of all that comes in."""

    def __init__(
        self, settings: Settings, project: Project, names: Names, notices: Notices
    ) -> None:
        self._settings = settings
        self._event_limit = DEFAULT_EVENT_LIMIT
        self._events = settings.topic("events")
        self._commands = settings.topic("commands")
        self._direct = {name: _route(agent, names) for name, agent in names.agents(project).items()}
        self._readers = readers_of(settings, project)
        # The loader lets only one connector join a topic and an agent.
        self._inbound = {
            (connector.spec.config.topic, name): _route(
                project.agents[name],
                names,
                connector,
                self._readers.get(connector.spec.name),
                Watch(notices, connector, project.agents[name]),
            )
            for connector in project.connectors
            if connector.spec.mode == "inbound"
            for name in connector.spec.agents
        }
        self._decoded_topics = {topic for (topic, _), it in self._inbound.items() if it.reader}
        self._person_paths = {path: keys.DotPath(path) for path in sorted(_person_paths(project))}
        self._counters: dict[tuple[str, str], Any] = {}

    def prepare(self, sources: Sequence[str]) -> None:
        theirs = [topic for topic in sources if topic != self._events]
        self._event_limit = event_limit(self._settings, theirs)
        for reader in self._readers.values():
            reader.limit = self._event_limit

    def deliver_from(self, topic: str) -> Deliver:
        return self._route_event if topic == self._events else self._route_source

    def _route_source(self, message: Message, agents: Sequence[str], out: Output, now: int) -> None:
        """Route a source topic's record to those agents that have yet to see it."""
        event = message.value()
        if event is None:
            self._skip_tombstone(agents, out)
            return
        origin = origin_of(message, message.key())
        record = Record(event, origin, headers_of(message))
        if origin.topic not in self._decoded_topics:
            self._route_decoded(message, record, AS_IT_IS, agents, out, now)
            return
        by_reader: dict[RecordReader | None, list[str]] = {}
        for agent in agents:
            by_reader.setdefault(self._inbound[origin.topic, agent].reader, []).append(agent)
        # Each may have the record wait, so all come before anything is sent.
        decodings = [each.of(message, record, out) if each else AS_IT_IS for each in by_reader]
        for decoded, sharers in zip(decodings, by_reader.values(), strict=True):
            self._route_decoded(message, record, decoded, sharers, out, now)

    def _route_decoded(
        self,
        message: Message,
        record: Record,
        decoded: Decoded,
        agents: Sequence[str],
        out: Output,
        now: int,
    ) -> None:
        try:
            payload = payload_of(record, decoded, self._event_limit)
        except Tombstone:
            self._skip_tombstone(agents, out)
            return
        except BadEvent as fault:
            self._dead_letter(message, agents, str(fault), out, decoded)
            return
        origin = record.origin
        event_id = dict(record.headers).get(EVENT_ID_HEADER) if record.headers else None
        for agent in agents:
            try:
                route = self._inbound[origin.topic, agent]
                self._submit(route, payload, record, event_id, None, out, now)
            except BadEvent as fault:
                self._dead_letter(message, [agent], str(fault), out, decoded)

    def _route_event(self, message: Message, _: Sequence[str], out: Output, now: int) -> None:
        """Route a record of the `events` topic, which names its own agent."""
        headers = headers_of(message)
        try:
            envelope = _decode_envelope(dict(headers).get(ENVELOPE_HEADER) or b"")
        except (ValueError, RecursionError):
            reason = f"no valid {ENVELOPE_HEADER} header: only Keylane writes to this topic"
            self._dead_letter(message, [], reason, out)
            return
        agent = envelope.agent
        origin, decoded = envelope.origin or origin_of(message, None), AS_IT_IS
        record = Record(message.value() or b"", origin, headers)
        try:
            if agent not in self._direct:
                raise BadEvent(f"the project has no agent named {agent[:100]!r}")
            agent = self._direct[agent].rules.agent  # the sender may have used another name
            route = self._route_from(origin.topic, agent)
            if route.reader:
                decoded = route.reader.of_replay(message, record, out)
            payload = payload_of(record, decoded, self._event_limit)
            self._submit(route, payload, record, envelope.event_id, envelope, out, now)
        except BadEvent as fault:
            self._dead_letter(message, [agent], str(fault), out, decoded, origin.topic)

    def _route_from(self, topic: str, agent: str) -> _Route:
        """Without its connector, a record would pass no format, condition or event id."""
        if topic == self._events:
            return self._direct[agent]
        if route := self._inbound.get((topic, agent)):
            return route
        raise BadEvent(f"no connector reads {topic} for {agent} now; add one, and replay it again")

    def _submit(
        self,
        route: _Route,
        payload: Payload,
        record: Record,
        event_id: bytes | None,
        envelope: Envelope | None,
        out: Output,
        now: int,
    ) -> None:
        rules, watch = route.rules, route.watch
        if watch and watch.when and not watch.holds(payload.value):
            self._count(out, rules.agent, "filtered")
            if envelope:  # it was replayed
                out.send(self._settings.topic("replays"), FILTERED + envelope.run_id.encode(), None)
            return
        agent, run_id = rules.agent, envelope.run_id if envelope else new_run_id()
        if route.event_id:
            event_id = payload.id_at(route.event_id)
        digest = keys.event_id_digest(event_id) if event_id else None
        origin, headers = record.origin, record.headers
        submit = submit_for(
            rules,
            payload,
            run_id,
            now,
            digest,
            self._event_limit,
            route.dedupe_for,
            announced=envelope is not None,
            source=Source(origin.topic, origin.partition, origin.offset),
            source_key=origin.key,
            key_schema=dict(headers).get(KEY_HEADER)
            if headers and origin.key is not None
            else None,
            connector_id=route.connector,
            restored_at=envelope.restored_at if envelope else None,
            sent_by=envelope.sent_by if envelope else None,
            trace=tracing.tracer.begin(run_id, payload.value["_kafka"]) if tracing.tracer else None,
            decimals_but=payload.decimals_but(self._person_paths) if payload.trimmed else None,
        )
        event, command = submit.event, _encode(submit)
        # Keylane's topics carry at least twice the limit. The rest is for the wrapping to come.
        if len(command) > 2 * self._event_limit - 4096:
            raise BadEvent(_too_long(origin, payload))
        out.send(self._commands, event.lane.encode(), command)
        self._count(out, agent, "routed")
        if watch:
            watch.routed(payload.value, event.key, digest)
            if rules.tenant or rules.priority:
                priority = payload.number_at(rules.priority) if rules.priority else None
                watch.stamped(payload.value, event.tenant, priority)
        if rules.key and event.key is None:
            self._count(out, agent, "key_missing")
        if route.event_id and not digest:
            self._count(out, agent, "event_id_missing")

    def _dead_letter(
        self,
        message: Message,
        agents: Sequence[str],
        reason: str,
        out: Output,
        decoded: Decoded = AS_IT_IS,
        source: str | None = None,  # the topic that a replayed event first came from
    ) -> None:
        topic = message.topic() or ""
        routes = [self._inbound.get((source or topic, agent)) for agent in agents]
        connectors = dict.fromkeys(route.connector for route in routes if route and route.connector)
        headers: Headers = [
            ("keylane-agent", ",".join(agents).encode()),
            ("keylane-connector", ",".join(connectors).encode()),
        ]
        if paths := {route.event_id_path for route in routes if route and route.event_id_path}:
            headers.append(("keylane-event-id-path", ",".join(sorted(paths)).encode()))
        copies = (DECODED_KEY_HEADER, decoded.key), (DECODED_HEADER, decoded.value)
        # A replay keeps those that it has. On a source's record they tell of other bytes.
        stale = {} if topic == self._events else dict(headers_of(message))
        headers += [(name, copy) for name, copy in copies if copy is not None or name in stale]
        out.dead_letter(message, reason, headers)
        for agent in agents:
            self._count(out, agent if agent in self._direct else _NO_AGENT, "dead_letter")

    def _skip_tombstone(self, agents: Sequence[str], out: Output) -> None:
        for agent in agents:
            self._count(out, agent, "tombstone")

    def _count(self, out: Output, agent: str, outcome: str) -> None:
        if (count := self._counters.get((agent, outcome))) is None:
            count = self._counters[agent, outcome] = metrics.EVENTS.labels(agent, outcome).inc
        out.after_commit(count)


def _too_long(origin: Origin, payload: Payload) -> str:
    key, headers = len(origin.key or b""), len(_encode(payload.value["_kafka"]["headers"]))
    if headers > key:
        return f"the message's headers, of {headers:,} bytes as JSON, are too long"
    return f"the message's key, of {key:,} bytes, is too long"
