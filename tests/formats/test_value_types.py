"""What JSON does not say of an output: no writer guesses it."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum, auto
from hashlib import sha256
from io import BytesIO
from typing import Any, Literal

import fastavro
import msgspec
import pytest
from formats.protos import Everything, Order
from formats.test_avro import MILLIS, MONEY, STATE, array, logical, record, under
from formats.trips import Trips
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, RootModel

from keylane.errors import StepFailed
from keylane.formats.codec import BadRecord
from keylane.journal.value_types import types_of, unpacked
from keylane.journal.values import encode
from keylane.messages.depth import MAX_DEPTH

CHARGE, REFUND = record("pay.Charge", amount="long"), record("pay.Refund", amount="long")
COUNTS = {"type": "map", "values": "long"}
NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)


class Counted(Enum):
    PAID = auto()  # 1, as in the schemas
    NEW = auto()


class Crossed(IntEnum):
    NEW = 1
    PAID = 0
    LOST = 7


class Lower(StrEnum):
    NEW = auto()


class Worded(Enum):
    FRESH = "NEW"
    NEW = "PAID"


class Plain(BaseModel):
    a: bytes


class Encoded(BaseModel):
    a: Base64Bytes


class Configured(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64")
    a: bytes


class Refund(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)
    kind: Literal["pay.Refund"] = Field("pay.Refund", alias="-type")
    amount: int


def field_of(registry, kind):
    return under(registry, record(a=kind))[0]


def test_the_payload_names_its_record_in_a_union_and_is_written_again_as_that(shared):
    trips, start = under(shared, record(a=["null", CHARGE, REFUND, COUNTS]))
    records = [start + body for body in (b"\2\x0a", b"\4\x0a", b"\6\2\2n\x0a\0")]
    assert [trips.read(each)["a"] for each in records] == [
        {"-type": "pay.Charge", "amount": 5},
        {"-type": "pay.Refund", "amount": 5},
        {"n": 5},
    ]
    assert [trips.again(each) for each in records] == records


def test_a_union_with_one_record_does_not_name_it(shared):
    trips, start = under(shared, ["null", "string", REFUND])
    assert trips.read(start + b"\4\x0a") == {"amount": 5}


@pytest.mark.parametrize(
    ("union", "value", "branch"),
    [
        ([CHARGE, REFUND], {"-type": "Refund", "amount": 5}, 1),
        ([CHARGE, REFUND], ("Refund", {"amount": 5}), 1),
        ([CHARGE, REFUND], ("pay.Refund", {"amount": 5}), 1),
        ([CHARGE, REFUND], Refund(amount=5), 1),
        ([CHARGE, record("Note", text="string")], {"text": ""}, 1),
        (["null", REFUND], Refund(amount=5), 1),
        (["null", REFUND], ("Refund", {"amount": 5}), 1),
        ([CHARGE, COUNTS], ("map", {"amount": 5}), 1),
        (["string", "bytes"], b"hi", 1),
        (["string", "bytes"], "hi", 0),
        (["string", "bytes"], ("string", "aGk="), 0),
        (["bytes", "string"], Decimal(1234), 1),
        (["string", MONEY], Decimal("1.10"), 1),
        (["string", MONEY], ("decimal", "1.10"), 1),
        (["string", MONEY], "free", 0),
        (["string", MILLIS], NOON, 1),
        (["string", logical("int", "date")], NOON.date(), 1),
        (["long", "double"], 2.0, 1),
        (["double", "long"], 2, 1),
        (["null", "double"], math.nan, 1),
        (["double", MONEY], Decimal("1.5"), 1),
        ([MONEY, "double"], 1.5, 1),
        (["long", "string"], "5", 1),
        (["null", "long"], Decimal(5), 1),
        (["string", STATE], "NEW", 1),
        (["int", STATE], Crossed.NEW, 1),
        (["null", "int"], Crossed.NEW, 1),
        (["null", array("string")], ["array", "b"], 1),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_value_goes_to_the_branch_of_its_type(shared, union, value, branch):
    assert field_of(shared, union).write({"a": value})[5] == 2 * branch


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ([CHARGE, REFUND], {"amount": 5}, 'name one, as ("pay.Charge", value) or ("pay.Refund", '),
        ([CHARGE, COUNTS], {"amount": 5}, "fits several"),
        ([record("Box", b=[CHARGE, REFUND]), "long"], {"b": {"amount": 5}}, "`a.b` fits several"),
        ([CHARGE, REFUND], {"-type": "private", "amount": 5}, "`a.-type` must be"),
        (CHARGE, Refund(amount=5), "`a.-type` must be pay.Charge"),
        (["string", MONEY], "1.10", '("string", value) or ("decimal", value)'),
        (["string", MILLIS], "2025-01-01T12:00:00.000Z", "fits several"),
        (["string", "bytes"], "aGk=", "fits several"),
        (["string", array("string")], ["string", "b"], "fits several"),
        (["double", MONEY], Decimal("1.105"), "more than 2 decimal places"),
        (["double", MONEY], "1.105", "more than 2 decimal places"),
        (["string", MILLIS], datetime(2025, 1, 1), "must have a time zone"),
        ("string", b"hi", "`a` is bytes"),
        (["null", "string"], b"hi", "`a` is bytes"),
        ("long", b"\xd7m\xf8", "`a` is bytes"),  # "1234" in base64
        (["null", "long"], math.inf, "`a` is NaN or infinite"),
        (STATE, Crossed.LOST, "no symbol"),
        (STATE, Worded.NEW, "name and value are two symbols"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_what_could_be_a_wrong_record_is_refused(shared, kind, value, cause):
    assert cause in field_of(shared, kind).unfit({"a": value})


@pytest.mark.parametrize("member", [Counted.NEW, Crossed.NEW, Lower.NEW, Worded.FRESH])
def test_an_enum_is_written_as_the_symbol_that_it_names(shared, member):
    assert shared.read_avro(field_of(shared, STATE).write({"a": member})) == {"a": "NEW"}
    data = Trips(shared, "protobuf", "orders-value").write({"state": member, "order_id": 1})
    assert shared.read_protobuf(data, Order) == Order(order_id=1, state="NEW")


def test_a_number_is_not_taken_for_a_protobuf_symbol(shared):
    orders = Trips(shared, "protobuf", "orders-value")
    assert "`state` must be its symbol's name" in orders.unfit({"state": 1})
    assert "`state` is no value" in orders.unfit({"state": Crossed.LOST})
    assert orders.read(orders.write({"state": 7}))["state"] == 7


def test_bytes_and_infinities_in_protobuf(shared):
    trips = Trips(shared, "protobuf")
    assert "`a_string` is bytes" in trips.unfit({"a_string": b"hi"})
    assert "Base64Bytes" in trips.unfit({"a_bytes": RootModel[bytes](b"deadbeef")})
    output = {"a_bytes": b"hi", "a_float": -math.inf, "count": Crossed.LOST}
    assert shared.read_protobuf(trips.write(output), Everything) == Everything(
        a_bytes=b"hi", a_float=-math.inf, count={"value": 7}
    )


def test_a_record_that_was_named_may_be_written_as_the_message_of_that_name(shared):
    orders = Trips(shared, "protobuf", "orders-value")
    assert orders.read(orders.write({"-type": "a.Order", "order_id": 1}))["order_id"] == 1
    assert "`-type` must be shop.Order" in orders.unfit({"-type": "a.Refund"})


def test_a_models_bytes_are_written_only_if_its_json_has_them_in_base64(shared):
    blob, text = field_of(shared, "bytes"), field_of(shared, "string")
    assert "Base64Bytes" in blob.unfit(Plain(a=b"deadbeef"))
    assert shared.read_avro(text.write(Plain(a=b"deadbeef"))) == {"a": "deadbeef"}
    for model in (Encoded(a="//8="), Configured(a=b"\xff\xff")):
        assert shared.read_avro(blob.write(model)) == {"a": b"\xff\xff"}
    with pytest.raises(StepFailed, match=r"not UTF-8.*Base64Bytes"):
        encode(Plain(a=b"\xff"), "it")


def test_types_are_found_within_any_container(shared):
    @dataclass
    class Data:
        inner: Any

    class Struct(msgspec.Struct, rename="upper"):
        inner: Any

    class Model(BaseModel):
        model_config = ConfigDict(serialize_by_alias=True)
        states: dict[int, tuple[Counted, ...]] = Field(serialization_alias="inner")

    states = record("C", inner={"type": "map", "values": array(STATE)})
    schema = record(inner=record("B", INNER=array(states)))
    output = Data(Struct([Model(states={7: (Counted.NEW,)})]))
    written = fastavro.schemaless_reader(
        BytesIO(under(shared, schema)[0].write(output)[5:]), schema
    )
    assert written == {"inner": {"INNER": [{"inner": {"7": ["NEW"]}}]}}


def test_too_many_types_to_carry_are_dropped_only_where_no_guess_follows(shared):
    names = [sha256(b"%d" % n).hexdigest() for n in range(2000)]
    prices, _ = under(shared, {"type": "map", "values": MONEY})
    assert len(prices.read(prices.write(dict.fromkeys(names, Decimal(1))))) == 2000
    with pytest.raises(BadRecord, match="too many"):
        under(shared, {"type": "map", "values": "string"})[0].write(dict.fromkeys(names, b"hi"))


def test_the_deepest_value_that_can_be_stored_has_its_types_noted():
    value = b"hi"
    for _ in range(MAX_DEPTH):
        value = {"a": value}
    assert unpacked(types_of(value, encode(value, "it"))).keys() == {"a"}


def test_a_protobuf_message_is_refused_with_what_to_return(shared):
    with pytest.raises(StepFailed, match=r"MessageToDict\(message, preserving_proto_field_name"):
        encode({"order": Order()}, "it")
