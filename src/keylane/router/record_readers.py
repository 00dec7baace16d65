"""Decoding inside the loop, which must not wait: what could block is done beside it.

A source's partition waits for as long as its registry is away. A replayed letter is on `events`,
with other agents' events behind it, so it waits only a little and is then set aside again.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import msgspec
from confluent_kafka import Message

from keylane.formats.codec import Unavailable
from keylane.messages.events import ENVELOPE_HEADER, Envelope
from keylane.project.model import Project
from keylane.router.decoding import AS_IT_IS, Decoded, Decoding, Record, record_of
from keylane.settings import Settings
from keylane.streams.handler import Output
from keylane.streams.output import headers_of
from keylane.streams.topics import DEFAULT_EVENT_LIMIT

REPLAY_PATIENCE = 30.0
_SPARED_FOR = 3  # times as long as a failure took: the replays behind it do not each wait in turn

_decode_envelope = msgspec.json.Decoder(Envelope).decode


class RecordReader:
    def __init__(self, decoding: Decoding) -> None:
        self.limit = DEFAULT_EVENT_LIMIT
        self._decoding = decoding
        self._failure = AS_IT_IS  # of the last replay that failed
        self._spared_until = 0.0

    def of(self, message: Message, record: Record, out: Output) -> Decoded:
        return self._at_once(record) or out.prepared(self._sources, message)

    def of_replay(self, message: Message, record: Record, out: Output) -> Decoded:
        return self._at_once(record) or out.prepared(self._replay, message)

    def _at_once(self, record: Record) -> Decoded | None:
        try:
            ready = self._decoding.ready(record)
            return self._decoding.decode([record], self.limit)[0] if ready else None
        except Unavailable:
            return None

    def _sources(self, messages: Sequence[Message]) -> list[Decoded]:
        """No format is asked about a tombstone."""
        if messages[0].value() is None:
            return [AS_IT_IS]
        events = [record_of(each) for each in messages if each.value() is not None]
        decoded, answers = self._decoding.decode(events, self.limit)[::-1], []
        for message in messages:
            if not decoded:
                break
            answers.append(AS_IT_IS if message.value() is None else decoded.pop())
        return answers

    def _replay(self, messages: Sequence[Message]) -> list[Decoded]:
        records = [*_replays_of_one_topic(messages)]
        if (began := time.monotonic()) < self._spared_until:
            return [self._failure] * len(records)
        answer: Future[list[Decoded]] = Future()

        def work() -> None:
            try:
                answer.set_result(self._decoding.decode(records, self.limit))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=work, name="replay", daemon=True).start()
        try:
            return answer.result(REPLAY_PATIENCE)
        except TimeoutError:
            cause = f"`{self._decoding.name}` gave no answer in {REPLAY_PATIENCE:g} s"
        except Exception as error:
            cause = str(error)
        now = time.monotonic()
        self._failure = Decoded(fault=f"it could not be decoded for now; replay it later: {cause}")
        self._spared_until = now + (now - began) * _SPARED_FOR
        return [self._failure] * len(records)


def _replays_of_one_topic(messages: Sequence[Message]) -> Iterator[Record]:
    """The first, and those like it that come straight after."""
    topic = None
    for message in messages:
        headers = headers_of(message)
        try:
            origin = _decode_envelope(dict(headers).get(ENVELOPE_HEADER) or b"").origin
        except (ValueError, RecursionError):
            return
        if not origin or origin.topic != (topic := topic or origin.topic):
            return
        yield Record(message.value() or b"", origin, headers)


def readers_of(settings: Settings, project: Project) -> dict[str, RecordReader]:
    """By connector, but for those of plain JSON. Those that read a topic alike share one."""
    readers, shared = {}, {}
    for spec in (each.spec for each in project.connectors if each.spec.mode == "inbound"):
        if spec.decode or spec.key_format or spec.format != "json":
            way = spec.config.topic, spec.format, spec.key_format, spec.decode
            if way not in shared:
                shared[way] = RecordReader(Decoding(settings, project, spec))
            readers[spec.name] = shared[way]
    return readers
