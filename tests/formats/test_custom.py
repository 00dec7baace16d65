"""The project's own codecs: how they are found, and what their process makes of each outcome."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.system import write_files
from support.waiting import wait_until

from keylane.errors import UsageError
from keylane.formats import custom, custom_call
from keylane.formats.codec import BadRecord, Unavailable
from keylane.formats.custom import Decoder, Encoder
from keylane.lanes.keys import DotPath
from keylane.lanes.payloads import BadEvent
from keylane.messages.events import Origin
from keylane.project.conditions import Condition
from keylane.project.loader import load_project
from keylane.router.decoding import Decoding, Record
from keylane.worker.outline import outline_of

AGENT = {"agents/aa.yaml": "{name: aa, description: d, model: x/y}"}
WIRE = """
    import asyncio, codecs, ctypes, dataclasses, datetime, decimal, os, sys, time, urllib.request

    import pydantic

    from tools.names import SHOP
    from . import helper

    @dataclasses.dataclass
    class Line:
        price: decimal.Decimal

    class Order(pydantic.BaseModel):
        id: int
        day: datetime.date

    async def later():
        await asyncio.sleep(0)
        return id(asyncio.get_running_loop())

    def refuse(value):
        raise ValueError("the magic byte is wrong")

    def read(value, headers):
        return eval(value)

    async def read_async(value, headers):
        return await later()

    def write(value, headers):
        return eval(value["do"])
