"""A loopback OTLP receiver, over HTTP and gRPC, that keeps the spans that it is sent."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from support.waiting import wait_until

from keylane.messages.traces import run_span_id

KINDS = ("", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    status = 200

    def __init__(self):
        self.spans, self.bodies, self.headers, self.paths = [], [], [], []
        self.answering = threading.Event()
        self.answering.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.paths.append(self.path)
                request = otlp.ExportTraceServiceRequest.FromString(body)
                collector.Export(request, None, self.headers.items())
                with contextlib.suppress(ConnectionError):
                    self.send_response(collector.status)
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = None
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()
        if self._grpc:
            self._grpc.stop(0)

    def over_grpc(self):
        """The variables for that."""
        self._grpc = grpc.server(ThreadPoolExecutor(8))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}

    def Export(self, request, call, headers=()):
        given = call.invocation_metadata() if call else headers
        self.headers.append({name.lower(): value for name, value in given})
        self.answering.wait()
        self.bodies.append(request.SerializeToString())
        self.spans += [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex() or None,
                state=span.trace_state,
                kind=KINDS[span.kind],
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                failed=span.status.code == span.status.STATUS_CODE_ERROR,
                links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                attributes=_values(span.attributes),
                resource=_values(resource.resource.attributes),
            )
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        return otlp.ExportTraceServiceResponse()

    def run(self, run_id):
        """The run's own span, once it has come."""
        wanted = run_span_id(run_id)
        return wait_until(lambda: [it for it in self.spans if it.id == wanted], "the run's span")[0]

    def of(self, trace):
        return sorted((it for it in self.spans if it.trace == trace), key=lambda it: it.start)

    def tree(self, span):
        """The names below a span, each with a dot for each level."""
        children = (it for it in self.of(span.trace) if it.parent == span.id)
        return [name for it in children for name in (it.name, *(f".{n}" for n in self.tree(it)))]

    def expect(self, run_id, *tree):
        """Wait until the run has just these spans below it. Gives them, and its own, by name."""
        run = self.run(run_id)
        with contextlib.suppress(AssertionError):
            wait_until(lambda: len(self.tree(run)) >= len(tree), timeout=30)
        assert self.tree(run) == list(tree)
        return {span.name: span for span in self.of(run.trace)}
