"""Traces across lost workers, deploys, stops and a collector that does not answer."""

import pytest
from support.waiting import wait_until
from tracing.collector import Collector
from tracing.project import FILES, WAITS, WORKFLOWS

from keylane.operations import control, waits

pytestmark = pytest.mark.outage

OWN_PROVIDER = """
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
"""
SELDOM = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def world(collector, fresh_world):
    fresh_world.env |= collector.env
    fresh_world.write(FILES)
    return fresh_world


def signal(world, sent):
    waits.signal(world.db, world.artifacts, sent.run_id, "PRIVATE signal", b"1", "ana")


def test_a_killed_workers_runs_go_on_elsewhere_and_no_span_comes_twice(world, collector):
    world.start("router", "scheduler")
    first = world.start("worker")
    waiting, cut = world.send("waits"), world.send("crashes", gate="gate")
    waiting.reaches("waiting")
    wait_until((world.world / "gate.reached").exists)
    wait_until(lambda: len(collector.spans) == 4, "the first steps' spans")
    first.kill()
    (world.world / "gate.reached").unlink()
    second = world.start("worker")
    wait_until((world.world / "gate.reached").exists)
    assert second.pids_of("apart_process")
    (world.world / "gate").touch()
    signal(world, waiting)
    spans = collector.expect(
        cut.run_id, "execute_tool shop.quick", ".own", "execute_tool shop.gated", ".own"
    )
    assert spans["execute_tool shop.gated"].attributes["keylane.step.attempts"] == 2
    collector.expect(waiting.run_id, *WAITS)
    assert [node.stop() for node in (second, world.nodes[0])] == [0, 0]
    assert len(collector.spans) == 5 + 7


def test_a_rehearsal_exports_nothing_and_an_aborted_run_has_its_spans(world, collector):
    old = world.start()
    sent = world.send("waits")
    sent.reaches("waiting")
    old.stop()
    world.write({"workflows/flows.py": WORKFLOWS.replace("quick, payload", "gated, payload")})
    assert sent.run_id in world.cli("deployments", "preview").stdout
    new = world.start()
    signal(world, sent)
    sent.reaches("quarantined")
    control.decide_quarantine(world.db, sent.run_id, "abort", "ana")
    collector.expect(sent.run_id, *WAITS[:3])
    new.stop()
    assert len(collector.spans) == 4


def test_a_projects_own_provider_keeps_its_spans_and_they_nest(world, collector):
    world.write({"tools/shop.py": OWN_PROVIDER + FILES["tools/shop.py"]})
    node = world.start()
    isolated, waiting = world.send("isolated"), world.send("waits")
    waiting.reaches("waiting")
    signal(world, waiting)
    collector.expect(isolated.run_id, "execute_tool shop.awaited", ".own", "..threaded")
    spans = collector.expect(waiting.run_id, *WAITS)
    assert spans["own"].resource["service.name"] == "shop"
    assert spans["signal"].resource["service.name"] == "keylane"
    assert "Overriding" not in node.log


def test_a_clean_stop_sends_what_is_left_over_grpc(world, collector):
    node = world.start(env=collector.over_grpc() | SELDOM)
    sent = world.send("isolated")
    sent.result()
    assert not collector.spans
    assert node.stop() == 0 and "dropped" not in node.log
    collector.expect(sent.run_id, "execute_tool shop.awaited", ".own", "..threaded")


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_collector_that_never_answers_holds_up_no_run_and_no_stop(world, collector, protocol):
    collector.answering.clear()
    patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_MAX_QUEUE_SIZE": "10"}
    node = world.start(env=patient | (collector.over_grpc() if protocol == "grpc" else {}))
    sent = [world.send("quick") for _ in range(30)]
    assert {each.result()["status"] for each in sent} == {"completed"}
    wait_until(lambda: node.metrics().value("keylane_dropped_spans_total") == 90 - 20)
    assert "does not keep up" in node.log
    assert node.stop() == 0
    assert node.log.count("when the process stopped") == 2
    assert "did not stop in time" not in node.log and not node.own_tracebacks


def test_without_the_variables_no_process_imports_the_sdk(fresh_world):
    fresh_world.agent("plain", "plain")
    node = fresh_world.start(env={"PYTHONPROFILEIMPORTTIME": "1", "OTEL_SERVICE_NAME": "shop"})
    sent = fresh_world.send("plain")
    assert sent.result()["status"] == "completed" and sent.show()["trace_id"] is None
    assert "traceparent" not in dict(fresh_world.messages("results")[0].headers() or ())
    assert "keylane.worker.fast_path" in node.log and "opentelemetry.sdk" not in node.log
