"""The variables, the headers that a sender gives, and the way to the collector."""

import asyncio
import json
import os
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace as otel
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from structlog.testing import capture_logs
from support.system import write_files
from support.waiting import wait_until
from tracing.collector import Collector
from tracing.project import FILES

from keylane.cli.project import check
from keylane.journal import entries as e
from keylane.journal.record import Record
from keylane.local.ports import free_port
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.messages.results import TokenUsage
from keylane.messages.traces import Trace
from keylane.scrubbing import scrub
from keylane.testing import Sandbox
from keylane.tracing import current, variables
from keylane.tracing.incoming import sent_from
from keylane.tracing.steps import ended_by

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = f"00-{TRACE}-{SPAN}-01"
RESULT = {"run_id": "r", "agent_name": "a", "ended_at": "2027-01-01T00:00:00Z", "source": None}
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def start(monkeypatch):
    """Gives the tracer of a process with these variables."""

    def start(given):
        for name, value in given.items():
            monkeypatch.setenv(name, value)
        current.start()
        return current.tracer

    monkeypatch.setattr(current, "tracer", None)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    yield start
    if current.tracer:
        current.tracer._provider.shutdown()


def end_a_run(tracer):
    tracer.export_run(Trace(TRACE, True), json.dumps(RESULT | {"context": {}}), "completed", ())


def record_of(*entries):
    event = Event(run_id="r", agent="a", lane="l", at=1, trace=Trace(TRACE, True))
    admission = Admit(event=event, payload=msgspec.Raw(b"{}"), seq=1, state="ready", at=1)
    return Record([admission, e.Checkpoint(1, 1, 1, 0, True, list(entries))])


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, []),
        ({"OTEL_SERVICE_NAME": "shop", ENDPOINT: " "}, []),
        ({ENDPOINT: "http://127.0.0.1:4318"}, ["http/protobuf"]),
        ({ENDPOINT: "http://127.0.0.1:4317/"}, ["grpc"]),
        ({ENDPOINT: "localhost:4317"}, ["grpc"]),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1/t"}, ["http/protobuf"]),
        ({ENDPOINT: "http://127.0.0.1", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "gRPC "}, ["grpc"]),
        ({ENDPOINT: "http://127.0.0.1", "OTEL_SDK_DISABLED": "TRUE"}, []),
        ({ENDPOINT: "http://127.0.0.1", "OTEL_TRACES_EXPORTER": "None"}, []),
        ({"OTEL_TRACES_EXPORTER": "console, otlp"}, ["console", "http/protobuf"]),
    ],
)
def test_the_variables_choose_the_exporters(start, monkeypatch, given, wanted):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert variables.wanted_exporters() == wanted


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER is 'zipkin'"),
        ({ENDPOINT: "localhost:4318"}, f"{ENDPOINT} must be an address"),
        ({ENDPOINT: "http://127.0.0.1", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "PROTOCOL is"),
        ({ENDPOINT: "http://127.0.0.1", "OTEL_BSP_MAX_QUEUE_SIZE": "many"}, "OTEL_BSP_MAX_QUEUE"),
        ({ENDPOINT: "http://127.0.0.1:4317"}, "pip install 'keylane[otel]'"),
    ],
)
def test_check_and_the_node_name_what_is_wrong(start, monkeypatch, tmp_path, capsys, given, named):
    monkeypatch.setitem(sys.modules, variables.MODULES["grpc"], None)  # it is not installed
    with capture_logs() as logged:
        assert start(given) is None
    assert logged[0]["event"] == "no spans are exported" and named in logged[0]["cause"]
    write_files(tmp_path, FILES)
    for as_json in (False, True):
        check(tmp_path, as_json)
        assert named in capsys.readouterr().out


