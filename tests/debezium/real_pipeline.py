"""examples/orders by the commands of its README, from Debezium to an Avro topic and to Jaeger."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import NewTopic
from debezium import shop
from debezium.connect import Connect
from debezium.jaeger import Jaeger
from debezium.recipe import blocks
from formats.registry import Registry
from support.nodes import environ
from support.services import Services
from support.system import LONG_LEASE, System
from support.topics import Reader
from support.waiting import wait_until

from keylane.local.kafka import Kafka
from keylane.local.programs import find_postgres

EXAMPLE = Path(__file__).parents[2] / "examples/orders"
README = EXAMPLE / "README.md"
TEST, PREPARE, RUN, CHANGE, LOOK = blocks(README, "sh")
PATIENCE = 180


def shell(system, script):
    path = [str(Path(sys.executable).parent), os.environ["PATH"], str(find_postgres(None, None))]
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=system.directory,
        env=environ(system.env) | {"PATH": os.pathsep.join(path), "no_proxy": "*"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """It has a broker of its own, because the example's topics have fixed names."""
    folder = tmp_path_factory.mktemp("orders")
    with ExitStack() as stack:
        enter = stack.enter_context
        jaeger, kafka = enter(Jaeger(folder / "jaeger")), enter(Kafka(folder / "kafka"))
        server, registry = enter(shop.shop_server(folder / "shop")), enter(Registry())
        database = enter(shop.new_database(server))
        connect = enter(Connect(folder / "connect", kafka.bootstrap))
        variables = {
            "SHOP": server.url.removesuffix("postgres") + database.info.dbname,
            "CONNECT": connect.url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp,
            "JAEGER": jaeger.url,
            **registry.variables,
            **LONG_LEASE,
        }
        system = enter(System(Services(kafka.bootstrap, server.url), folder, variables))
        shutil.copytree(EXAMPLE, system.directory, dirs_exist_ok=True)
        config = json.loads((EXAMPLE / "connect.json").read_text()) | shop.login(server, database)
        system.write({"connect.json": json.dumps(config)})
        system.admin.create_topics([NewTopic("invoices", 1)])["invoices"].result()
        invoices = enter(closing(Reader(kafka.bootstrap, "invoices")))

        shell(system, PREPARE)
        assert RUN == "keylane run\n"
        system.start()
        wait_until(invoices.messages, "the snapshot's invoice", PATIENCE)
        shell(system, CHANGE)
        wait_until(lambda: len(invoices.messages()) >= 4, "four invoices", PATIENCE)
        yield SimpleNamespace(system=system, registry=registry, jaeger=jaeger, invoices=invoices)


def test_the_example_passes_its_own_checks(pipeline):
    printed = shell(pipeline.system, TEST)
    assert "The project is valid" in printed and "warning:" not in printed


def test_the_topic_has_the_invoices_that_the_readme_lists(pipeline):
    listed = re.findall(r"^\| (\d) \| (\w+) \| ([\d.]+) \| ([\d.]+) \|$", README.read_text(), re.M)
    records = [
        (each.key().decode(), pipeline.registry.read_avro(each.value()))
        for each in pipeline.invoices.messages()
    ]
    written = [(key, it["status"], it["tax"], it["gross"]) for key, it in records]
    wanted = [(key, status, Decimal(tax), Decimal(gross)) for key, status, tax, gross in listed]
    assert sorted(written, key=lambda it: it[0]) == sorted(wanted, key=lambda it: it[0])
    assert records[0][1]["ordered_at"] == datetime(2025, 1, 31, 9, 30, tzinfo=UTC)
    assert pipeline.system.messages("dead-letters") == []


def test_an_invoices_header_names_its_trace_in_jaeger(pipeline):
    traceparent = dict(pipeline.invoices.messages()[0].headers())["traceparent"].decode()
    _, trace_id, span_id, _ = traceparent.split("-")
    wait_until(lambda: len(pipeline.jaeger.spans(trace_id)) >= 2, "the run's spans")
    found = pipeline.jaeger.spans(trace_id)
    spans = {span["operationName"]: span for span in found}
    assert len(found) == 2, list(spans)
    run, step = spans["invoke_agent invoice"], spans["execute_tool invoices.draw_up"]
    assert run["spanID"] == span_id
    assert [(it["refType"], it["spanID"]) for it in step["references"]] == [("CHILD_OF", span_id)]

    tags = {tag["key"]: tag["value"] for tag in run["tags"]}
    assert tags["messaging.system"] == "kafka"
    assert tags["messaging.destination.name"] == "shop.public.orders"
    shown = pipeline.system.json("runs", "show", tags["keylane.run.id"])
    assert (shown["trace_id"], shown["output"]["gross"]) == (trace_id, "23.68")
    assert not re.search(r"\bana\b|19\.90|23\.68", json.dumps(found))


def test_the_readmes_commands_show_a_trace(pipeline):
    for record in pipeline.invoices.messages():
        trace_id = dict(record.headers())["traceparent"].decode().split("-")[1]
        wait_until(lambda trace_id=trace_id: len(pipeline.jaeger.spans(trace_id)) >= 2)
    printed = shell(pipeline.system, LOOK)
    assert '"invoke_agent invoice"' in printed and '"execute_tool invoices.draw_up"' in printed
