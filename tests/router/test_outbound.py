"""Outbound connectors that shape their records, on one real node."""

import json
import uuid
from collections import Counter
from decimal import Decimal

import pytest
from formats import protos
from formats.registry import Registry
from support.delivery import SIZE, call, configure
from support.system import System
from support.waiting import wait_until

from keylane.streams.output import key_hash

TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
TOOLS = """
    from decimal import Decimal

    def give(payload):
        if payload.get("fail"):
            raise ValueError("no stock")
        if "size" in payload:
            return {"id": "large", "text": "x" * payload["size"]}
        if "total" in payload:
            return {"id": payload["id"], "total": Decimal(payload["total"])}
        return payload["out"]
"""
CODEC = """
    import os

    def write(value, headers):
        if os.path.exists(value.get("away_while", "")):
            raise ConnectionError("the key server is away")
        headers["content-type"] = "text/csv"
        nonce = os.urandom(8).hex()  # as encryption has
        return f"{value['id']},{nonce},{os.urandom(value.get('padding', 0)).hex()}"
"""
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2}


def schema(id_type="long"):
    fields = [{"name": "id", "type": id_type}, {"name": "total", "type": MONEY}]
    return {"type": "record", "name": "Invoice", "fields": fields}


def agent(name, **more):
    spec = {"name": name, "description": "d", "type": "tool", "tool_name": "shop.give", **more}
    return {f"agents/{name}.yaml": json.dumps(spec)}


def connector(name, topic, *agents, mode="outbound", **more):
    spec = {"mode": mode, "config": {"topic": topic}, "agents": agents, **more}
    return {f"connectors/{name}.yaml": json.dumps(spec)}


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    with Registry() as registry, System(services, tmp_path_factory.mktemp("out")) as shop:
        shop.env |= registry.variables
        shop.registry = registry
        shop.source, shop.bare = shop.topic("in", 1), shop.topic("bare", 3, {SIZE: "2000000"})
        shop.avro, shop.csv = shop.topic("avro", 1), shop.topic("csv", 1, {SIZE: "10000"})
        shop.keys, shop.copied = shop.topic("keys", 1), shop.topic("copied", 1)
        shop.compacted = shop.topic("compacted", 1, {"cleanup.policy": "compact"})
        headers = {"version": 2, "final": True, "tenant": {"path": "to.tenant"}}
        shop.write(
            {"tools/shop.py": TOOLS, "codecs/csv.py": CODEC}
            | agent("bare")
            | agent("avro", concurrency={"key": "customer"})
            | agent("csv")
            | agent("copied")
            | connector("in", shop.source, "bare", mode="inbound")
            | connector("keys", shop.keys, "copied", mode="inbound")
            | connector("copied", shop.copied, "copied", value="output")
            | connector("compacted", shop.compacted, "copied", value="output")
            | connector("copied-failures", shop.copied, "copied", statuses=["failed"])
            | connector("bare", shop.bare, "bare", value="output", key="id", headers=headers)
            | connector("failures", shop.bare, "bare", statuses=["failed"])
            | connector(
                "avro",
                shop.avro,
                "avro",
                value="output",
                format="avro",
                key="id",
                key_format="avro",
            )
            | connector("csv", shop.csv, "csv", value="output", key="id", encode="csv.write")
        )
        shop.node = shop.start()
        yield shop
        assert not shop.node.own_tracebacks


def run(shop, agent, payload):
    status, ended = call(shop, "POST", f"/agents/{agent}/events?wait=60", payload)
    assert status == 200, ended
    return ended["run_id"]


def under(shop, topic, key):
    return [each for each in shop.messages(topic) if each.key() == key]


def one_under(shop, topic, key):
    [message] = wait_until(lambda: under(shop, topic, key), f"a record under {key}")
    return message


def letter_of(shop, run_id):
    def letters():
        return [
            it for it in call(shop, "GET", "/dead-letters")[1]["items"] if it["run_id"] == run_id
        ]

    [letter] = wait_until(letters)
    return letter


def replay(shop, letter):
    _, answer = call(shop, "POST", f"/dead-letters/{letter['letter_id']}/replay")
    [outcome] = answer["outcomes"]
    return outcome


