"""Sends spans from a thread of their own. What the collector does not take is dropped, and said."""

import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from importlib import import_module

import structlog
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SpanExporter,
    SpanExportResult,
)

from keylane import metrics
from keylane.tracing.variables import MODULES, Exporter, batching

REMINDER_SECONDS = 30
REFUSED, FULL, STOPPING = (
    "the collector did not take them",
    "the collector does not keep up",
    "the collector had not taken them when the process stopped",
)

log = structlog.get_logger()


def exporter_for(name: Exporter) -> SpanExporter:
    """Each reads its own variables: the endpoint, headers, certificates and so on."""
    if name == "console":
        return ConsoleSpanExporter(
            out=sys.stdout, formatter=lambda span: span.to_json(indent=None) + "\n"
        )
    exporter: SpanExporter = import_module(f"{MODULES[name]}.trace_exporter").OTLPSpanExporter()
    return exporter


class _Counting(SpanExporter):
    """Knows how many spans are on their way, which the SDK does not tell."""

    failing = False
    sending_since = math.inf

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._begin()
        os.register_at_fork(after_in_child=self._begin)  # the SDK empties its queue then

    def _begin(self) -> None:
        self._lock = threading.RLock()  # a span may end in a finaliser
        self.waiting = 0
        self._unsaid: dict[str, int] = {}
        self._say_at = 0.0

    def admit(self, most: int) -> bool:
        with self._lock:
            if self.waiting < most:
                self.waiting += 1
                return True
        self.dropped(1, FULL)
        return False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result, self.sending_since = SpanExportResult.FAILURE, time.monotonic()
        try:
            return (result := self._exporter.export(spans))
        finally:
            self.failing, self.sending_since = result is not SpanExportResult.SUCCESS, math.inf
            self.dropped(len(spans) * self.failing, REFUSED)
            with self._lock:
                self.waiting -= len(spans)

    def dropped(self, count: int, cause: str) -> None:
        with self._lock:
            if count:
                metrics.DROPPED_SPANS.inc(count)
                self._unsaid[cause] = self._unsaid.get(cause, 0) + count
            if not self._unsaid or (time.monotonic() < self._say_at and cause != STOPPING):
                return
            unsaid, self._unsaid = self._unsaid, {}
            self._say_at = time.monotonic() + REMINDER_SECONDS
        for why, spans in unsaid.items():
            log.warning("spans were dropped", spans=spans, cause=why)

    def shutdown(self) -> None:
        self._exporter.shutdown()


class Batches(BatchSpanProcessor):
    def __init__(self, exporter: SpanExporter) -> None:
        self._counts = _Counting(exporter)
        self._most, delay, size = batching()
        super().__init__(self._counts, self._most, delay, min(size, self._most))

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled and self._counts.admit(self._most):
            super().on_end(span)

    def flush_within(self, seconds: float) -> None:
        """The SDK's own flush has no limit. A failing or silent collector gets a tenth of it."""
        if self._counts.waiting:
            silent = time.monotonic() - self._counts.sending_since > seconds
            flushing = threading.Thread(target=self.force_flush, name="spans", daemon=True)
            flushing.start()
            flushing.join(seconds / 10 if silent or self._counts.failing else seconds)
        self._counts.dropped(self._counts.waiting, STOPPING)
