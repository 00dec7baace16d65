"""One order id is one key, in every format, from the value and from the record's key."""

from decimal import Decimal
from uuid import UUID

import pytest
from formats.protos import Order
from formats.trips import Trips

from keylane.formats.framing import frame
from keylane.lanes.keys import DotPath
from keylane.messages.events import Origin
from keylane.project.fields.connectors import ConnectorSpec
from keylane.router.decoding import Decoding, Record
from keylane.router.outbound_records import Draft, Shape

ID = UUID("123e4567-e89b-12d3-a456-426614174000")


def decimal(scale):
    return {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": scale}


def holding(**fields):
    listed = [{"name": name, "type": each} for name, each in fields.items()]
    return {"type": "record", "name": "Order", "fields": listed}


def payload(registry, value=b"{}", key=None, **fields):
    spec = ConnectorSpec(name="a", mode="inbound", config={"topic": "t"}, agents=["a"], **fields)
    record = Record(value, Origin("t", 0, 0, None, key), [])
    return Decoding(registry.settings(), None, spec).payload(record, 10_000)


def keys_of(registry, format, data, path=""):
    """With the data as the value, and as the key."""
    return {
        payload(registry, data, format=format).key_at(DotPath(path or "message")),
        payload(registry, key=data, key_format=format).key_at(
            DotPath(f"_kafka.key.{path}".rstrip("."))
        ),
    }


def test_a_number(registry):
    def avro(kind, value):
        return "avro", registry.avro("t", holding(id=kind), {"id": value}), "id"

    padded = Order(total={"value": (4200).to_bytes(2), "scale": 2})
    for format, data, *path in [
        ("json", b"42"),
        ("json", b'{"id": 42.0}', "id"),
        ("text", b"42"),
        ("json-schema", registry.json_schema("j", {}, {"id": 42}), "id"),
        ("avro", registry.avro("t", "long", 42)),
        avro("long", 42),
        avro("string", "42"),
        avro("double", 42.0),
        avro(decimal(0), Decimal(42)),
        avro(["null", decimal(10)], Decimal(42)),
        ("protobuf", registry.protobuf("p", Order(order_id=42)), "order_id"),
        ("protobuf", registry.protobuf("p", padded), "total"),
    ]:
        assert keys_of(registry, format, data, *path) == {"42"}, data


def test_a_uuid(registry):
    packed = {"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"}
    for format, data in [
        ("text", str(ID).encode()),
        ("avro", registry.avro("t", {"type": "string", "logicalType": "uuid"}, ID)),
        ("avro", frame(registry.register("t-value", packed)) + ID.bytes),
    ]:
        assert keys_of(registry, format, data) == {str(ID)}


def test_a_decimal_keeps_its_scale_in_the_payload_and_text_that_looks_like_one_is_text(registry):
    schema = holding(price=decimal(2), version="string", zero=decimal(2))
    data = registry.avro(
        "t", schema, {"price": Decimal("10.5"), "version": "10.50", "zero": Decimal()}
    )
    read = payload(registry, data, format="avro")
    assert read.value["price"] == read.value["version"] == "10.50"
    assert [read.key_at(DotPath(name)) for name in ("price", "version", "zero")] == [
        *("10.5", "10.50", "0")
    ]


@pytest.mark.parametrize("kind", ["long", "string"])
def test_a_key_is_written_alike_from_its_number_and_its_text(registry, kind):
    data = registry.avro("t", kind, 42 if kind == "long" else "42", key=True)
    keys = Trips(registry, "avro", "t-key", is_key=True)
    assert keys.write(42) == keys.write("42") == data


def test_an_outbound_key_is_the_lane_of_the_record_that_is_written(registry):
    id = {"type": "record", "name": "Id", "fields": holding(n=decimal(2), v="string")["fields"]}
    registry.register("t-value", holding(id=id))

    def keys(path, format):
        fields = {"value": "output", "key": path, "format": format, "config": {"topic": "t"}}
        spec = ConnectorSpec(name="a", mode="outbound", agents=["a"], **fields)
        outputs = [b'{"id":{"n":"%b","v":"1.10"}}' % n for n in (b"40.00", b"40", b"4E+1")]
        made = Shape(registry.settings(), spec, None).records([Draft(None, o, {}) for o in outputs])
        for key, value, _ in made:
            assert key.decode() == payload(registry, value, format=format).key_at(DotPath(path))
        return {each.key for each in made}

    assert keys("id.n", "avro") == {b"40"}
    assert keys("id", "avro") == {b'{"n":"40","v":"1.10"}'}
    assert keys("id.v", "avro") == keys("id.v", "json") == {b"1.10"}