def test_the_bare_output_goes_out_under_its_key_with_its_headers(shop):
    output = {"id": 2**70, "to": {"tenant": "nörd"}, "price": 0.1}
    shop.produce(shop.source, [{"out": output}], key="inbound")
    message = one_under(shop, shop.bare, str(2**70).encode())
    assert json.loads(message.value()) == output
    headers = {name: text.decode() for name, text in message.headers()}
    assert headers == {"version": "2", "final": "true", "tenant": "nörd"}
    assert message.partition() == key_hash(message.key()) % 3


def test_another_connector_copies_failures_to_the_same_topic(shop):
    shop.produce(shop.source, [{"fail": True}], key="failing")
    message = one_under(shop, shop.bare, b"failing")
    assert "no stock" in json.loads(message.value())["error"]
    assert not message.headers()


def test_a_copied_key_keeps_its_schema_and_a_missing_one_is_made_up_only_if_needed(shop):
    named = [("__key_schema_id", b"\1" + b"\xff" * 16)]
    shop.produce(shop.keys, [{"out": 1}, {"fail": True}], key=b"\x54", headers=named)
    copies = shop.messages(shop.copied, 2)
    assert [(each.key(), each.headers()) for each in copies] == [(b"\x54", named)] * 2

    shop.produce(shop.keys, [{"out": 2}, {"out": 3}], headers=named)
    failed = run(shop, "copied", {"fail": True})
    keyless = shop.messages(shop.copied, 5)[2:]
    assert Counter(each.key() for each in keyless) == {None: 2, failed.encode(): 1}
    assert not any(each.headers() for each in keyless)
    shop.messages(shop.compacted, 3)
    later = run(shop, "copied", {"out": 4})
    keys = [each.key() for each in shop.messages(shop.compacted, 4)]
    assert (len({*keys}), keys[-1]) == (4, later.encode())


def test_a_result_carries_its_trace_on_whatever_its_connector(shop):
    trace = {"traceparent": TRACE.encode(), "tracestate": b"a=b"}
    results = [
        {"agent_name": "bare", "status": "failed"},
        {"agent_name": "bare", "status": "completed", "output": {"id": "traced"}},
    ]
    shop.produce("results", results, key="traced", headers=trace)
    wait_until(lambda: len(under(shop, shop.bare, b"traced")) == 2)
    for message in under(shop, shop.bare, b"traced"):
        assert trace.items() <= dict(message.headers()).items()


def test_no_output_writes_nothing_and_no_key_is_a_dead_letter(shop):
    run(shop, "bare", {"out": None})
    letter = letter_of(shop, run(shop, "bare", {"out": {"name": "keyless"}}))
    assert letter["reason"] == "the output has nothing at id, the connector's `key`"
    assert letter["connector"] == "bare"
    run(shop, "bare", {"out": {"id": "later"}})
    assert "tenant" not in dict(one_under(shop, shop.bare, b"later").headers())
    count = "keylane_outbound_results_total"
    wait_until(lambda: shop.node.metrics().value(count, topic=shop.bare, outcome="no_output") == 1)
    values = [each.value() for each in shop.messages(shop.bare)]
    assert not [each for each in values if each in (None, b"null") or b"keyless" in each]


def test_a_large_output_is_written_whole_and_not_as_its_reference(shop):
    run(shop, "bare", {"size": 1_000_000})
    assert len(json.loads(one_under(shop, shop.bare, b"large").value())["text"]) == 1_000_000


