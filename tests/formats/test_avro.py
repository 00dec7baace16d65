"""Avro, against records that confluent-kafka, Apache's Python package and Java's library wrote."""

import json
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from uuid import UUID

import avro.io
import avro.schema
import pytest
from formats.trips import Trips
from hypothesis import given
from hypothesis import strategies as st

from keylane.formats.codec import BadRecord
from keylane.formats.framing import frame

JAVA = Path(__file__).parent / "java"
ID = "123e4567-e89b-12d3-a456-426614174000"


def record(name="R", **fields):
    listed = [{"name": key, "type": each} for key, each in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def array(items):
    return {"type": "array", "items": items}


MONEY = logical("bytes", "decimal", precision=6, scale=2)
MILLIS = logical("long", "timestamp-millis")
STATE = {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}
PAIR = {"type": "fixed", "name": "Pair", "size": 2}


def under(registry, schema, references=()):
    """Its trips, and the bytes with which its records begin."""
    subject = f"s{len(registry.subjects)}"
    start = frame(registry.register(subject, schema, references=references))
    return Trips(registry, "avro", subject), start


def by_apache(schema, value):
    out = BytesIO()
    avro.io.DatumWriter(avro.schema.parse(json.dumps(schema))).write(
        value, avro.io.BinaryEncoder(out)
    )
    return out.getvalue()


def test_what_java_wrote_is_read_and_written_again_byte_for_byte(shared):
    trips, start = under(shared, json.loads((JAVA / "order.avsc").read_text()))
    data = start + bytes.fromhex((JAVA / "order.hex").read_text())
    assert trips.read(data) == {
        "id": 2**63 - 1,
        "uuid": ID,
        "packed_uuid": ID,
        "total": "-12345678901234567890.123456780",
        "fee": "-0.50",
        "rate": "0.00000012",
        "weight": 0.1,
        "state": "PAID",
        "blob": "/wA=",
        "day": "1969-12-31",
        "time": "09:30:00.000001",
        "at": "2025-01-31T09:30:00.123Z",
        "at_nanos": "2025-01-31T09:30:00.123456789Z",
        "local": "2025-01-31T09:30:00.123456",
        "term": {"months": 1, "days": 2, "milliseconds": 3},
        "either": [None, 7, "é😀", {"sku": "a"}],
        "labels": {"a": 1.5},
    }
    assert trips.again(data) == data


@pytest.mark.parametrize(
    ("schema", "underlying", "written", "read"),
    [
        (MILLIS, "long", 2**63 - 1, 2**63 - 1),
        (MILLIS, "long", -1, "1969-12-31T23:59:59.999Z"),
        (logical("int", "date"), "int", -(2**31), -(2**31)),
        (logical("int", "time-millis"), "int", 86_400_000, 86_400_000),
        (logical("long", "unheard-of"), "long", 5, 5),
        (logical("string", "date"), "string", "soon", "soon"),
        ("null", "null", None, None),
        (record(), record(), {}, {}),
        ("string", "string", "", ""),
    ],
)
def test_values_at_the_edges(shared, schema, underlying, written, read):
    trips, start = under(shared, schema)
    data = start + by_apache(underlying, written)
    assert trips.read(data) == read
    assert trips.again(data) == data


def test_two_branches_of_a_union_that_hold_the_same_number_are_told_apart(shared):
    trips, start = under(shared, ["null", "int", MILLIS])
    records = [start + bytes((branch, 2)) for branch in (2, 4)]
    assert [trips.read(each) for each in records] == [1, "1970-01-01T00:00:00.001Z"]
    assert [trips.again(each) for each in records] == records


def test_a_schema_of_just_bytes_has_no_length_as_in_confluents_clients(registry):
    data = registry.avro("t", "bytes", b"\xff\0")
    assert Trips(registry, "avro").read(data) == "/wA="
    assert Trips(registry, "avro").again(data) == data


def test_what_is_not_a_number_is_null(shared):
    schema = record(a="double", b="float", c=array("double"))
    data = shared.avro("nan", schema, {"a": float("nan"), "b": float("inf"), "c": [-float("inf")]})
    assert Trips(shared, "avro").read(data) == {"a": None, "b": None, "c": [None]}


def test_each_record_is_read_with_the_schema_that_wrote_it(registry):
    old = registry.avro("t", record(id="int", gone="string"), {"id": 1, "gone": "a"})
    new = registry.avro("t", record(id="long", state=STATE), {"id": 2, "state": "PAID"})
    trips = Trips(registry, "avro")
    assert [trips.read(each) for each in (new, old)] == [
        {"id": 2, "state": "PAID"},
        {"id": 1, "gone": "a"},
    ]


def test_references_are_followed_through_others_to_their_own_version(registry):
    registry.register("money", record("a.Money", amount=MONEY))
    money = ("a.Money", "money", 1)
    registry.register("item", record("a.Item", price="Money"), references=[money])
    registry.register("money", record("a.Money", cents="int"))
    order = record("b.Order", items=array("a.Item"), tip=["null", "a.Money"])
    value = {"items": [{"price": {"amount": Decimal("1.50")}}], "tip": {"amount": Decimal(2)}}
    data = registry.avro("t", order, value, references=[("a.Item", "item", 1), money])
    trips = Trips(registry, "avro")
    assert trips.read(data) == {"items": [{"price": {"amount": "1.50"}}], "tip": {"amount": "2.00"}}
    assert trips.write(value) == data
    events, _ = under(registry, ["a.Item", "a.Money"], [("a.Item", "item", 1), money])
    assert events.read(events.write({"amount": 1})) == {"-type": "a.Money", "amount": "1.00"}


def test_what_a_run_returns_fits_and_a_field_with_a_default_may_be_left_out(shared):
    schema = record(
        total=MONEY,
        price=MONEY,
        at=MILLIS,
        day=logical("int", "date"),
        time=logical("long", "time-micros"),
        id=logical("string", "uuid"),
        blob="bytes",
        count="int",
    )
    schema["fields"] += [
        {"name": "note", "type": ["null", "string"], "default": None},
        {"name": "fee", "type": [MONEY, "string"], "default": "\u00ff"},
        {"name": "box", "type": record("Box", sizes=array("float")), "default": {"sizes": [1]}},
    ]
    at = datetime(2025, 1, 31, 9, 30, 0, 123000, timezone(timedelta(hours=-3, minutes=-30)))
    output = {"total": Decimal("19.9"), "at": at, "day": date(2025, 1, 31), "time": time(9, 30)}
    output |= {"id": UUID(ID), "blob": b"\xff", "count": Decimal(3)}
    finer = {"price": 0.1, "at": at + timedelta(microseconds=999)}
    assert shared.read_avro(under(shared, schema)[0].write(output | finer)) == output | {
        "price": Decimal("0.10"),
        "note": None,
        "fee": Decimal("-0.01"),
        "box": {"sizes": [1.0]},
    }


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("int", 2**31, "`a` is out of range for 32 bits"),
        ("long", True, "`a` must be a number, and is a boolean"),
        ("long", 1.5, "`a` must be a whole number"),
        ("boolean", 1, "`a` must be a boolean"),
        ("string", 1, "`a` must be text"),
        ("string", None, "`a` must be text, and is null"),
        ("double", 2**53 + 1, "`a` cannot be held exactly"),
        ("double", Decimal("0.12345678901234567891"), "`a` cannot be held exactly"),
        ("float", 2**24 + 1, "`a` cannot be held exactly"),
        ("float", 1e39, "`a` is out of range"),
        ("bytes", "private!", "`a` must be base64"),
        (PAIR, b"abc", "`a` must have 2 bytes"),
        (STATE, "private", "`a` is no symbol"),
        (MONEY, Decimal("1.005"), "`a` has more than 2 decimal places"),
        (MONEY, 10_000, "`a` has more than 4 digits before its point"),
        (MONEY, Decimal("NaN"), "`a` must be a finite number"),
        (PAIR | {"logicalType": "decimal", "precision": 9}, 2**15, "`a` is out of range"),
        (MILLIS, datetime(2025, 1, 1), "`a` must have a time zone"),
        (MILLIS, "2025-02-30T00:00:00Z", "`a` must be a date and time"),
        (logical("long", "timestamp-nanos"), datetime(9000, 1, 1, tzinfo=UTC), "out of range"),
        (logical("long", "local-timestamp-millis"), "2025-01-01T00:00Z", "must have no time zone"),
        (logical("int", "date"), datetime(2025, 1, 1, 9), "`a` must be a date"),
        (logical("string", "uuid"), "private", "`a` must be a UUID"),
        (["int", "boolean"], "private", "`a` fits no type of its union"),
        (["null", record("B", b="int")], {}, "`a.b` is missing"),
        (array(record("B")), [{}, {"c": "private"}], "`a.1.c` is not in the schema"),
        ({"type": "map", "values": "int"}, {"private": "private"}, "`a.*` must be a number"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_its_path(shared, kind, value, cause):
    assert cause in under(shared, record(a=kind))[0].unfit({"a": value})


HUGE = by_apache("long", 2**62)


@pytest.mark.parametrize(
    ("schema", "body", "cause"),
    [
        ("string", b"\x0epriv", "cut short"),
        ("long", b"", "cut short"),
        ("string", b"\x02aprivate", "left over"),
        ("string", b"\x02\xff", "does not follow"),
        ("string", HUGE, "cut short"),
        ("string", b"\x01", "does not follow"),
        ("long", b"\xff" * 100_000 + b"\0", "does not follow"),
        (STATE, b"\x04", "does not follow"),
        (STATE, b"\x01", "does not follow"),
        (["null", "int"], b"\x01\x02", "does not follow"),
        (array("int"), b"\x80\x01", "cut short"),
        ("int", HUGE, "does not follow"),
        ("boolean", b"\x02", "does not follow"),
        (array("null"), HUGE, "1,000,000 values"),
        (array(record(a=record("B"))), HUGE, "1,000,000 values"),
        (record(next=["null", "R"]), b"\x02" * 500_000 + b"\0", "nested more than 100 deep"),
        (record(next="R"), b"", "nested more than 100 deep"),
        (record(a=MONEY), by_apache("bytes", b"\1" * 500_000), "2,000 digits"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_bad_and_hostile_bytes_are_refused(shared, schema, body, cause):
    trips, start = under(shared, schema)
    reason = trips.unreadable(start + body)
    assert cause in reason and "priv" not in reason


LONGS = st.integers(-(2**63), 2**63 - 1)
INTS = st.integers(-(2**31), 2**31 - 1)
# Each field's type, the type under it, and values of that.
KINDS = {
    "long": ("long", "long", LONGS),
    "double": ("double", "double", st.floats(allow_nan=False, allow_infinity=False)),
    "float": ("float", "float", st.floats(allow_nan=False, allow_infinity=False, width=32)),
    "blob": ("bytes", "bytes", st.binary()),
    "at": (MILLIS, "long", LONGS | st.integers(-(10**14), 10**15)),
    "nanos": (logical("long", "local-timestamp-nanos"), "long", LONGS),
    "day": (logical("int", "date"), "int", INTS),
    "time": (logical("int", "time-millis"), "int", INTS),
    "money": (
        logical("fixed", "decimal", name="F", size=16, precision=39, scale=20),
        {"type": "fixed", "name": "F", "size": 16},
        st.binary(min_size=16, max_size=16),
    ),
    "any": (
        *[array(["null", "boolean", "long", "string", {"type": "map", "values": "int"}])] * 2,
        st.lists(st.none() | LONGS | st.text() | st.dictionaries(st.text(), INTS), max_size=3),
    ),
}


@pytest.fixture(scope="module")
def of_every_kind(shared):
    return under(shared, record(**{name: kind[0] for name, kind in KINDS.items()}))


@given(st.fixed_dictionaries({name: kind[2] for name, kind in KINDS.items()}), st.data())
def test_any_record_is_written_again_as_it_was_and_no_part_of_it_is_a_record(
    of_every_kind, value, data
):
    trips, start = of_every_kind
    body = by_apache(record(**{name: kind[1] for name, kind in KINDS.items()}), value)
    assert trips.again(start + body) == start + body
    trips.unreadable(start + body[: data.draw(st.integers(0, len(body) - 1))])
    trips.unreadable(start + body + data.draw(st.binary(min_size=1)))


@pytest.fixture(scope="module")
def tree(shared):
    return under(shared, record(a=["null", "R", "string", STATE, MONEY], b=array("R")))


@given(st.lists(st.integers(0, 9) | st.integers(0, 255), max_size=12).map(bytes))
def test_any_bytes_are_json_or_a_bad_record(tree, body):
    trips, start = tree
    try:
        assert trips.read(start + body).keys() == {"a", "b"}
    except BadRecord as refusal:
        assert "avro, schema" in str(refusal)
