"""Outbound connectors: writing results, or their outputs, to a user's topic."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import msgspec
from confluent_kafka import KafkaError, Message

from keylane import metrics
from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.formats.codec import BadRecord, Unavailable
from keylane.formats.custom import as_text
from keylane.formats.framing import KEY_HEADER
from keylane.journal.entries import Artifact
from keylane.journal.value_types import TOO_MANY, Notes, unpacked
from keylane.journal.values import MAX_PUBLISHED_BYTES
from keylane.messages.results import KEY_SCHEMA_HEADER, SOURCE_KEY_HEADER, TYPES_HEADER
from keylane.messages.traces import TRACE_HEADERS
from keylane.router.outbound_records import Draft, Record, Shape
from keylane.router.outbound_replays import letters_for, request_prefix
from keylane.router.positions import Deliver
from keylane.settings import Settings
from keylane.streams.clients import MAX_RECORD_BYTES, problems
from keylane.streams.handler import Headers, Output
from keylane.streams.output import headers_of

Shapes = Mapping[tuple[str, str], Shape]  # by agent and status
Made = Record | BadRecord | None  # None: there is nothing to write

_NULL = msgspec.Raw(b"null")
_INVALID = KafkaError(KafkaError.INVALID_RECORD).str()


class _Context(msgspec.Struct, frozen=True, gc=False):
    publish_outbound: bool = True


class _ResultSummary(msgspec.Struct, gc=False):
    agent_name: str
    status: str
    output: msgspec.Raw = _NULL
    context: _Context = _Context()


_decode = msgspec.json.Decoder(_ResultSummary).decode


class Outbound:
    def __init__(self, settings: Settings, topic: str, shapes: Shapes) -> None:
        self._settings = settings
        self._topic = topic
        self._shapes = shapes
        self._replays = settings.topic("replays")
        self._prefix = request_prefix(topic)
        self._needs_keys = False
        self._trying_keys: weakref.WeakSet[Output] = weakref.WeakSet()
        self._count = {
            outcome: metrics.OUTBOUND_RESULTS.labels(topic, outcome).inc
            for outcome in ("written", "no_output", "dead_letter")
        }

    def prepare(self, sources: Sequence[str]) -> None:
        """A topic that is missing shows when it is written to."""

    def deliver_from(self, topic: str) -> Deliver:
        return self._deliver_again if topic == self._replays else self._deliver

    def _deliver(self, message: Message, agents: Sequence[str], out: Output, now: int) -> None:
        if (result := _summary(message)) is None or result.agent_name not in agents:
            return
        shape = self._shapes.get((result.agent_name, result.status))
        if shape and result.context.publish_outbound:
            made = copy_of(message) if shape.plain else out.prepared(self._make, message)
            self._write(message, result, made, out)

    def _deliver_again(self, request: Message, _: Sequence[str], out: Output, now: int) -> None:
        if not self._is_request(request):
            return
        message, made = out.prepared(self._make_again, request)
        out.send(self._replays, request.key(), None)
        if message is None or (result := _summary(message)) is None:
            event = "A dead letter expired before its replay could be written"
            problems.report((event, self._topic), event, topic=self._topic)
        else:
            nothing = BadRecord(f"no connector has anything to write to {self._topic} for it now")
            self._write(message, result, made or nothing, out)

    def _write(self, message: Message, result: _ResultSummary, made: Made, out: Output) -> None:
        run_id = message.key()
        if isinstance(made, Record) and made.key is None and self._needs_key(made, run_id, out):
            made = made._replace(key=run_id)
        if isinstance(made, Record) and (cause := out.rejection(self._topic, *made[:2])):
            size = f"{made.size:,} bytes with its key and headers"
            made = BadRecord(f"{self._topic} rejects the result, of {size}: {cause}")
        if isinstance(made, Record):
            out.send(self._topic, *made)
            out.after_commit(self._count["written"])
        elif made is None:
            out.after_commit(self._count["no_output"])
        else:
            headers: Headers = [("keylane-agent", result.agent_name.encode())]
            if shape := self._shapes.get((result.agent_name, result.status)):
                headers.append(("keylane-connector", shape.spec.name.encode()))
            out.dead_letter(message, str(made), headers)
            out.after_commit(self._count["dead_letter"])

    def _needs_key(self, record: Record, run_id: bytes | None, out: Output) -> bool:
        """A compacted topic rejects a record that has none. Its settings may be hidden from us.

        That is taken for the cause once the topic has accepted the same record with a key.
        """
        if self._needs_keys or out in self._trying_keys:
            return True
        if out.rejection(self._topic, None, record.value) != _INVALID:
            return False
        if not out.rejection(self._topic, run_id, record.value):
            self._trying_keys.add(out)
            out.after_commit(partial(setattr, self, "_needs_keys", True))
        return True

    def _is_request(self, message: Message) -> bool:
        return (message.key() or b"").startswith(self._prefix) and bool(message.value())

    # The rest runs beside the loop, and may block.

    def _make_again(self, messages: Sequence[Message]) -> list[tuple[Message | None, Made]]:
        requests = {n: each for n, each in enumerate(messages) if self._is_request(each)}
        letters = dict(
            zip(requests, letters_for(self._settings, [*requests.values()]), strict=True)
        )
        results = [letters.get(n) for n in range(len(messages))]
        fresh = {shape: shape.afresh() for shape in self._shapes.values()}
        shapes = {name: fresh[shape] for name, shape in self._shapes.items()}
        return list(zip(results, self._make(results, shapes), strict=False))

    def _make(self, messages: Sequence[Message | None], shapes: Shapes | None = None) -> list[Made]:
        """As far as the first that must wait."""
        made: list[Made | Unavailable] = []
        drafts: dict[Shape, dict[int, Draft]] = defaultdict(dict)
        for place, message in enumerate(messages):
            made.append(None)
            if message is None or (result := _summary(message)) is None:
                continue
            if not (shape := (shapes or self._shapes).get((result.agent_name, result.status))):
                continue
            try:
                if draft := self._draft(message, result, shape):
                    drafts[shape][place] = draft
            except BadRecord as fault:
                made[place] = fault
                continue
            if draft and len(draft.value) > MAX_PUBLISHED_BYTES:  # many would fill the memory
                break
        for shape, own in drafts.items():
            for place, record in zip(own, shape.records([*own.values()]), strict=True):
                made[place] = record
        return _until_unavailable(made)

    def _draft(self, message: Message, result: _ResultSummary, shape: Shape) -> Draft | None:
        key, value, headers = copy_of(message)
        texts = dict(headers)
        key_schema = texts.pop(KEY_HEADER, None)
        types = _types(message)
        if shape.spec.value == "output":
            if result.output == _NULL:
                return None
            value = self._whole(bytes(result.output))
            key = dict(headers_of(message)).get(SOURCE_KEY_HEADER)
        elif types and types != TOO_MANY:
            types = {"output": types}
        return Draft(key, value or b"", as_text([*texts.items()]), key_schema, types)

    def _whole(self, output: bytes) -> bytes:
        """A result has only a reference to a large output. One to a file has the file's name."""
        stored = output.startswith(b'{"$artifact"') and Artifact.parse(msgspec.json.decode(output))
        if not stored or stored.name is not None or stored.size <= MAX_PUBLISHED_BYTES:
            return output
        if stored.size > MAX_RECORD_BYTES:
            raise BadRecord(f"the output has {stored.size:,} bytes, too many for a record")
        try:
            return self._artifacts.read_bytes(stored)
        except ArtifactError as error:
            raise BadRecord(f"the router cannot read the output's artifact: {error}") from None

    @cached_property
    def _artifacts(self) -> Artifacts:
        return Artifacts(self._settings)


