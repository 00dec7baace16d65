"""What `check` allows an outbound connector, and the records that the sandbox shows for one."""

import asyncio
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr
from support.system import write_files

from keylane.errors import NotFound, UsageError
from keylane.lanes.keys import DotPath
from keylane.lanes.payloads import Payload
from keylane.project.loader import load_project
from keylane.testing import BadRecord, Sandbox

FILES = {
    "agents/aa.yaml": "{name: aa, description: d, model: openai/any}",
    "agents/bb.yaml": "{name: bb, description: d, model: openai/any, output_schema: ticket}",
    "schemas/ticket.json": '{"type": "object"}',
    "codecs/csv.py": """
        async def read(value, headers):
            return dict(zip(headers["columns"].split(), value.decode().split(","), strict=True))

        async def write(value, headers):
            headers["columns"] = " ".join(value)
            return ",".join(map(str, value.values()))
    """,
}


def connector(name, more, mode="outbound"):
    text = f"mode: {mode}\nconfig: {{topic: {name}}}\nagents: [aa, bb]\n{more}"
    return {f"connectors/{name}.yaml": text}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    headers = "headers: {version: 1.10, final: true, lines: {path: lines}}"
    write_files(
        folder,
        FILES
        | connector("in", "decode: csv.read", "inbound")
        | connector("csv", "value: output\nencode: csv.write")
        | connector("json", f"value: output\nkey: id\n{headers}")
        | connector("json-key", "value: output\nkey: id\nkey_format: json")
        | connector("text", "value: output\nformat: text")
        | connector("bytes", "value: output\nformat: bytes"),
    )
    with Sandbox(folder, model='{"id": 7}') as sandbox:
        yield sandbox


def test_a_codec_can_be_tried_both_ways_from_an_async_test_too(sandbox):
    async def there_and_back():
        _, value, headers = sandbox.written("csv", {"id": 7, "city": "Köln"})
        return value, sandbox.decode("in", value, headers)

    assert asyncio.run(there_and_back()) == ("7,Köln".encode(), {"id": "7", "city": "Köln"})
    with pytest.raises(BadRecord, match=r"KeyError at codecs/csv\.py:2") as fault:
        sandbox.decode("in", b"7")
    assert fault.value.__cause__.args == ("columns",)
    with pytest.raises(NotFound, match="did you mean 'csv'"):
        sandbox.written("cvs", {})


def test_a_tombstone_is_no_event_and_a_record_is_bytes(sandbox):
    assert sandbox.decode("in", None) is None
    assert sandbox.decode("in", b"7", {"columns": b"id", "empty": None}) == {"id": "7"}
    with pytest.raises(UsageError, match="must be bytes"):
        sandbox.decode("in", "7")


def test_digits_and_headers_are_as_they_were_typed(sandbox):
    written = sandbox.written("json", {"id": 10**30, "lines": [1], "sum": Decimal("0.10")})
    assert written.key == b"%d" % 10**30
    assert written.value == b'{"id":%d,"lines":[1],"sum":"0.10"}' % 10**30
    assert written.headers == {"version": "1.10", "final": "true", "lines": "[1]"}


def test_a_models_text_and_its_structured_output(sandbox):
    text, structured = sandbox.run("aa").output, sandbox.run("bb").output
    assert sandbox.written("text", text).value == b'{"id": 7}'
    assert sandbox.written("json", structured)[:2] == (b"7", b'{"id":7}')


@pytest.mark.parametrize("name", ["json", "text", "bytes", "csv"])
def test_no_output_is_no_record(sandbox, name):
    assert sandbox.written(name, None) is None


def test_a_secret_stays_masked_and_is_no_key(sandbox):
    assert b"hunter2" not in sandbox.written("json", {"id": 1, "pin": SecretStr("hunter2")}).value
    with pytest.raises(BadRecord, match="the key at id holds a secret"):
        sandbox.written("json", {"id": SecretStr("hunter2")})


def test_an_output_that_does_not_fit_is_refused(sandbox):
    with pytest.raises(BadRecord, match="the output cannot be written as bytes"):
        sandbox.written("bytes", {"a": 1})
    with pytest.raises(BadRecord, match="the output has nothing at id"):
        sandbox.written("json", {"id": None})


SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text().filter(lambda text: "*" not in text)


@given(key=SCALARS | TEXTS | st.dictionaries(TEXTS, SCALARS, max_size=3))
def test_a_key_has_its_lanes_text(sandbox, key):
    event = json.dumps({"id": key}).encode()
    lane = Payload(event, {}, len(event)).key_at(DotPath("id"))
    assert sandbox.written("json", {"id": key}).key == lane.encode()


def test_a_json_key_does_not_depend_on_the_order_of_its_fields(sandbox):
    assert sandbox.written("json-key", {"id": {"b": 1.0, "a": "x"}}).key == b'{"a":"x","b":1}'
    assert sandbox.written("json-key", {"id": "x"}).key == b'"x"'


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("value: output\nformat: debezium", "5: debezium is only read; write `format: json`"),
        ("key: key\nkey_format: debezium", "5: debezium is only read; write `key_format: json`"),
        ("subject: orders", "4: a subject is for `format: avro`"),
        ("format: text", "4: a result is not text; add `value: output`"),
        ("format: avro", "4: say what is written as avro: add `value: output`"),
        ("key_format: json", "4: `key_format` needs `key`"),
        ("key: order.id", "4: a result has no order.id; write output.order.id, or add"),
        ("headers: {a: {path: id}}", "4: a result has no id; write output.id"),
        ("value: output\nstatuses: [completed, failed]", "5: a failed run has no output"),
        ("headers: {a: [1]}", "4: headers.a: expected text, or `{path: a.b}`"),
        ("headers: {a: {path: $.x}}", "4: headers.a: '$.x' is not a dot path"),
        ("format: avr\nsubject: s", "4: format: should be"),
    ],
)
def test_check_says_what_to_write(tmp_path, fields, problem):
    write_files(tmp_path, FILES | connector("c", fields))
    with pytest.raises(UsageError) as refusal:
        Sandbox(tmp_path)
    [line] = str(refusal.value).splitlines()[1:]
    assert line.startswith(f"connectors/c.yaml:{problem}")


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ("event_id: input._kafka.headers.ce_id", "write '_kafka.headers.ce_id'"),
        ("event_id: [id, \"_kafka.headers['ce-id']\"]", "write '_kafka.headers.ce-id'"),
        ('event_id: input["order"].id', "write 'order.id'"),
        ("event_id: _kafka.header.ce_id", "did you mean 'headers'"),
        ("event_id: [_kafka.headers.ce-id, _kafka.key.id, input, output.id]", None),
        ("key: output.id\nvalue: output", "write 'id'"),
        ("headers: {a: {path: output.id}}\nvalue: output", "write 'id'"),
        ("key: output.lines['a']", "write 'output.lines.a'"),
        ("key: output.id\nheaders: {a: {path: context.a}}", None),
    ],
)
def test_check_warns_of_a_path_that_would_find_nothing(tmp_path, fields, advice):
    mode = "inbound" if fields.startswith("event_id") else "outbound"
    write_files(tmp_path, FILES | connector("c", fields, mode))
    warnings = load_project(tmp_path).warnings
    found = [str(each.place) for each in warnings if advice and advice in each.cause]
    assert (found, len(warnings)) == ((["connectors/c.yaml:4"], 1) if advice else ([], 0))