"""


def connector(mode, more):
    return {"connectors/c.yaml": f"mode: {mode}\nconfig: {{topic: t}}\nagents: [aa]\n{more}"}


def load(folder, files):
    write_files(folder, AGENT | files)
    return load_project(folder)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {
        "codecs/__init__.py": "",
        "codecs/wire.py": WIRE,
        "codecs/helper.py": "UNIT = 'kg'",
        "tools/names.py": "SHOP = 'north'",
    }
    return load(
        tmp_path_factory.mktemp("codecs"), files | connector("inbound", "decode: wire.read")
    )


@pytest.fixture(scope="module")
def decoder(project):
    decoder = Decoder(outline_of(project).project(), "wire.read")
    yield decoder
    decoder.close()


def read(decoder, *expressions):
    answers = decoder.read_many([(each.encode(), []) for each in expressions])
    return [json.loads(each) if isinstance(each, bytes) else each for each in answers]


def test_it_runs_in_another_process_with_its_imports_and_headers_as_text(decoder):
    pid, names = read(decoder, "os.getpid()", "[SHOP, helper.UNIT, codecs.encode('a', 'rot13')]")
    assert pid != os.getpid()
    assert names == ["north", "kg", "n"]
    headers = [("a", b"old"), ("a", "é".encode()), ("b", b"\xff"), ("c", None)]
    assert json.loads(decoder.read(b"headers", headers)) == {
        "a": "é",
        "b": "base64:/w==",
        "c": None,
    }


def test_typed_values_become_json_with_every_digit(decoder):
    assert read(
        decoder,
        "Line(decimal.Decimal('12345678901234567890.10'))",
        "Order(id=2**64 + 1, day='2026-03-01')",
        "datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC)",
        "b'{\"already\": 1}'",
        "float('nan')",
    ) == [
        {"price": "12345678901234567890.10"},
        {"id": 2**64 + 1, "day": "2026-03-01"},
        "2026-03-01T00:00:00Z",
        {"already": 1},
        None,
    ]


def test_a_decimal_is_as_a_format_gives_it_for_conditions_and_keys(project):
    [connector] = project.connectors
    decoding = Decoding(SimpleNamespace(hash_seed=0), project, connector.spec)

    def payload(expression):
        return decoding.payload(Record(expression.encode(), Origin("t", 0, 0, None, None), []), 999)

    for holder in ("dict(price={})", "Line({})", "pydantic.RootModel[Line](Line({}))"):
        for given, text, key in [
            ("0.00000001", "0.00000001", "0.00000001"),
            ("-0.00000000", "0.00000000", "0"),
            ("1E+3", "1000", "1000"),
            ("42.00", "42.00", "42"),
        ]:
            found = payload(holder.format(f"decimal.Decimal('{given}')"))
            assert (found.value["price"], found.key_at(DotPath("price"))) == (text, key)
            assert Condition("input.price >= 0").holds(input=found.value)
    mixed = payload("['42.00', '1E+3', 0.1, {1: decimal.Decimal('1.0')}]")
    assert mixed.key_at(DotPath("message")) == '["42.00","1E+3",0.1,{"1":"1"}]'
    with pytest.raises(BadEvent, match="a decimal of more than 2,000 digits"):
        payload("decimal.Decimal('1E+999999')")


def test_an_async_codec_keeps_its_loop(project):
    first, second = (custom_call.decode(project.code, "wire.read_async", b"", {}) for _ in "12")
    assert first == second


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("int('4111-1111')", "the codec wire.read raised ValueError at codecs/wire.py:"),
        ("{}['4111-1111']", "raised KeyError at codecs/wire.py:"),
        ("sys.exit('4111-1111')", "raised SystemExit"),
        ("refuse('4111-1111')", ": the magic byte is wrong"),
        ("None", "returned None. Return the event"),
        ("{'4111-1111': object()}", "returned a dict that cannot be made into JSON"),
    ],
)
def test_a_fault_is_that_records_alone_and_quotes_nothing(decoder, expression, reason):
    before, fault, after = read(decoder, "1", expression, "2")
    assert (before, type(fault), after) == (1, BadRecord, 2)
    assert reason in str(fault) and "4111" not in str(fault)


def test_a_crash_or_a_hang_costs_one_record(decoder, monkeypatch):
    monkeypatch.setattr(custom, "CALL_SECONDS", 2)
    one, crash, two, hang, three = read(
        decoder, "1", "ctypes.string_at(0)", "2", "time.sleep(600)", "3"
    )
    assert (one, two, three) == (1, 2, 3)
    assert type(crash) is BadRecord and "was ended by SIGSEGV" in str(crash)
    assert type(hang) is BadRecord and "gave no answer in 2 s" in str(hang)


def test_a_process_that_is_killed_from_outside_costs_none(decoder):
    [pid] = read(decoder, "os.getpid()")
    os.kill(pid, signal.SIGKILL)
    [successor] = read(decoder, "os.getpid()")
    assert type(successor) is int and successor != pid
    decoder.close()
    wait_until(lambda: not os.path.exists(f"/proc/{successor}"))


def test_a_service_that_is_away_means_later(project, tmp_path):
    absent = str(tmp_path / "registry")
    write_files(
        tmp_path,
        {
            "codecs/a.py": f"""
                import socket, urllib.error, httpx

                def f(value, headers):
                    if value == b"timeout":
                        raise TimeoutError
                    if value == b"httpx":
                        httpx.Client(transport=httpx.HTTPTransport(uds={absent!r})).get("http://x")
                    try:
                        raise ConnectionRefusedError
                    except OSError as error:
                        raise urllib.error.URLError(error)
            """
        },
    )
    code = load(tmp_path, {}).code
    for value in (b"timeout", b"httpx", b"urllib"):
        with pytest.raises(Unavailable, match=r"the codec a\.f raised \w+ at codecs/a\.py:"):
            custom_call.decode(code, "a.f", value, {})


def test_nothing_is_tried_behind_a_record_that_must_wait(decoder):
    answers = read(decoder, "1", "exec('raise ConnectionError')", "sys.exit()")
    assert [type(each) for each in answers] == [int, Unavailable, Unavailable]
    assert read(decoder, "2") == [2]


def test_a_codec_that_does_not_import_blames_no_record(tmp_path):
    project = load(tmp_path, {"codecs/a.py": "raise OSError('no key file')"})
    with pytest.raises(Unavailable, match=r"codecs/a\.py:1: OSError: no key file"):
        Decoder(project, "a.f").read(b"1", [])


def test_an_encoder_gives_bytes_and_may_change_the_headers(project):
    expressions = [
        "headers.update(kind='csv') or str(value['n'])",
        "bytearray(b'x')",
        "None",
        "{}",
        "headers.update(n=1) or b''",
    ]
    values = [json.dumps({"do": each, "n": 10**30}).encode() for each in expressions]
    encoder = Encoder(project, "wire.write")
    text, data, *faults = encoder.write_many([(value, {"a": "b"}) for value in values])
    encoder.close()
    assert text == (str(10**30).encode(), {"a": "b", "kind": "csv"})
    assert data == (b"x", {"a": "b"})
    assert [str(each).removeprefix("the codec wire.write ") for each in faults] == [
        "returned None, and must return bytes",
        "returned a dict, and must return bytes",
        "set a header that is not text",
    ]


def test_generated_files_import_each_other_and_a_codec_may_have_a_librarys_name(tmp_path):
    files = {
        "codecs/acme/money_pb2.py": "NAME = 'money'",
        "codecs/common_pb2.py": "NAME = 'common'",
        "codecs/order_pb2.py": "import common_pb2\nfrom acme import money_pb2",
        "codecs/yaml.py": """
            import yaml
            import order_pb2
            from . import order_pb2 as same

            def f(value, headers):
                return [yaml.safe_load(value), order_pb2.common_pb2.NAME, same.money_pb2.NAME]
        """,
    }
    code = load(tmp_path, files | connector("inbound", "decode: yaml.f")).code
    assert custom_call.decode(code, "yaml.f", b"a: 1", {}) == b'[{"a":1},"common","money"]'


def test_a_protobuf_message_is_mapped_as_its_format_would(tmp_path):
    codec = """
        from google.protobuf.type_pb2 import EnumValue

        def f(value, headers):
            return EnumValue.FromString(value)
    """
    code = load(tmp_path, {"codecs/a.py": codec}).code
    event = custom_call.decode(code, "a.f", b"\n\x01x", {})
    assert json.loads(event) == {"name": "x", "number": 0, "options": []}


def test_check_works_from_inside_a_project_whose_codecs_are_a_package(project):
    command = [sys.executable, "-m", "keylane", "check", "."]
    env = os.environ | {"PYTHONPATH": str(project.directory)}
    done = subprocess.run(command, cwd=project.directory, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("code", "field", "problem"),
    [
        ("", "decode: b.f", "connectors/c.yaml:4: there is no codecs/b.py for 'b.f'; did you mean"),
        ("def g(v, h): ...", "decode: a.f", "c.yaml:4: codecs/a.py has no function 'f'"),
        ("", "decode: f", "`a.f` names f in codecs/a.py"),
        ("#\ndef f(v): ...", "decode: a.f", "a.py:2: a function for `decode` must take (value, h"),
        ("def f(v): ...", "encode: a.f", "a.py:1: a function for `encode` must take (value, h"),
        ("def f(v, h): yield", "decode: a.f", "a.py:1: a codec must return its result"),
        ("#\n1 / 0", "decode: a.f", "codecs/a.py:2: ZeroDivisionError"),
        ("from codecs import b", "decode: a.f", "write `from . import NAME`"),
        ("from codecs.b import g", "decode: a.f", "write `from . import NAME`"),
        ("import helper", "decode: a.f", "write `from . import helper`"),
        ("def f(v, h): ...", "decode: a.f\nformat: json", "c.yaml:5: `decode` takes the place"),
        ("def f(v, h): ...", "encode: a.f\nformat: json", "c.yaml:5: `encode` takes the place"),
    ],
)
def test_check_names_what_is_wrong_with_a_codec(tmp_path, code, field, problem):
    mode = "inbound" if field.startswith("decode") else "outbound"
    with pytest.raises(UsageError) as refusal:
        load(tmp_path, {"codecs/a.py": code, "codecs/helper.py": ""} | connector(mode, field))
    [line] = str(refusal.value).splitlines()[1:]
    assert problem in line