def test_avro_waits_for_its_subject_and_a_misfit_replays_under_the_next_schema(shop):
    registry, total = shop.registry, "12345678901234567890123.45"
    run(shop, "avro", {"id": 2**62, "total": total})
    wait_until(lambda: f"has no subject {shop.avro}-key" in shop.node.log)
    run(shop, "bare", {"out": {"id": "meanwhile"}})
    one_under(shop, shop.bare, b"meanwhile")
    assert shop.node.get("/readyz")[0] == 200
    registry.register(f"{shop.avro}-key", "string")
    registry.register(f"{shop.avro}-value", schema())
    [message] = shop.messages(shop.avro, 1)
    assert registry.read_avro(message.key()) == str(2**62)
    assert registry.read_avro(message.value()) == {"id": 2**62, "total": Decimal(total)}

    misfit = run(shop, "avro", {"customer": "C-7", "id": "A-7", "total": "1.50"})
    first = letter_of(shop, misfit)
    found = shop.json("search", "C-7")
    assert [it["letter_id"] for it in found if it["kind"] == "dead_letter"] == [first["letter_id"]]
    assert "cannot be written as avro" in first["reason"] and "A-7" not in first["reason"]
    run(shop, "avro", {"id": 8, "total": "2"})
    shop.messages(shop.avro, 2)
    outcome, second = replay(shop, first), letter_of(shop, misfit)
    assert (outcome["became"], outcome["letter_id"]) == ("dead_letter", second["letter_id"])
    assert [second[name] for name in ("topic", "offset")] == [first["topic"], first["offset"]]

    registry.register(f"{shop.avro}-value", schema(["long", "string"]))
    [replayed] = shop.json("dead-letters", "replay", second["letter_id"], directory=shop.folder)
    assert (replayed["run_ids"], replayed["outcomes"][0]["became"]) == ([misfit], "delivered")
    assert call(shop, "POST", f"/dead-letters/{second['letter_id']}/replay")[0] == 409
    written = [registry.read_avro(each.value()) for each in shop.messages(shop.avro, 3)]
    assert [each["id"] for each in written] == [2**62, 8, "A-7"]


@pytest.mark.outage
def test_a_codec_whose_bytes_vary_has_only_its_oversized_record_set_aside(shop):
    large = run(shop, "csv", {"out": {"id": "long", "padding": 20_000}})
    run(shop, "csv", {"out": {"id": "short"}})
    message = one_under(shop, shop.csv, b"short")
    assert message.value().startswith(b"short,")
    assert dict(message.headers())["content-type"] == b"text/csv"
    letter = letter_of(shop, large)
    assert "too large" in letter["reason"]
    configure(shop, shop.csv, SIZE, 100_000)
    assert replay(shop, letter)["became"] == "delivered"
    assert len(one_under(shop, shop.csv, b"long").value()) > 40_000


@pytest.mark.outage
def test_a_codec_whose_service_is_away_makes_its_topic_wait(shop):
    (flag := shop.folder / "away").touch()
    run(shop, "csv", {"out": {"id": "patient", "away_while": str(flag)}})
    wait_until(lambda: "the key server is away" in shop.node.log)
    assert not under(shop, shop.csv, b"patient")
    flag.unlink()
    one_under(shop, shop.csv, b"patient")


@pytest.mark.outage
def test_an_erased_persons_letter_is_gone(shop):
    shop.registry.register(f"{shop.avro}-key", "string")
    shop.registry.register(f"{shop.avro}-value", schema(["long", "string"]))
    letter = letter_of(shop, run(shop, "avro", {"customer": "ann", "out": {"id": 1}}))
    done = shop.cli("erase", "--key", "ann", "--yes")
    assert done.returncode == 0, done.stderr
    assert call(shop, "GET", f"/dead-letters/{letter['letter_id']}")[0] == 404
    assert call(shop, "POST", f"/dead-letters/{letter['letter_id']}/replay")[0] == 404


def test_a_files_reference_stays_one_and_a_missing_artifact_is_a_dead_letter(shop):
    reference = {"$artifact": 1, "run_id": "a" * 32, "sha256": "b" * 64, "size": 10**6}
    ended = {"agent_name": "bare", "status": "completed"}
    shop.produce("results", [ended | {"output": {"id": "file", "pdf": reference}}], key="f")
    assert json.loads(one_under(shop, shop.bare, b"file").value())["pdf"] == reference
    result = json.dumps(ended | {"output": reference}, separators=(",", ":")).encode()
    shop.produce("results", [result], key="lost")
    letter = one_under(shop, "dead-letters", b"lost")
    assert b"cannot read the output's artifact" in dict(letter.headers())["keylane-reason"]


def results(agent, ids):
    return [
        {
            "run_id": uuid.uuid4().hex,
            "agent_name": agent,
            "status": "completed",
            "output": {"id": n},
        }
        for n in ids
    ]