def _until_unavailable(made: Sequence[Made | Unavailable]) -> list[Made]:
    done: list[Made] = []
    for each in made:
        if isinstance(each, Unavailable):
            if not done:
                raise each
            break
        done.append(each)
    return done


def _summary(message: Message) -> _ResultSummary | None:
    try:
        return _decode(message.value() or b"")
    except (ValueError, RecursionError) as error:
        event = "Skipping a record of the results topic that is not a result"
        problems.report(event, event, offset=message.offset(), cause=str(error))
        return None


def _types(result: Message) -> Notes:
    try:
        return unpacked(dict(headers_of(result)).get(TYPES_HEADER))
    except (ValueError, RecursionError):
        raise BadRecord(f"the result's header {TYPES_HEADER} cannot be read") from None


def copy_of(result: Message) -> Record:
    """Without an inbound key it keeps its own, the run id: a compacted topic needs one."""
    headers = dict(headers_of(result))
    kept = [(name, headers[name]) for name in TRACE_HEADERS if name in headers]
    if key_schema := headers.get(KEY_SCHEMA_HEADER):
        kept.append((KEY_HEADER, key_schema))
    return Record(headers.get(SOURCE_KEY_HEADER, result.key()), result.value(), kept)


def outbound_key(result: Message) -> bytes | None:
    return copy_of(result).key
