"""One node that exports to a loopback collector."""

import json
import secrets
import urllib.request

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes, messaging_attributes
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from support.provider import Provider, calls, fails, says
from support.waiting import wait_until
from support.world import Sent, World
from tracing.collector import Collector
from tracing.project import FILES, WAITS, agent

from keylane.operations import control, waits
from keylane.operations.finding.children import list_children

SENDER = "00f067aa0ba902b7"
CONVENTIONS = {
    value
    for module in (gen_ai_attributes, messaging_attributes)
    for value in vars(module).values()
    if isinstance(value, str)
} | {ERROR_TYPE}
HOOKS = """
    from tools.shop import tracer

    def before(tool_name, params, context):
        tracer.start_span("own").end()
"""
DELEGATE = """
    async def delegate(run, payload):
        await run.agent("quick", payload)
        await run.start("quick", payload)
"""


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector
        assert not any(b"PRIVATE" in body for body in collector.bodies)
        ids = [(span.trace, span.id) for span in collector.spans]
        assert len(ids) == len(set(ids))
        names = {name for span in collector.spans for name in span.attributes}
        assert {name for name in names if not name.startswith("keylane.")} <= CONVENTIONS


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def world(services, tmp_path_factory, collector, provider):
    env = collector.env | provider.env | {"KEYLANE_LEASE_SECONDS": "15"}
    with World(services, tmp_path_factory.mktemp("traces"), env) as world:
        world.orders, world.priced = world.topic("orders", 1), world.topic("priced", 1)
        connector = "name: {0}\nmode: {0}\nconfig: {{topic: {1}}}\nagents: [quick]\n"
        helps = {"model": "scripted/helper", "system_prompt": "PRIVATE prompt"}
        helps |= {"tools": ["shop.quick"], "retry_options": {"initial_delay": 0.01}}
        helps |= {"guardrails": {"input": [{"type": "pii", "mode": "redact"}]}}
        world.write(FILES | agent("helps", type="llm", **helps) | {"hooks/helps.py": HOOKS})
        delegates = {"type": "workflow", "workflow": "family.delegate"}
        world.write(agent("delegates", **delegates) | {"workflows/family.py": DELEGATE})
        for mode, topic in (("inbound", world.orders), ("outbound", world.priced)):
            world.write({f"connectors/{mode}.yaml": connector.format(mode, topic)})
        world.node = world.start()
        yield world
        assert not world.node.own_tracebacks


def send(world, agent, **payload):
    return world.send(agent, key=f"PRIVATE {secrets.token_hex(4)}", **payload)


def from_kafka(world, **headers):
    """The run of a record with these headers, and the headers of its outbound record."""
    key = f"PRIVATE {secrets.token_hex(4)}"
    world.produce(world.orders, [{"key": key}], key=key, headers=headers)
    [record] = wait_until(
        lambda: [it for it in world.messages(world.priced) if it.key() == key.encode()]
    )
    written = {name: value.decode() for name, value in record.headers()}
    return Sent(world, json.loads(record.value())["run_id"], {"key": key}), written


def signal(world, sent):
    sent.reaches("waiting")
    waits.signal(world.db, world.artifacts, sent.run_id, "PRIVATE signal", b'"PRIVATE"', "ana")


def test_a_run_continues_its_records_trace_and_its_outbound_record_carries_it_on(world, collector):
    trace = secrets.token_hex(16)
    sent, written = from_kafka(world, traceparent=f"00-{trace}-{SENDER}-01", tracestate="a=1, b=2")
    spans = collector.expect(sent.run_id, "execute_tool shop.quick", ".own")
    run, tool = spans["invoke_agent quick"], spans["execute_tool shop.quick"]
    assert (run.trace, run.parent, run.state, run.kind) == (trace, SENDER, "a=1,b=2", "CONSUMER")
    assert run.resource["service.name"] == "keylane" and not run.failed
    assert run.start <= tool.start < tool.end <= run.end
    assert run.attributes == {
        "keylane.run.id": sent.run_id,
        "keylane.run.outcome": "completed",
        "keylane.connector": "inbound",
        "gen_ai.agent.name": "quick",
        "gen_ai.operation.name": "invoke_agent",
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": world.orders,
        "messaging.destination.partition.id": "0",
        "messaging.kafka.offset": sent.result()["source"]["offset"],
    }
    assert tool.attributes["gen_ai.tool.name"] == "shop.quick"
    assert written["traceparent"] == f"00-{trace}-{run.id}-01"
    assert written["tracestate"] == "a=1,b=2"


