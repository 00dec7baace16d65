"""The record on the `results` topic."""

from datetime import datetime
from typing import Any, Literal, get_args

from msgspec import Struct

from keylane.messages.traces import Trace, run_span_id

Ending = Literal["completed", "failed", "cancelled"]
ENDED = frozenset(get_args(Ending))

# A header on each result: the inbound message's key, under which outbound connectors write it.
SOURCE_KEY_HEADER = "keylane-source-key"
KEY_SCHEMA_HEADER = "keylane-source-key-schema"  # that message's `__key_schema_id`
TYPES_HEADER = "keylane-types"  # what the output's JSON does not say of its types


def result_headers(
    run_id: str,
    source_key: bytes | None,
    trace: Trace | None,
    key_schema: bytes | None,
    types: str | None = None,
) -> list[tuple[str, bytes | None]] | None:
    headers: list[tuple[str, bytes | None]] = []
    if source_key is not None:
        headers.append((SOURCE_KEY_HEADER, source_key))
    if key_schema:
        headers.append((KEY_SCHEMA_HEADER, key_schema))
    if trace:
        headers += trace.headers(run_span_id(run_id))
    if types:
        headers.append((TYPES_HEADER, types.encode()))
    return headers or None


class Source(Struct, frozen=True, gc=False):
    """Where the event was read."""

    topic: str
    partition: int
    offset: int


class TokenUsage(Struct, frozen=True, gc=False):
    """What one request used."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_tokens: int = 0  # of the input tokens, those read from the provider's cache
    cost: float | None = None  # in US dollars, where the price is known
    model: str | None = None  # as `provider/model-id`
    seconds: float | None = None
    members: tuple[str, ...] = ()  # of the run's sequence, for which it was made


class ModelUsage(Struct, frozen=True, gc=False):
    """What a run's requests to one model used."""

    input_tokens: int
    output_tokens: int
    total_tokens: int
    cached_tokens: int
    cost: float | None
    requests: int


class RunUsage(Struct, frozen=True, gc=False):
    """What all of a run's requests used.

    `cached_tokens` are part of `input_tokens`. `cost` is in US dollars, and null unless the price
    of every request is known. `by_model` has each `provider/model-id`.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = None
    by_model: dict[str, ModelUsage] = {}


NO_USAGE = RunUsage(cost=0.0)


class Result(Struct, frozen=True, kw_only=True):
    """How a run ended. Every run has exactly one."""

    v: Literal[1] = 1
    run_id: str
    agent_name: str
    key: str | None = None
    tenant: str | None = None
    status: Ending
    output: Any = None
    error: str | None = None
    started_at: datetime | None = None
    ended_at: datetime
    token_usage: RunUsage = NO_USAGE
    context: dict[str, Any]
    source: Source | None
