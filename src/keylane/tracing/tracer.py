"""Keylane's side of the OpenTelemetry SDK. Its provider is apart from any of the project's."""

import asyncio
import contextvars
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import structlog
from opentelemetry import context, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, sampling
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from keylane.journal.entries import Entry
from keylane.journal.logs import Speaker
from keylane.journal.record import Record
from keylane.messages.traces import Span, Trace, derived_id, run_span_id, step_span_id
from keylane.tracing.batches import Batches, exporter_for
from keylane.tracing.incoming import sent_from
from keylane.tracing.runs import run_span
from keylane.tracing.steps import ended_by
from keylane.tracing.variables import Exporter

FLUSH_SECONDS = 2
# Keylane's own clients. Their spans would repeat its own, and quote what a server answered.
_CLIENTS = ("mcp-python-sdk", "anthropic", "com.anthropic", "openai", "pydantic-ai")
_UNSET, _ERROR = trace.Status(), trace.Status(trace.StatusCode.ERROR)
_REPLAYED = context.create_key("keylane.replayed")

log = structlog.get_logger()


class _NotInReplays(sampling.Sampler):
    """For a sampler that does not follow the parent."""

    def __init__(self, sampler: sampling.Sampler) -> None:
        self._sampler = sampler

    def should_sample(
        self, parent_context: context.Context | None, *args: Any, **more: Any
    ) -> sampling.SamplingResult:
        replayed = context.get_value(_REPLAYED, parent_context)
        sampler = sampling.ALWAYS_OFF if replayed else self._sampler
        return sampler.should_sample(parent_context, *args, **more)

    def get_description(self) -> str:
        return self._sampler.get_description()


class _Provider(TracerProvider):
    def get_tracer(self, instrumenting_module_name: str, *args: Any, **more: Any) -> trace.Tracer:
        name = instrumenting_module_name
        if any(f"{name}.".startswith(f"{client}.") for client in _CLIENTS):
            return trace.NoOpTracer()
        return super().get_tracer(name, *args, **more)


class Tracer:
    _met_untraced = False

    def __init__(self, exporters: Sequence[Exporter]) -> None:
        named = "service.name" in OTELResourceDetector().detect().attributes
        self._resource = Resource.create({} if named else {"service.name": "keylane"})
        self._scope = InstrumentationScope("keylane", version("keylane"))
        self._provider = _Provider(resource=self._resource, shutdown_on_exit=False)
        self._provider.sampler = _NotInReplays(self._provider.sampler)
        self._batches = [Batches(exporter_for(name)) for name in exporters]
        for each in self._batches:
            self._provider.add_span_processor(each)

    def begin(self, run_id: str, kafka: Mapping[str, Any]) -> Trace:
        """Continue the sender's trace or start one, and ask the sampler. `kafka` is `_kafka`."""
        sent = sent_from(kafka.get("headers") or {})
        id = sent.id if sent else derived_id(run_id, size=16)
        parent = _within(sent, sent.parent or "", remote=True) if sent else context.Context()
        answer = self._provider.sampler.should_sample(parent, int(id, 16), "invoke_agent")
        sampled = answer.decision is sampling.Decision.RECORD_AND_SAMPLE
        return Trace(id, sampled, sent.parent, sent.state) if sent else Trace(id, sampled)

    # The project's own spans

    def serve_project(self) -> None:
        """Unless it has set a provider of its own, its spans go where Keylane's do."""
        unset = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        if unset and not os.environ.get("OTEL_PYTHON_TRACER_PROVIDER"):
            trace.set_tracer_provider(self._provider)

    def enter(self, who: Speaker) -> None:
        """Make the span of a call's step the current one, or else its run's."""
        if of := who.log.trace:
            run_id, at = who.log.run_id, who.asked_at
            context.attach(_within(of, step_span_id(run_id, at) if at else run_span_id(run_id)))

    def for_replays(self, record: Record) -> contextvars.Context:
        """A workflow's own code runs again at each resume, so its spans must not be sampled."""
        own, run_id = contextvars.copy_context(), record.event.run_id
        unsampled = Trace(
            of.id if (of := record.event.trace) else derived_id(run_id, size=16), sampled=False
        )
        within = _within(unsampled, run_span_id(run_id))
        own.run(context.attach, context.set_value(_REPLAYED, True, within))
        return own

    # Keylane's spans

    def export_once_stored(
        self, record: Record, entries: Sequence[Entry], stored: asyncio.Future[None]
    ) -> None:
        """If the commit is lost, another worker makes those steps again, and exports them."""
        if not (of := record.event.trace) and not self._met_untraced:
            self._met_untraced = True
            cause = "the router that read its event had no OTEL_* variables"
            log.warning("a run has no trace", run_id=record.event.run_id, cause=cause)
        if not (of and of.sampled):
            return

        def export(_: object) -> None:
            if not (stored.cancelled() or stored.exception()):
                self._export(of, spans)

        try:
            spans = list(ended_by(record, entries))
        except Exception:
            log.exception("a fault in Keylane dropped spans", run_id=record.event.run_id)
            return
        if spans:
            stored.add_done_callback(export)

    def export_run(self, of: Trace, result: bytes, outcome: str, cut: Sequence[Span]) -> None:
        try:
            self._export(of, [*cut, run_span(of, result, outcome)])
        except Exception:
            log.exception("a fault in Keylane dropped spans", trace_id=of.id)

    def flush(self) -> None:
        for each in self._batches:
            each.flush_within(FLUSH_SECONDS)

    def _export(self, of: Trace, spans: Iterable[Span]) -> None:
        for span in spans:
            remote = span.parent == of.parent
            readable = ReadableSpan(
                span.name,
                _span_context(of, span.id),
                _span_context(of, span.parent, remote) if span.parent else None,
                self._resource,
                span.attributes,
                links=[trace.Link(_span_context(of, span.link))] if span.link else (),
                kind=trace.SpanKind[span.kind],
                status=_ERROR if "error.type" in span.attributes else _UNSET,
                start_time=span.start * 1000,
                end_time=max(span.start, span.end) * 1000,  # two machines' clocks may differ
                instrumentation_scope=self._scope,
            )
            for each in self._batches:
                each.on_end(readable)


def _within(of: Trace, span_id: str, remote: bool = False) -> context.Context:
    span = trace.NonRecordingSpan(_span_context(of, span_id, remote))
    return trace.set_span_in_context(span, context.Context())


def _span_context(of: Trace, span_id: str, remote: bool = False) -> trace.SpanContext:
    ids, flags = (int(of.id, 16), int(span_id, 16)), trace.TraceFlags(of.sampled)
    return trace.SpanContext(*ids, remote, flags, _state(of.state))


@lru_cache(maxsize=256)
def _state(header: str | None) -> trace.TraceState:
    return trace.TraceState.from_header([header] if header else [])
