"""A run's own span. The scheduler makes it with the run's one result, however the run ends."""

from datetime import datetime

import msgspec

from keylane.clock import from_datetime
from keylane.messages.results import Source
from keylane.messages.traces import Span, Trace, run_span_id
from keylane.tracing.steps import agent_attributes


class _Context(msgspec.Struct):
    timestamp: datetime | None = None
    connector_id: str | None = None
    retry_of: str | None = None
    parent_run_id: str | None = None
    collected_into: str | None = None
    restarted_by: str | None = None


class _Result(msgspec.Struct, kw_only=True):
    """The fields of a result that hold no content."""

    run_id: str
    agent_name: str
    tenant: str | None = None
    ended_at: datetime
    context: _Context
    source: Source | None


_decode = msgspec.json.Decoder(_Result).decode


def run_span(trace: Trace, encoded: bytes, outcome: str) -> Span:
    """From when its event was routed, so it includes the wait for its key and a slot."""
    result = _decode(encoded)
    context, source = result.context, result.source
    attributes = agent_attributes(result.run_id, result.agent_name)
    attributes |= {"gen_ai.operation.name": "invoke_agent", "keylane.run.outcome": outcome}
    if outcome == "failed":
        attributes["error.type"] = outcome
    if source:
        attributes |= {
            "messaging.system": "kafka",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": source.topic,
            "messaging.destination.partition.id": str(source.partition),
            "messaging.kafka.offset": source.offset,
        }
    optional = {
        "keylane.connector": context.connector_id,
        "keylane.retry_of": context.retry_of,
        "keylane.parent_run_id": context.parent_run_id,
        "keylane.collected_into": context.collected_into,
        "keylane.restarted_by": context.restarted_by,
        "keylane.tenant": result.tenant,
    }
    attributes |= {name: value for name, value in optional.items() if value}
    times = from_datetime(context.timestamp or result.ended_at), from_datetime(result.ended_at)
    ids, name = (run_span_id(result.run_id), trace.parent), f"invoke_agent {result.agent_name}"
    link = context.retry_of and run_span_id(context.retry_of)
    return Span(*ids, name, *times, attributes, "CONSUMER", link)
