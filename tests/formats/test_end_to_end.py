"""Each format in and out through one real node, with records that other clients write and read."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from formats.protos import Inner, Order
from formats.registry import Registry
from support.provider import Provider, says
from support.system import System
from support.waiting import wait_until

from keylane.formats.framing import frame
from keylane.operations.erasure.finding import find_person
from keylane.store.database import connect

JAVA = Path(__file__).parent / "java"
TOTAL = Decimal("12345678901234567890.123456780")
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 9}
MOMENT = {"type": "long", "logicalType": "timestamp-micros"}
JSON_ORDER = {"type": "object", "properties": {"order_id": {"type": "integer"}}}
TOOLS = '''
    from datetime import datetime, timedelta
    from decimal import Context, Decimal
    from enum import Enum

    from pydantic import BaseModel

    class Order(BaseModel):
        total: Decimal
        at: datetime

    def echo(payload):
        """Give back what the producer wrote."""
        del payload["_kafka"]
        return payload.get("message", payload)

    def double(payload: Order):
        """Twice the total, due a day later."""
        return {"total": Context(99).multiply(payload.total, 2), "at": payload.at + timedelta(1)}

    def typed(payload):
        """Values whose JSON does not say what they are."""
        return {"state": Enum("State", "PAID NEW").NEW, "blob": b"hi", "note": "abcd"}
'''
MIDDLEWARE = """
    def after(response, context):
        return response | {"note": "seen"}
