"""Routing: a record becomes a `Submit` or a `Signal` for each of its agents, or a dead letter."""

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
from keylane.messages.commands import Signal
from keylane.messages.events import (
    DECODED_HEADER,
    DECODED_KEY_HEADER,
    ENVELOPE_HEADER,
    EVENT_ID_HEADER,
    FILTERED,
    SIGNALS_HEADER,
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
from keylane.router.signals import SignalRule, sent_signal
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
    signal: SignalRule | None = None

    @property
    def signal_name(self) -> str | None:
        return self.signal.spec.name if self.signal else None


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
        signal=SignalRule(spec) if spec.signal else None,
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
        # By topic and agent: at most one for events, and one for each signal's name.
        self._inbound: dict[tuple[str, str], list[_Route]] = {}
        self._decoded_topics: set[str] = set()
        for connector in (each for each in project.connectors if each.spec.mode == "inbound"):
            topic, reader = connector.spec.config.topic, self._readers.get(connector.spec.name)
            self._decoded_topics.update([topic] if reader else ())
            for agent in map(project.agents.__getitem__, connector.spec.agents):
                route = _route(agent, names, connector, reader, Watch(notices, connector, agent))
                self._inbound.setdefault((topic, agent.name), []).append(route)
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
        routes = [route for agent in agents for route in self._inbound[origin.topic, agent]]
        if origin.topic not in self._decoded_topics:
            self._route_decoded(message, record, AS_IT_IS, routes, out, now)
            return
        by_reader: dict[RecordReader | None, list[_Route]] = {}
        for route in routes:
            by_reader.setdefault(route.reader, []).append(route)
        # Each may have the record wait, so all come before anything is sent.
        decodings = [each.of(message, record, out) if each else AS_IT_IS for each in by_reader]
        for decoded, sharers in zip(decodings, by_reader.values(), strict=True):
            self._route_decoded(message, record, decoded, sharers, out, now)

    def _route_decoded(
        self,
        message: Message,
        record: Record,
        decoded: Decoded,
        routes: Sequence[_Route],
        out: Output,
        now: int,
    ) -> None:
        try:
            payload = payload_of(record, decoded, self._event_limit)
        except Tombstone:
            self._skip_tombstone(_agents_of(routes), out)
            return
        except BadEvent as fault:
            self._dead_letter(message, _agents_of(routes), routes, str(fault), out, decoded)
            return
        event_id = dict(record.headers).get(EVENT_ID_HEADER) if record.headers else None
        for route in routes:
            try:
                self._submit(route, payload, record, event_id, None, out, now)
            except BadEvent as fault:
                self._dead_letter(message, [route.rules.agent], [route], str(fault), out, decoded)

    def _route_event(self, message: Message, _: Sequence[str], out: Output, now: int) -> None:
        """Route a record of the `events` topic, which names its own agent."""
        headers = headers_of(message)
        try:
            envelope = _decode_envelope(dict(headers).get(ENVELOPE_HEADER) or b"")
        except (ValueError, RecursionError):
            reason = f"no valid {ENVELOPE_HEADER} header: only Keylane writes to this topic"
            self._dead_letter(message, [], [], reason, out)
            return
        agent = envelope.agent
        origin, decoded = envelope.origin or origin_of(message, None), AS_IT_IS
        record, route = Record(message.value() or b"", origin, headers), None
        try:
            if agent not in self._direct:
                raise BadEvent(f"the project has no agent named {agent[:100]!r}")
            agent = self._direct[agent].rules.agent  # the sender may have used another name
            if envelope.signal:
                signal = sent_signal(
                    self._direct[agent].rules, envelope, record, self._event_limit, now
                )
                self._send_signal(signal, out)
                return
            route = self._route_from(origin.topic, agent, envelope.signal_name)
            if route.reader:
                decoded = route.reader.of_replay(message, record, out)
            payload = payload_of(record, decoded, self._event_limit)
            self._submit(route, payload, record, envelope.event_id, envelope, out, now)
        except BadEvent as fault:
            self._dead_letter(message, [agent], [route] if route else [], str(fault), out, decoded)

    def _route_from(self, topic: str, agent: str, signal_name: str | None) -> _Route:
        """Without its connector, a record would pass no format, condition or event id."""
        if topic == self._events:
            return self._direct[agent]
        routes = self._inbound.get((topic, agent), [])
        for route in routes:
            if route.signal_name == signal_name:
                return route
        # Its connector may have become a signal's since, or that signal have got another name.
        if len(routes) == 1 and routes[0].signal:
            return routes[0]
        what = f" as the signal {signal_name!r}" if signal_name else ""
        raise BadEvent(
            f"no connector reads {topic} for {agent}{what} now; add one, and replay it again"
        )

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
        if route.signal:
            signal = route.signal.of(rules, payload, origin, run_id, now, event_id, bool(envelope))
            self._send_signal(signal, out)
            if watch:
                watch.routed(payload.value, signal.event.key, digest)
            if route.event_id and not digest:
                self._count(out, agent, "event_id_missing")
            return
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

    def _send_signal(self, signal: Signal, out: Output) -> None:
        if len(command := _encode(signal)) > 2 * self._event_limit - 8192:  # its letter must fit
            raise BadEvent("the message's key and headers are too long")
        out.send(self._commands, signal.event.lane.encode(), command)
        self._count(out, signal.event.agent, "signal")

    def _dead_letter(
        self,
        message: Message,
        agents: Sequence[str],
        routes: Sequence[_Route],
        reason: str,
        out: Output,
        decoded: Decoded = AS_IT_IS,
    ) -> None:
        topic = message.topic() or ""
        connectors = dict.fromkeys(route.connector for route in routes if route.connector)
        headers: Headers = [
            ("keylane-agent", ",".join(agents).encode()),
            ("keylane-connector", ",".join(connectors).encode()),
        ]
        if paths := {route.event_id_path for route in routes if route.event_id_path}:
            headers.append(("keylane-event-id-path", ",".join(sorted(paths)).encode()))
        # A source's record may have the header already, if it was copied from a letter.
        if any(route.signal for route in routes) or SIGNALS_HEADER in dict(headers_of(message)):
            ways = [(route.rules.agent, route.signal_name) for route in routes]
            headers.append((SIGNALS_HEADER, _encode(ways)))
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


def _agents_of(routes: Sequence[_Route]) -> list[str]:
    return list(dict.fromkeys(route.rules.agent for route in routes))


def _too_long(origin: Origin, payload: Payload) -> str:
    key, headers = len(origin.key or b""), len(_encode(payload.value["_kafka"]["headers"]))
    if headers > key:
        return f"the message's headers, of {headers:,} bytes as JSON, are too long"
    return f"the message's key, of {key:,} bytes, is too long"
