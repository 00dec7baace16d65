"""A run's place in a trace. Span ids follow from the run, so every process finds the same ones."""

import hashlib
from typing import Literal

from msgspec import Struct

PARENT_HEADER, STATE_HEADER = TRACE_HEADERS = "traceparent", "tracestate"


class Trace(Struct, frozen=True, omit_defaults=True, gc=False):
    """The router decides it, once for each event. Ids are in hex."""

    id: str
    sampled: bool
    parent: str | None = None  # the span that sent the event
    state: str | None = None  # its `tracestate`

    def headers(self, span_id: str) -> list[tuple[str, bytes | None]]:
        """For a record that this span writes."""
        parent = PARENT_HEADER, f"00-{self.id}-{span_id}-0{self.sampled:d}".encode()
        return [parent, (STATE_HEADER, self.state.encode())] if self.state else [parent]


class Span(Struct, frozen=True, omit_defaults=True, gc=False):
    """One that has ended. Times are microseconds."""

    id: str
    parent: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, str | int | float]
    kind: Literal["INTERNAL", "CLIENT", "PRODUCER", "CONSUMER"] = "INTERNAL"
    link: str | None = None  # another span of the same trace


def derived_id(*parts: object, size: int = 8) -> str:
    return hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=size).hexdigest()


def run_span_id(run_id: str) -> str:
    return derived_id(run_id)


def step_span_id(run_id: str, asked_at: int) -> str:
    """No two steps of a run were asked for at one time, and a migration keeps those times."""
    return derived_id(run_id, asked_at)