def test_each_other_format_is_read_back_by_another_client(system):
    outputs = {
        "protobuf": {"order_id": 2**62, "state": "PAID"},
        "json-schema": {"order_id": 2**62},
        "text": "Grüße",
        "bytes": "AP8=",
    }
    topics = {format: system.topic(format, 1) for format in outputs}
    for format, topic in topics.items():
        subject = {"subject": "orders-value"} if format == "protobuf" else {}
        own = connector(format, topic, format, value="output", format=format, **subject)
        system.write({"tools/shop.py": TOOLS} | agent(format) | own)
    with Registry() as registry:
        order = protos.message("Order")
        registry.protobuf("orders", order())
        registry.register(f"{topics['json-schema']}-value", {"required": ["order_id"]}, "JSON")
        system.start("router", env=registry.variables)
        ended = [{"agent_name": n, "status": "completed", "output": o} for n, o in outputs.items()]
        system.produce("results", ended, key="k")
        data = {format: system.messages(topic, 1)[0].value() for format, topic in topics.items()}
        assert registry.read_protobuf(data["protobuf"], order) == order(**outputs["protobuf"])
        assert registry.read_json_schema(data["json-schema"]) == outputs["json-schema"]
    assert (data["text"].decode(), data["bytes"]) == ("Grüße", b"\x00\xff")


@pytest.mark.outage
def test_each_output_and_each_replay_is_written_once_across_kills_and_a_rename(system):
    topic = system.topic("out")
    codec = """
        import os, time

        def write(value, headers):
            time.sleep(0.005)
            if value["id"] % 2 and not os.environ.get("MENDED"):
                raise ValueError
            return f"{value['id']},{os.urandom(4).hex()}"
    """
    files = {"tools/shop.py": TOOLS, "codecs/a.py": codec}
    system.write(
        files | agent("old") | connector("c", topic, "old", value="output", encode="a.write")
    )
    node = system.start("router")
    system.produce("results", results("old", range(900)), key=lambda result: result["run_id"])
    for count in (20, 200):
        system.messages(topic, count)
        node.kill()
        node = system.start("router")
    system.messages(topic, 450)
    system.messages("dead-letters", 450)
    node.kill()

    (system.directory / "agents/old.yaml").unlink()
    system.write(agent("new", renamed_from=["old"]))
    system.write(connector("c", topic, "new", value="output", encode="a.write", key="id"))
    done = system.cli("dead-letters", "replay", "--all", env={"KEYLANE_DATABASE_URL": None})
    assert done.returncode == 0, done.stderr
    for count in (460, 650, 900):
        node = system.start("router", env={"MENDED": "1"})
        system.messages(topic, count)
        node.kill()
    system.start("router", env={"MENDED": "1"})
    system.produce("results", results("new", [900]), key="last")
    wait_until(lambda: b"900" in [each.key() for each in system.messages(topic)])
    written = [(int(each.value().split(b",")[0]), each.key()) for each in system.messages(topic)]
    assert Counter(number for number, _ in written) == Counter(range(901))
    assert all(key == b"%d" % number for number, key in written if number % 2)
    assert len(system.messages("dead-letters")) == 450


@pytest.mark.outage
def test_a_replay_follows_the_connector_of_today(system):
    topic = system.topic("out", 1, {SIZE: "1000"})
    system.write({"tools/shop.py": TOOLS} | agent("aa") | connector("c", topic, "aa"))
    node = system.start()
    [result] = results("aa", ["small"])
    system.produce("results", [result | {"context": {"a": uuid.uuid4().hex * 9000}}], key="k")
    [letter] = wait_until(lambda: system.json("dead-letters", "list"))
    node.stop()

    (system.directory / "connectors/c.yaml").unlink()
    node = system.start()
    assert "no connector writes to" in system.cli("dead-letters", "replay", "--all").stdout
    node.stop()

    system.write(connector("c", topic, "aa", value="output"))
    system.start()
    [replayed] = system.json("dead-letters", "replay", letter["letter_id"])
    assert replayed["outcomes"][0]["became"] == "delivered"
    assert system.read(topic, 1) == [{"id": "small"}]