def test_an_invalid_traceparent_starts_a_new_trace(world, collector):
    sent, written = from_kafka(world, traceparent=f"00-{'0' * 32}-{SENDER}-01", tracestate="a=1")
    run = collector.run(sent.run_id)
    assert (run.parent, run.state) == (None, "") and "tracestate" not in written
    assert written["traceparent"] == f"00-{run.trace}-{run.id}-01"


def test_an_unsampled_trace_is_carried_on_and_has_no_spans(world, collector):
    trace = secrets.token_hex(16)
    sent, written = from_kafka(world, traceparent=f"00-{trace}-{SENDER}-00")
    assert written["traceparent"].startswith(f"00-{trace}-")
    assert written["traceparent"].endswith("-00")
    collector.expect(send(world, "quick").run_id, "execute_tool shop.quick", ".own")
    assert not collector.of(trace) and sent.show()["trace_id"] is None


def test_a_request_is_continued_and_its_trace_id_is_shown(world, collector):
    trace = secrets.token_hex(16)
    headers = {"Authorization": f"Bearer {world.token}", "Content-Type": "application/json"}
    headers |= {"Traceparent": f"00-{trace}-{SENDER}-01", "Tracestate": "a=1"}
    url = f"{world.node.url}/api/v1/agents/quick/events?wait=60"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, b"{}", headers)) as answer:
        run_id = json.load(answer)["run_id"]
    run = collector.run(run_id)
    assert (run.trace, run.parent, run.state) == (trace, SENDER, "a=1")
    shown = json.loads(world.node.get(f"/api/v1/runs/{run_id}", world.token)[1])
    assert shown["trace_id"] == trace
    assert set(shown["payload"]["_kafka"]["headers"]) == {"traceparent", "tracestate"}
    assert (
        f'<dt>Trace</dt><dd class="id">{trace}' in world.node.get(f"/runs/{run_id}", world.token)[1]
    )
    lines = world.cli("runs", "show", run_id).stdout.splitlines()
    assert ["trace_id", trace] in [line.split() for line in lines]
    [logged] = [json.loads(line) for line in world.node.log.splitlines() if run_id in line]
    assert (logged["event"], logged["trace_id"]) == ("pricing", trace)


@pytest.mark.parametrize("agent", ["awaited", "isolated"])
def test_an_async_tool_and_its_threads_run_inside_its_span(world, collector, agent):
    collector.expect(send(world, agent).run_id, "execute_tool shop.awaited", ".own", "..threaded")


def test_a_failure_has_no_message_and_a_retry_links_to_it(world, collector):
    sent = send(world, "refuses")
    spans = collector.expect(sent.run_id, "execute_tool shop.refuse")
    assert [(it.failed, it.attributes["error.type"]) for it in spans.values()] == [
        (True, "failed")
    ] * 2
    first = spans["invoke_agent refuses"]
    logged = [json.loads(line) for line in world.node.log.splitlines() if sent.run_id in line]
    assert [line["trace_id"] for line in logged] == [first.trace] * 2
    again = control.retry(world.db, sent.run_id, "ana").run_id
    collector.expect(again, "execute_tool shop.refuse")
    assert collector.run(again).links == [(first.trace, first.id)]


def test_each_model_request_guardrail_and_hook_has_a_span(world, collector, provider):
    asks = calls(("quick", {"payload": {"is": "PRIVATE"}}), prompt_tokens=21)
    provider.script("helper", [fails(503, "PRIVATE fault"), asks, says("PRIVATE reply")])
    sent = send(world, "helps")
    spans = collector.expect(
        sent.run_id,
        *("guardrail helps input pii", "chat helper", "chat helper", "before_tool", ".own"),
        *("execute_tool shop.quick", ".own", "chat helper"),
    )
    trace = spans["invoke_agent helps"].trace
    failed, asked, _ = (it for it in collector.of(trace) if it.kind == "CLIENT")
    assert failed.failed and failed.attributes["error.type"] == "transient" and not asked.failed
    assert asked.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "scripted"),
        ("gen_ai.request.model", "helper"),
        ("gen_ai.usage.input_tokens", 21),
        ("gen_ai.usage.output_tokens", 2),
    }
    assert spans["execute_tool shop.quick"].attributes["gen_ai.tool.call.id"].startswith("call_")
    assert spans["guardrail helps input pii"].attributes["keylane.guardrail.outcome"] == "passed"


