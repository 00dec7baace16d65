"""JSON Schema, against records that confluent-kafka's serializer wrote."""

from decimal import Decimal

import pytest
from formats.registry import Registry
from formats.trips import Trips

from keylane.formats.framing import frame

ORDER = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "id": {"type": "integer"},
        "total": {"oneOf": [{"type": "null"}, {"type": "number"}]},
        "price": {"type": "number", "multipleOf": 0.01},
        "name": {"type": "string", "pattern": "^\\p{Lu}"},
        "tags": {"type": "array", "uniqueItems": True},
        "stock": {"additionalProperties": {"type": "integer"}},
    },
    "required": ["id"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def orders():
    with Registry() as registry:
        registry.register("t-value", ORDER, "JSON")
        yield Trips(registry, "json-schema")


def test_the_json_keeps_its_spelling_both_ways(orders):
    text = b'{"id":9223372036854775807,"total":0.12345678901234567890120,"price":19.99}'
    assert orders.reader.read(frame(1) + text, []) == text
    assert orders.again(frame(1) + text) == frame(1) + text


def test_what_is_not_a_number_is_null(orders):
    assert orders.read(frame(1) + b'{"id": 1, "price": NaN}') == {"id": 1, "price": None}


def test_a_decimal_becomes_a_number_where_the_schema_wants_one(orders):
    output = {"id": Decimal(1), "total": Decimal("1.00000000000000000001"), "name": "Émile"}
    assert orders.write(output)[5:].decode() == (
        '{"id":1,"total":1.00000000000000000001,"name":"Émile"}'
    )


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({}, "`id` is missing"),
        ({"id": True}, "`id` breaks the schema's `type`"),
        ({"id": "private"}, "`id` breaks the schema's `type`"),
        ({"id": 1, "other": "private"}, "`other` is not in the schema"),
        ({"id": 1, "price": 19.995}, "`price` breaks the schema's `multipleOf`"),
        ({"id": 1, "name": "private"}, "`name` breaks the schema's `pattern`"),
        ({"id": 1, "tags": [{"a": 1}, "1", 1, {"a": 1.0}]}, "`tags` breaks the schema's `unique"),
        ({"id": 1, "stock": {"private": 0.5}}, "`stock.*` breaks"),
    ],
)
def test_a_value_that_breaks_its_schema_is_refused_by_its_path_both_ways(orders, value, cause):
    assert cause in orders.unfit(value)
    assert cause in orders.unreadable(frame(1) + str(value).replace("'", '"').lower().encode())


@pytest.mark.parametrize("body", [b"", b'{"id": 1', b'{"id": 1} x', b"[" * 100_000, b'"\xff"'])
def test_bad_bytes_are_refused(orders, body):
    assert "json-schema, schema 1" in orders.unreadable(frame(1) + body)


def test_references_are_followed_through_others(registry):
    registry.register("sku", {"type": "string"}, "JSON")
    item = {"properties": {"sku": {"$ref": "sku.json"}}}
    registry.register("item", item, "JSON", [("sku.json", "sku", 1)])
    order = {"title": "Order", "items": {"$ref": "item.json"}}
    data = registry.json_schema("t", order, [{"sku": "a"}], references=[("item.json", "item", 1)])
    trips = Trips(registry, "json-schema")
    assert trips.read(data) == registry.read_json_schema(trips.again(data)) == [{"sku": "a"}]
    assert "`0.sku` breaks" in trips.unfit([{"sku": 1}])
    based = order | {"$id": "urn:shop:order"}, order | {"$id": f"{registry.url}/a/order.json"}
    for schema in based:
        start = frame(registry.register("based", schema, "JSON", [("item.json", "item", 1)]))
        assert "`0.sku` breaks" in trips.unreadable(start + b'[{"sku": 1}]')


def test_an_address_in_a_schema_is_never_fetched(registry):
    start = frame(registry.register("t-value", {"$ref": f"{registry.url}/elsewhere"}, "JSON"))
    assert "is not in the registry" in Trips(registry, "json-schema").unreadable(start + b"1")
    assert registry.requests == ["GET /schemas/ids/1"]


def test_a_short_record_cannot_take_exponential_time(registry):
    twice = {"anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 2}
    data = frame(registry.register("t-value", twice, "JSON")) + b"[" * 40 + b"1" + b"]" * 40
    assert "takes too long" in Trips(registry, "json-schema").unreadable(data)