"""
# For each pair of topics: the agent's key, and the fields of the connectors in and out.
WAYS = {
    "json": ("order_id", {}, {}),
    "avro": ("order_id", {"format": "avro"}, {"format": "avro"}),
    "protobuf": ("order_id", {"format": "protobuf"}, {"format": "protobuf"}),
    "inner": ("noteText", {"format": "protobuf"}, {"format": "protobuf", "message": "Inner"}),
    "json-schema": ("order_id", {"format": "json-schema"}, {"format": "json-schema"}),
    "text": ("message", {"format": "text"}, {"format": "text"}),
    "bytes": ("_kafka.key", {"format": "bytes", "key_format": "avro"}, {"format": "bytes"}),
    "java": (
        "id",
        {"format": "avro"},
        {"format": "avro", "subject": "java", "key": "id", "key_format": "avro"},
    ),
    "unread": ("id", {}, {}),  # Avro is a dead letter here
    "double": ("total", {"format": "avro", "when": "input.total > 100"}, {"format": "avro"}),
    "typed": ("id", {}, {"format": "avro", "key": "state", "key_format": "avro"}),
    "amended": ("id", {}, {"format": "avro", "key": "state", "key_format": "avro"}),
}
TOOL_NAMES = {"double": "shop.double", "typed": "shop.typed", "amended": "shop.typed"}
ECHO = {"type": "tool", "tool_name": "shop.echo"}
TALK = {"model": "scripted/m", "system_prompt": "Help"}
PEOPLE = {
    "by-key": ECHO | {"concurrency": {"key": "id"}},
    "by-subject": ECHO | {"subject": "id"},
    "by-session": TALK | {"session": {"key": "input.id"}},
}


def record(**fields):
    listed = [{"name": name, "type": each} for name, each in fields.items()]
    return {"type": "record", "name": "Order", "fields": listed}


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    with Registry() as registry, Provider() as provider, System(services, folder) as shop:
        provider.script("m", [says("Hello.")] * 4)
        shop.env |= registry.variables | provider.env | {"KEYLANE_PARTITIONS": "1"}
        shop.registry, shop.sources, shop.targets = registry, {}, {}
        files = {"tools/shop.py": TOOLS, "middleware/amended.py": MIDDLEWARE}
        for name, (key, inbound, outbound) in WAYS.items():
            source = shop.sources[name] = shop.topic(f"{name}-in", 1)
            target = shop.targets[name] = shop.topic(f"{name}-out", 1)
            tool = TOOL_NAMES.get(name, "shop.echo")
            agent = {"name": name, "description": "d", "type": "tool", "tool_name": tool}
            files[f"agents/{name}.yaml"] = json.dumps(agent | {"concurrency": {"key": key}})
            for mode, topic, fields in [
                ("inbound", source, inbound),
                ("outbound", target, outbound | {"value": "output"}),
            ]:
                spec = {"mode": mode, "config": {"topic": topic}, "agents": [name], **fields}
                files[f"connectors/{name}-{mode}.yaml"] = json.dumps(spec)
        shop.people = shop.topic("people", 1)
        for name, fields in PEOPLE.items():
            files[f"agents/{name}.yaml"] = json.dumps({"name": name, "description": "d", **fields})
        people = {"mode": "inbound", "config": {"topic": shop.people}, "format": "avro"}
        files["connectors/people.yaml"] = json.dumps(people | {"agents": [*PEOPLE]})
        shop.write(files)
        node = shop.start()
        yield shop
        assert not node.own_tracebacks


def through(shop, name, *values, **options):
    """The one record that comes out, and the result behind it."""
    shop.produce(shop.sources[name], values, **options)
    [message] = shop.messages(shop.targets[name], 1)
    [result] = wait_until(lambda: [each for each in shop.results() if each["agent_name"] == name])
    return message, result


def test_json(shop):
    message, result = through(shop, "json", {"order_id": 42})
    assert (json.loads(message.value()), result["key"]) == ({"order_id": 42}, "42")


def test_avro_with_its_guid_in_a_header_and_a_decimal_for_its_key(shop):
    schema, headers = record(order_id=MONEY, total=MONEY), []
    order = {"order_id": Decimal(42), "total": TOTAL}
    shop.registry.register(f"{shop.targets['avro']}-value", record(order_id="long", total=MONEY))
    data = shop.registry.avro(shop.sources["avro"], schema, order, headers=headers)
    message, result = through(shop, "avro", data, headers=headers)
    assert (result["output"]["total"], result["key"]) == (str(TOTAL), "42")
    assert shop.registry.read_avro(message.value()) == order
    assert "__value_schema_id" not in dict(message.headers() or ())


def test_protobuf(shop):
    total = {"value": (-1990).to_bytes(2, signed=True), "precision": 4, "scale": 2}
    order = Order(order_id=42, items=[{"price": {"amount": total}}], discount=0)
    shop.registry.protobuf(shop.targets["protobuf"], order)  # registers the subject
    data = shop.registry.protobuf(shop.sources["protobuf"], order)
    message, result = through(shop, "protobuf", data)
    assert result["output"]["items"] == [{"sku": "", "price": {"amount": "-19.90"}}]
    assert (shop.registry.read_protobuf(message.value(), Order), result["key"]) == (order, "42")


def test_protobuf_that_is_not_its_schemas_first_message(shop):
    data = shop.registry.protobuf(shop.targets["inner"], Inner(noteText="a"))
    assert through(shop, "inner", data)[0].value() == data


def test_json_schema(shop):
    shop.registry.register(f"{shop.targets['json-schema']}-value", JSON_ORDER, "JSON")
    data = shop.registry.json_schema(shop.sources["json-schema"], JSON_ORDER, {"order_id": 42})
    message, result = through(shop, "json-schema", data)
    assert shop.registry.read_json_schema(message.value()) == {"order_id": 42}
    assert result["key"] == "42"


def test_text(shop):
    message, result = through(shop, "text", b"42")
    assert (message.value(), result["key"]) == (b"42", "42")


def test_bytes_under_a_key_in_avro(shop):
    key = shop.registry.avro(shop.sources["bytes"], "long", 42, key=True)
    message, result = through(shop, "bytes", b"\xff\0", key=key)
    assert (message.key(), message.value(), result["key"]) == (key, b"\xff\0", "42")


def test_what_java_wrote_comes_out_byte_for_byte(shop):
    schema = json.loads((JAVA / "order.avsc").read_text())
    data = frame(shop.registry.register("java", schema))
    data += bytes.fromhex((JAVA / "order.hex").read_text())
    shop.registry.register(f"{shop.targets['java']}-key", "long")
    message, _ = through(shop, "java", data)
    assert (shop.registry.read_avro(message.key()), message.value()) == (2**63 - 1, data)


def test_a_decimal_passes_a_condition_and_a_model_with_every_digit(shop):
    schema, at = record(total=MONEY, at=MOMENT), datetime(2025, 1, 30, 9, 30, 0, 1, UTC)
    shop.registry.register(f"{shop.targets['double']}-value", schema)
    records = [
        shop.registry.avro(shop.sources["double"], schema, {"total": total, "at": at})
        for total in (Decimal(99), TOTAL)
    ]
    message, _ = through(shop, "double", *records)
    assert shop.registry.read_avro(message.value()) == {
        "total": Decimal("24691357802469135780.246913560"),
        "at": at.replace(day=31),
    }
    assert shop.messages("dead-letters") == []


@pytest.mark.parametrize(("name", "note"), [("typed", "abcd"), ("amended", "seen")])
def test_a_tools_types_reach_the_writer_also_through_middleware(shop, name, note):
    state = {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}
    schema = record(state=state, blob=["string", "bytes"], note="string")
    shop.registry.register(f"{shop.targets[name]}-value", schema)
    shop.registry.register(f"{shop.targets[name]}-key", state)
    message, result = through(shop, name, {"id": 1})
    assert result["output"] == {"state": 2, "blob": "aGk=", "note": note}
    assert shop.registry.read_avro(message.value()) == {"state": "NEW", "blob": b"hi", "note": note}
    assert shop.registry.read_avro(message.key()) == "NEW"
    assert not message.headers()


def test_a_decimal_id_is_one_session_and_one_person_with_the_number_but_text_is_text(shop):
    ids = [(MONEY, Decimal(42)), ("long", 42), (MONEY, Decimal(7)), ("string", "42.00")]
    values = [
        shop.registry.avro(f"person-{n}", record(id=kind), {"id": id})
        for n, (kind, id) in enumerate(ids)
    ]
    shop.produce(shop.people, values)
    shop.produce(shop.sources["unread"], values[:1])
    wait_until(lambda: sum(each["agent_name"] in PEOPLE for each in shop.results()) == 12)

    with connect(shop.settings) as db:

        def found(value):
            people = find_person(shop.settings, db, value, PEOPLE).found
            return {each.naming.agent: (len(each.runs), len(each.lives)) for each in people}

        assert found("42") == {"by-key": (2, 0), "by-subject": (2, 0), "by-session": (2, 1)}
        shop.messages("dead-letters", 1)
        assert len(find_person(shop.settings, db, "42", ["unread"]).found[0].letters) == 1
        alone = {"by-key": (1, 0), "by-subject": (1, 0), "by-session": (1, 1)}
        assert found("42.00") == alone
        assert found("7") == found("7.000000000") == alone  # the latter as its payload has it
