"""The step of `run.emit`. Its record is stored in the commit that says it was emitted."""

import asyncio
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw, structs

from keylane.engine.replay import Replay
from keylane.engine.step import Step
from keylane.errors import StepFailed
from keylane.journal import builders, emits
from keylane.journal import entries as e
from keylane.journal.changes import Emit
from keylane.journal.emits import EmittedRecord, Form
from keylane.journal.values import (
    MAX_INLINE_BYTES,
    decode,
    digest,
    encode,
    masked,
    request_digest,
)
from keylane.lanes.keys import decode_exactly, key_text
from keylane.lanes.payloads import kafka_key_text
from keylane.messages.events import EVENT_ID_HEADER
from keylane.messages.traces import PARENT_HEADER, step_span_id
from keylane.project.fields.topics import topic_fault

MAX_RECORD_BYTES = 2**20  # so that the dead letters' topic can always hold one
MAX_HEADERS = 1000
_BYTES = (bytes, bytearray, memoryview)

GivenHeaders = Mapping[str, Any] | Iterable[tuple[str, Any]] | None


def emit(
    replay: Replay, topic: str, value: Any, key: Any, headers: GivenHeaders
) -> asyncio.Future[Any]:
    if not isinstance(topic, str):
        raise TypeError(f"the topic must be text, not a {type(topic).__name__}")
    topic = str.__str__(topic)  # an enum's member is its value
    if fault := topic_fault(topic):
        raise ValueError(fault)
    record = _record(value, key, headers)

    async def perform(step: Step) -> None:
        if step.state.phase != "verified":  # or it is stored, by this run or by an earlier one
            await step.boundary()
            _store(step, record)
            await step.execution.save()

    return replay.ask_to_emit(topic, record.key, perform, _digest(record))


def _store(step: Step, record: EmittedRecord) -> None:
    """It never awaits, so records are stored in the order of their steps."""
    recorder, state, event = step.recorder, step.state, step.recorder.record.event
    request = e.Stored(Raw(encode(masked(_shown(record), step.values.secrets), "the record")))
    recorder.advance(state, "attempted", safety="idempotent", request=request)
    recorder.add(builders.verified(recorder.stamp(), state.asked.step, True, "emitted", e.NOTHING))
    if event.trace and all(name.lower() != PARENT_HEADER for name, _ in record.headers):
        trace = event.trace.headers(step_span_id(event.run_id, state.asked.at))
        given = dict(record.headers)
        added = [header for header in trace if header[0] not in given]
        record = structs.replace(record, headers=[*record.headers, *added])
    names = state.asked.operation_id or "", event.run_id, event.agent, state.asked.name
    stored = Emit(*names, recorder.stamp(), msgspec.msgpack.encode(record))
    recorder.emits.append(stored)
    recorder.reporter.outgoing.append(emits.receipt(stored, "waiting"))


def _record(value: Any, key: Any, headers: GivenHeaders) -> EmittedRecord:
    form: Form = "json"
    if value is None or isinstance(value, (str, *_BYTES)):
        form, data = "text" if isinstance(value, str) else "bytes", _bytes(value, "the value")
    else:
        data = _json(value, "the value")
    record = EmittedRecord(1, _bytes(key, "the key"), data, _headers(headers), form)
    if (size := _size(record)) > MAX_RECORD_BYTES:
        raise ValueError(f"the record has {size:,} bytes, and the limit is {MAX_RECORD_BYTES:,}")
    return record


def _size(record: EmittedRecord) -> int:
    headers = sum(len(name.encode()) + len(value or b"") for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers


def _headers(given: GivenHeaders) -> list[tuple[str, bytes | None]]:
    headers: list[tuple[str, bytes | None]] = []
    for pair in given.items() if isinstance(given, Mapping) else given or ():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError("headers must be a dict of values by name, or a list of such pairs")
        name = str.__str__(pair[0])
        if not (name and name.isprintable()):
            raise ValueError(f"a header's name must be printable text, not {name[:100]!r}")
        if name.startswith("keylane-") and name != EVENT_ID_HEADER:
            raise ValueError(f"the header {name[:100]} has a name that Keylane keeps for its own")
        if len(headers) == MAX_HEADERS:
            raise ValueError(f"a record may have {MAX_HEADERS:,} headers")
        headers.append((name, _bytes(pair[1], f"the header {name[:100]}")))
    return headers


def _bytes(value: Any, what: str) -> bytes | None:
    """Spelled as a lane's key is, so that 42 and "42" share a partition."""
    if value is None or isinstance(value, _BYTES):
        return None if value is None else bytes(value)
    if not isinstance(value, str):
        _json(value, what)  # refuses one that holds itself
        value = key_text(decode_exactly(_json(_with_numbers(value, what), what)))
    try:
        return str.encode(value)
    except UnicodeError:
        raise ValueError(f"{what} cannot be emitted: it holds a lone surrogate") from None


def _with_numbers(value: Any, what: str) -> Any:
    """In JSON, a `Decimal` would be a text with all its zeros, and NaN would be null."""
    if isinstance(value, dict):
        return {name: _with_numbers(each, what) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_numbers(each, what) for each in value]
    if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
        raise ValueError(f"{what} cannot be emitted: {value} is no finite number")
    return Raw(str(value)) if isinstance(value, Decimal) else value


def _json(value: Any, what: str) -> bytes:
    try:
        return encode(value, what)
    except StepFailed as error:
        raise ValueError(str(error).replace("be stored", "be emitted", 1)) from None


def _digest(record: EmittedRecord) -> str:
    """The order of an object's fields, and of headers with different names, does not count."""
    value = record.value
    if value and record.form == "json":
        value = request_digest(value).encode()
    headers = sorted(record.headers, key=lambda header: header[0])
    return digest(msgspec.msgpack.encode(structs.replace(record, value=value, headers=headers)))


def _shown(record: EmittedRecord) -> dict[str, Any]:
    """For operators. A large record is not kept a second time."""
    if (size := _size(record)) > MAX_INLINE_BYTES:
        return {"bytes": size}
    value = record.value
    return {
        "key": kafka_key_text(record.key),
        "value": decode(value) if value and record.form == "json" else kafka_key_text(value),
        "headers": {name: kafka_key_text(each) for name, each in record.headers},
    }
