"""The formats with no schema, and what a project is told of those that have one."""

import json
import sys
from pathlib import Path

import pytest
from formats.protos import Order
from formats.trips import Trips
from structlog.testing import capture_logs
from support.system import write_files

from keylane.formats.framing import hint
from keylane.project.conditions import Condition
from keylane.project.loader import load_project
from keylane.project.problems import InvalidProject
from keylane.router.service import router_services
from keylane.settings import settings_from


@pytest.mark.parametrize(
    ("format", "data", "value"),
    [
        ("json", b'{"a":1.10}', {"a": 1.1}),
        ("text", 'é "a"\n\0'.encode(), 'é "a"\n\0'),
        ("text", b"", ""),
        ("bytes", b"\xff\0", "/wA="),
    ],
)
def test_both_ways(registry, format, data, value):
    trips = Trips(registry, format)
    assert trips.reader.ready(data, []) and trips.writer.ready()
    assert trips.read(data) == value
    assert trips.again(data) == data


def test_what_does_not_fit(registry):
    assert "not UTF-8 text (byte 1)" in Trips(registry, "text").unreadable(b"a\xff")
    assert "not JSON" in Trips(registry, "json").unreadable(b"private")
    assert "null" in Trips(registry, "text").unfit(None)
    assert "base64" in Trips(registry, "bytes").unfit("private!")


def test_framed_bytes_get_a_reason_that_names_the_format_to_set(registry):
    trips, headers = Trips(registry, "json"), []
    assert "`format: avro`" in trips.unreadable(registry.avro("a", "long", 1))
    assert "`format: debezium`" in trips.unreadable(registry.avro("a", "long", 1))
    assert "`format: protobuf`" in trips.unreadable(registry.protobuf("p", Order()))
    assert "`format: json-schema`" in trips.unreadable(registry.json_schema("j", {}, {}))
    assert "`format: avro`" in hint(registry.avro("a", "long", 1, headers=headers), headers)
    keys = Trips(registry, "json", is_key=True)
    assert "`key_format: avro`" in keys.unreadable(registry.avro("a", "long", 1))
    assert not any(map(hint, (b"", b"\0", b"plain text", '{"a": 1}'.encode("utf-16-be"))))


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("input.total > 100", False),
        ("19 < input.total <= 19.9", True),
        ("input.total == 19.9 and input.total in [0, 19.9]", True),
        ("input.total != 19.9 or input.total not in [19.9]", False),
        ("input.total < input.limit", True),
        ("input.limit > 100", True),
        ("input.zero == 0", True),
        ("input.total == '19.9' or input.code == 7 or input.zero == false", False),
        ("input.total > '100'", True),
    ],
)
def test_a_condition_compares_a_decimals_text_as_a_number(condition, holds):
    payload = {"total": "19.90", "limit": "100.00000000000000000001", "zero": "0.00", "code": "007"}
    assert Condition(condition).holds(input=payload) is holds


def project_with(folder, fields, mode="inbound"):
    agent = {"name": "echo", "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
    connector = f"mode: {mode}\nconfig: {{topic: orders}}\nagents: [echo]\n{fields}\n"
    write_files(
        folder,
        {
            "tools/echo.py": 'def echo(payload):\n    """Echo."""\n    return payload\n',
            "agents/echo.yaml": json.dumps(agent),
            "connectors/orders.yaml": connector,
        },
    )
    return load_project(folder)


@pytest.mark.parametrize(
    ("field", "format", "module"),
    [
        ("format", "avro", "fastavro"),
        ("key_format", "protobuf", "google.type"),
        ("format", "json-schema", "authlib"),
    ],
)
def test_a_missing_extra_is_named_with_its_file_and_line(
    tmp_path, monkeypatch, field, format, module
):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InvalidProject) as refusal:
        project_with(tmp_path, f"{field}: {format}")
    assert (
        f"connectors/orders.yaml:4: support for {format} is not installed. "
        f"Run: pip install 'keylane[{format}]'"
    ) in str(refusal.value)


@pytest.mark.parametrize(
    ("mode", "cause"), [("inbound", "outbound"), ("outbound", "`format: protobuf`")]
)
def test_a_message_is_only_for_writing_protobuf(tmp_path, mode, cause):
    with pytest.raises(InvalidProject, match=f"orders.yaml:4: .message. is for {cause}"):
        project_with(tmp_path, "message: Order", mode)


def test_a_router_says_at_start_that_it_has_no_registry(tmp_path, services):
    project = project_with(tmp_path, "key_format: avro")
    settings = settings_from({"KEYLANE_KAFKA_BOOTSTRAP_SERVERS": services.kafka}, Path())
    with capture_logs() as logs:
        router_services(settings, project)
    [line] = logs
    assert line["connector"] == "orders"
    assert "KEYLANE_SCHEMA_REGISTRY_URL is not set" in line["cause"]