def test_an_approval_and_middleware_are_spans_and_a_check_is_inside_the_runs(world, collector):
    sent = send(world, "asks")
    [wait] = sent.reaches("waiting")["waits"]
    waits.decide_approval(world.db, wait["resume_token"], True, "ana", "PRIVATE reason")
    tool = "execute_tool shop.quick", ".own"
    collector.expect(sent.run_id, "approval shop.quick", *tool, "after", "checking")


def test_members_enclose_their_steps_and_a_resume_repeats_nothing(world, collector):
    sent = send(world, "outer")
    signal(world, sent)
    quick = "invoke_agent quick", ".execute_tool shop.quick", "..own"
    inner = *quick, "invoke_agent waits", *(f".{name}" for name in WAITS)
    tree = *quick, "invoke_agent inner", *(f".{name}" for name in inner), *quick
    spans = collector.expect(sent.run_id, *tree)
    assert spans["signal"].attributes["gen_ai.agent.name"] == "waits"
    assert not any(span.name == "replayed" for span in collector.spans)


def test_an_emitted_record_carries_its_steps_span(world, collector):
    topic = world.topic("emitted", 1)
    spans = collector.expect(send(world, "emits", topic=topic).run_id, f"send {topic}")
    span = spans[f"send {topic}"]
    assert (span.kind, span.attributes["messaging.destination.name"]) == ("PRODUCER", topic)
    [record] = world.messages(topic, 1)
    assert dict(record.headers())["traceparent"].decode() == f"00-{span.trace}-{span.id}-01"


def test_a_run_that_is_cancelled_with_no_worker_has_its_open_spans(world, collector):
    sent = send(world, "inner")
    sent.reaches("waiting")
    control.cancel(world.db, sent.run_id, "ana")  # this process has no exporter
    spans = collector.expect(
        sent.run_id,
        *("invoke_agent quick", ".execute_tool shop.quick", "..own"),
        *("invoke_agent waits", ".execute_tool shop.quick", "..own", ".signal"),
    )
    assert spans["signal"].attributes["keylane.step.outcome"] == "unfinished"
    assert spans["invoke_agent inner"].attributes["keylane.run.outcome"] == "cancelled"


@pytest.mark.parametrize(
    ("agent", "outcome"),
    [("queues", "cancelled"), ("drops", "dropped"), ("coalesces", "superseded")],
)
def test_a_run_that_never_starts_has_its_span(world, collector, agent, outcome):
    first, second, _ = (send(world, agent, gate=agent) for _ in range(3))
    if agent == "queues":
        second.show()
        control.cancel(world.db, second.run_id, "ana")
    run = collector.expect(second.run_id)[f"invoke_agent {agent}"]
    assert run.attributes["keylane.run.outcome"] == outcome and not run.failed
    second.result()
    [result] = [it for it in world.messages("results") if it.key().decode() == second.run_id]
    assert dict(result.headers())["traceparent"].decode() == f"00-{run.trace}-{run.id}-01"
    (world.world / agent).touch()
    collector.expect(first.run_id, "execute_tool shop.gated", ".own")


def test_a_childs_span_is_under_its_parents_step(world, collector):
    sent = send(world, "delegates")
    parent = collector.run(sent.run_id)
    children = [collector.run(each.run_id) for each in list_children(world.db, sent.run_id)]
    for child, name in zip(children, ("agent", "start"), strict=True):
        [step] = wait_until(lambda c=child: [it for it in collector.spans if it.id == c.parent])
        assert (step.name, step.parent, child.trace) == (name, parent.id, parent.trace)
        assert child.attributes["keylane.parent_run_id"] == sent.run_id
