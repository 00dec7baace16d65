"""Protobuf, against records that confluent-kafka's serializer wrote."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from formats.protos import Everything, Inner, Old, Order
from formats.registry import PROTO_TEXT
from formats.trips import Trips
from hypothesis import given
from hypothesis import strategies as st

from keylane.formats.choice import writer_for
from keylane.formats.codec import BadRecord, Unavailable

LONG_DECIMAL = {"value": (12345678901234567890123456789).to_bytes(12), "precision": 29, "scale": 9}


@pytest.fixture(scope="module")
def everything(shared):
    return Trips(shared, "protobuf")


@pytest.fixture(scope="module")
def orders(shared):
    return Trips(shared, "protobuf", "orders-value")


def test_fields_keep_their_names_and_zero_values_and_those_with_presence_are_null(shared, orders):
    assert orders.read(shared.protobuf("orders", Order())) == {
        "order_id": 0,
        "state": "NEW",
        "items": [],
        **dict.fromkeys(("placed_at", "total", "card", "account", "discount")),
    }
    read = orders.read(shared.protobuf("orders", Order(discount=0, account=0, state=9)))
    assert (read["discount"], read["account"], read["card"], read["state"]) == (0, 0, None, 9)


def test_imports_of_imports_are_followed_and_what_was_read_is_written_again(shared, orders):
    items = [{"sku": "é", "price": {"amount": LONG_DECIMAL}}]
    order = Order(order_id=2**63 - 1, state=1, items=items, placed_at={"seconds": 1, "nanos": 5})
    data = shared.protobuf("orders", order)
    read = orders.read(data)
    assert read["order_id"] == 2**63 - 1
    assert read["items"] == [{"sku": "é", "price": {"amount": "12345678901234567890.123456789"}}]
    assert (read["state"], read["placed_at"]) == ("PAID", "1970-01-01T00:00:01.000000005Z")
    assert orders.again(data) == data


def test_a_record_names_its_message_by_indexes_in_its_bytes_or_its_header(shared, orders):
    assert orders.read(shared.protobuf("inner", Inner(noteText="a"))) == {"noteText": "a"}
    headers = []
    data = shared.protobuf("inner", Inner(noteText="b"), headers=headers)
    assert orders.read(data, headers) == {"noteText": "b"}


def test_a_writer_may_be_told_which_message_to_write(shared):
    def write(message):
        writer = writer_for(shared.settings(), "protobuf", "orders-value", message=message)
        return writer.write(b'{"noteText": "a"}')

    theirs = shared.protobuf("inner", Inner(noteText="a"))
    assert write("Inner") == write("shop.Outer.Inner") == theirs
    with pytest.raises(Unavailable, match=r"one of its schema's: shop\.Order, shop\.Outer, "):
        write("Invoice")


@pytest.mark.parametrize(
    ("name", "given_value", "read"),
    [
        ("a_uint64", 2**64 - 1, 2**64 - 1),
        ("a_float", 0.1, 0.1),
        ("a_bytes", b"\xff\0", "/wA="),
        ("by_number", {-5: {"sku": "a"}}, {"-5": {"sku": "a", "price": None}}),
        ("by_flag", {True: "yes"}, {"true": "yes"}),
        ("extra", {"a": [1, 0.5, None, {"b": False}, ""]}, {"a": [1, 0.5, None, {"b": False}, ""]}),
        ("count", {"value": 0}, 0),
        ("took", {"seconds": -90, "nanos": -500_000_000}, "-PT90.5S"),
        ("took", {}, "PT0S"),
        ("at", {"seconds": -1, "nanos": 1000}, "1969-12-31T23:59:59.000001Z"),
        ("at", {"seconds": 2**62}, {"seconds": 2**62, "nanos": 0}),
        ("day", {"year": 2025, "month": 1, "day": 31}, "2025-01-31"),
        ("day", {"month": 2, "day": 29}, {"year": 0, "month": 2, "day": 29}),
        ("time", {"hours": 9, "minutes": 30}, "09:30:00.000"),
        ("amount", {"value": b"\xf8\x3a", "precision": 4, "scale": 2}, "-19.90"),
        ("any", {"type_url": "a/b.C", "value": b"\1"}, {"type_url": "a/b.C", "value": "AQ=="}),
    ],
)
def test_the_mapping_both_ways(shared, everything, name, given_value, read):
    message = Everything(**{name: given_value})
    data = shared.protobuf("t", message)
    assert json.dumps(everything.read(data)[name]) == json.dumps(read)
    assert shared.read_protobuf(everything.again(data), Everything) == message


def test_what_is_not_a_number_is_null(shared, everything):
    data = shared.protobuf("t", Everything(a_double=float("nan"), a_float=float("-inf")))
    assert (everything.read(data)["a_double"], everything.read(data)["a_float"]) == (None, None)


def test_what_a_run_returns_fits(shared, everything):
    output = {
        "amount": Decimal("1E+3"),
        "at": datetime(2025, 1, 31, 9, 30, 0, 123456, UTC),
        "day": date(2025, 1, 31),
        "time": time(9, 30),
        "took": timedelta(days=1, milliseconds=5),
        "a_bytes": b"\xff",
    }
    read = everything.read(everything.write(output))
    assert [read[name] for name in output] == [
        *("1000", "2025-01-31T09:30:00.123456Z", "2025-01-31", "09:30:00.000"),
        *("PT86400.005S", "/w=="),
    ]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("private", "the value must be an object, and is text"),
        ({"orderId": 1}, "`orderId` is not in the schema"),
        ({"private@example.com": 1}, "has a field that is not in the schema"),
        ({"order_id": 2**63}, "`order_id` is out of range"),
        ({"order_id": True}, "`order_id` must be a number, and is a boolean"),
        ({"order_id": 1.5}, "`order_id` must be a whole number"),
        ({"order_id": None}, "`order_id` must be a number, and is null"),
        ({"state": "private"}, "`state` is no value of its enum"),
        ({"items": [{}, {"price": {"amount": "private"}}]}, "`items.1.price.amount` must be a num"),
        ({"card": "private", "account": 1}, "`account` is in one `oneof` with `card`"),
        ({"placed_at": datetime(2025, 1, 1)}, "`placed_at` must have a time zone"),
        ({"total": "1e999999999"}, "`total` has more than 2,000 digits"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_its_path(orders, value, cause):
    assert cause in orders.unfit(value)


def test_proto2_has_required_fields_and_no_default_is_made_up(registry):
    old, data = Trips(registry, "protobuf"), registry.protobuf("t", Old(id=1))
    assert old.read(data) == {"id": 1, "size": None}
    assert "`id` is missing" in old.unfit({"size": 1})
    assert "lacks a required field" in old.unreadable(data[:-2])


def test_bad_and_hostile_bytes_are_refused(shared, everything):
    data = shared.protobuf("t", Everything(a_string="private"))
    start, deep = data[:6], b""
    for _ in range(2000):
        deep = b"\xa2\x01" + bytes((len(deep) & 127 | 128, len(deep) >> 7)) + deep
    for bad in (data[:-1], data + b"\xff", start + b"\x52\xff\xff\xff\xff\x07", start + deep):
        assert "does not follow its schema" in everything.unreadable(bad)
    assert "which message" in everything.unreadable(data[:5])
    assert "which message" in everything.unreadable(data[:5] + b"\xff" * 100_000)
    assert "not in its schema" in everything.unreadable(data[:5] + b"\x02\x08")
    assert "1,000,000 values" in everything.unreadable(start + b"\xaa\x01\x00" * 50_000)
    huge = shared.protobuf("t", Everything(amount={"value": b"\1", "scale": -(2**31)}))
    assert "2,000 digits" in everything.unreadable(huge)


def test_a_value_that_is_too_deep_for_protobuf_is_refused(everything):
    value = {}
    for _ in range(90):
        value = {"a": value}
    assert "too deep" in everything.unfit({"extra": value})


def test_a_registry_that_gives_only_text_makes_no_dead_letter(registry):
    data = registry.protobuf("t", Old(id=1))
    registry.answer = 200, json.dumps({"schemaType": "PROTOBUF", "schema": PROTO_TEXT}).encode()
    with pytest.raises(Unavailable, match="format=serialized"):
        Trips(registry, "protobuf").read(data)


FIELDS = {
    "a_double": st.floats(allow_nan=False, allow_infinity=False).filter(bool),
    "a_float": st.floats(allow_nan=False, allow_infinity=False, width=32).filter(bool),
    "a_sint64": st.integers(-(2**63), 2**63 - 1),
    "a_fixed64": st.integers(0, 2**64 - 1),
    "a_string": st.text(),
    "a_bytes": st.binary(),
    **dict.fromkeys(
        ("at", "took"),
        st.fixed_dictionaries(
            {"seconds": st.integers(-(2**63), 2**63 - 1), "nanos": st.integers(-(2**31), 2**31 - 1)}
        ),
    ),
}


@given(st.fixed_dictionaries({}, optional=FIELDS))
def test_any_message_is_written_again_as_it_was(shared, everything, fields):
    message = Everything(**fields, children=[fields])
    data = everything.write({})[:6] + message.SerializeToString()
    assert Everything.FromString(everything.again(data)[6:]) == message


@given(st.binary(max_size=30))
def test_any_bytes_are_json_or_a_bad_record(everything, body):
    try:
        assert isinstance(everything.read(everything.write({})[:5] + body), dict)
    except BadRecord as refusal:
        assert "protobuf, schema" in str(refusal)