def test_without_the_variables_the_sdk_is_not_imported():
    code = (
        "import sys, keylane.node, keylane.router.routing, keylane.worker.service\n"
        "keylane.tracing.current.start()\n"
        "print([name for name in sys.modules if name.startswith('opentelemetry.sdk')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env={}, text=True) == "[]\n"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_spans_go_with_the_headers_and_the_resource(start, collector, protocol):
    given = {
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20abcdefgh12,x-team=1",
        "OTEL_SERVICE_NAME": "orders",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
    }
    end_a_run(start(collector.env | given | (collector.over_grpc() if protocol == "grpc" else {})))
    resource = collector.run("r").resource
    assert (resource["service.name"], resource["deployment.environment.name"]) == ("orders", "test")
    assert collector.headers[0]["authorization"] == "Bearer abcdefgh12"
    assert collector.paths == ["/v1/traces"] * (protocol == "http")


def test_the_traces_endpoint_is_used_as_it_is(start, collector):
    end_a_run(start(collector.env | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/t"}))
    assert collector.run("r") and collector.paths == ["/t"]


def test_the_console_gets_a_line_for_each_span(start, capsys):
    end_a_run(start({"OTEL_TRACES_EXPORTER": "console"}))
    assert json.loads(wait_until(lambda: capsys.readouterr().out))["name"] == "invoke_agent a"


@pytest.mark.parametrize(
    "name", ["OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"]
)
def test_the_exporters_headers_are_secrets(monkeypatch, name):
    monkeypatch.setenv(name, "x-team=abcd1234efgh, auth=Api-Token%20zyxw9876vuts,Bearer qrst5678")
    for quoted in ("abcd1234efgh", "Api-Token zyxw9876vuts", "zyxw9876vuts", "Bearer qrst5678"):
        assert scrub(f"refused {quoted}!") == f"refused [{name}]!"


@pytest.mark.parametrize(
    ("sampler", "flags", "share"),
    [
        ("parentbased_always_on", None, 1),
        ("parentbased_always_on", "00", 0),
        ("parentbased_traceidratio", None, 0.25),
        ("parentbased_traceidratio", "01", 1),
        ("always_off", "01", 0),
        ("always_on", "00", 1),
    ],
)
def test_the_sampler_decides(start, collector, sampler, flags, share):
    given = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": "0.25"}
    tracer = start(collector.env | given)
    kafka = {"headers": {"traceparent": PARENT[:-2] + flags} if flags else {}}
    sampled = [tracer.begin(f"run {number}", kafka).sampled for number in range(1000)]
    assert sum(sampled) / 1000 == pytest.approx(share, rel=0.2)


def test_no_sampler_records_a_workflows_own_spans_or_those_of_keylanes_clients(start, collector):
    tracer = start(collector.env | {"OTEL_TRACES_SAMPLER": "always_on"})
    own, client = map(tracer._provider.get_tracer, ("shop", "com.anthropic.sdk.python"))
    assert own.start_span("own").is_recording() and not client.start_span("chat").is_recording()
    assert not tracer.for_replays(record_of()).run(own.start_span, "own").is_recording()


@pytest.mark.parametrize("trouble", ["away", "refusing"])
def test_dropped_spans_are_said(start, collector, trouble):
    collector.status = 401
    away = {ENDPOINT: f"http://127.0.0.1:{free_port()}", "OTEL_EXPORTER_OTLP_TIMEOUT": "0.1"}
    with capture_logs() as logged:
        end_a_run(start(collector.env | (away if trouble == "away" else {})))
        [line] = wait_until(lambda: logged)
    assert (line["event"], line["spans"]) == ("spans were dropped", 1)


def test_only_what_was_stored_is_exported(start, collector):
    async def commit(name, answer):
        entries = [e.Asked(2, 0, "tool", name), e.Finished(3, 0)]
        stored = asyncio.get_running_loop().create_future()
        tracer.export_once_stored(record_of(*entries), entries, stored)
        answer(stored)
        await asyncio.sleep(0)

    tracer = start(collector.env)
    asyncio.run(commit("fenced", lambda stored: None))
    asyncio.run(commit("refused", lambda stored: stored.set_exception(ValueError())))
    asyncio.run(commit("stored", lambda stored: stored.set_result(None)))
    assert [span.name for span in wait_until(lambda: collector.spans)] == ["execute_tool stored"]


def test_a_worker_says_once_that_the_router_does_not_trace(start, collector):
    tracer, record = start(collector.env), record_of()
    record.event = msgspec.structs.replace(record.event, trace=None)
    with capture_logs() as logged:
        for _ in range(2):
            tracer.export_once_stored(record, [], None)
    assert [line["event"] for line in logged] == ["a run has no trace"]


def test_a_request_within_another_step_has_a_span_of_its_own():
    usage = TokenUsage(5, 1, 6, cost=0.5, model="bedrock/vendor/model", seconds=1)
    entries = [e.Asked(2, 0, "summary", ""), e.Finished(3_000_000, 0, usage=usage)]
    step, request = ended_by(record_of(*entries), entries)
    assert (step.name, request.name, request.parent) == ("summary", "chat vendor/model", step.id)
    assert request.attributes["gen_ai.provider.name"] == "aws.bedrock"
    assert (request.start, request.attributes["keylane.cost"]) == (2_000_000, 0.5)


def test_a_retrys_spans_say_what_it_did_itself():
    def earlier(id, kind, effect):
        asked = e.Asked(1, 0, kind, id, operation_id=id)
        return e.StepState(asked, effect=effect, attempts=2, origin="first")

    calls = [earlier("old", "emit", "verified"), earlier("reused", "tool", "verified")]
    calls += [earlier("refused", "tool", "none"), earlier("doubted", "tool", "unknown")]
    asked = [(it.asked.kind, it.asked.name) for it in calls] + [("emit", "new"), ("emit", "cut")]
    entries = [e.Inherited(2, calls)]
    for step, (kind, name) in enumerate(asked):
        entries.append(e.Asked(3, step, kind, name, operation_id=name))
        if name in ("refused", "doubted", "new"):
            entries.append(e.Advanced(4, step, "attempted"))
        entries.append(e.Finished(5, step, e.NOTHING))

    names = "keylane.inherited_from", "keylane.step.attempts"
    spans = ended_by(record_of(*entries), entries)
    assert {span.name: tuple(map(span.attributes.get, names)) for span in spans} == {
        "execute_tool reused": ("first", 0),
        "execute_tool refused": (None, 1),
        "execute_tool doubted": (None, 1),
        "send new": (None, None),
    }


def test_the_sandbox_exports_nothing(start, collector, tmp_path):
    tracer = start(collector.env)
    write_files(tmp_path, FILES)
    with Sandbox(tmp_path) as sandbox:
        assert sandbox.run("outer", {}, signals={"PRIVATE signal": 1}).status == "completed"
    end_a_run(tracer)
    assert collector.run("r") and len(collector.spans) == 1


@given(st.integers(0, 54), st.integers(0, 2), st.text("0fF1-g \t", max_size=3))
def test_a_traceparent_is_read_as_opentelemetry_reads_it(place, cut, typed):
    for valid in (PARENT, f"f0-{'0' * 31}1-{'0' * 15}1-00-later"):
        headers = {"traceparent": valid[:place] + typed + valid[place + cut :]}
        theirs = otel.get_current_span(TraceContextTextMapPropagator().extract(headers))
        wanted, found = theirs.get_span_context(), sent_from(headers)
        assert bool(found) == wanted.is_valid
        if found:
            ids = int(found.id, 16), int(found.parent, 16), found.sampled
            assert ids == (wanted.trace_id, wanted.span_id, wanted.trace_flags.sampled)


@pytest.mark.parametrize(
    ("state", "kept"),
    [
        (" a=1 ,, t@v=x y", "a=1,t@v=x y"),
        ("a=1,a=2", None),
        ("A=1", None),
        ("a=\n", None),
        (",".join(f"k{n}=1" for n in range(33)), None),
        (f"a={'x' * 256},b={'x' * 256}", None),
        (None, None),
    ],
)
def test_an_invalid_tracestate_is_left_out(state, kept):
    assert sent_from({"TraceParent": PARENT, "tracestate": state}) == Trace(TRACE, True, SPAN, kept)
