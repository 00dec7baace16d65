"""`format: debezium`, on records that Debezium wrote. `make test-debezium` runs Debezium itself."""

import gzip
import json
from base64 import b64decode, b64encode
from decimal import Decimal
from pathlib import Path

import pytest
from confluent_kafka.admin import NewTopic
from debezium import shop
from debezium.recipe import ECHO, changes_by_key, follower, recipe, results_of
from debezium.write_samples import SAMPLES
from formats.registry import Registry
from hypothesis import given
from hypothesis import strategies as st
from support.system import System, write_files
from support.waiting import wait_until

from keylane.formats import debezium
from keylane.formats.choice import reader_for
from keylane.formats.codec import BadRecord, Unavailable
from keylane.project.fields.change_events import RECIPE
from keylane.project.loader import load_project
from keylane.settings import settings_from

RECORDED = json.loads(gzip.decompress(SAMPLES.read_bytes()))
TOPICS = {
    name: [tuple(part and b64decode(part) for part in pair) for pair in pairs]
    for name, pairs in RECORDED["topics"].items()
}
FORMS = ("wrapped", "bare", "avro")
FLAT_ID = ["__source_lsn", "__op", "id", "_kafka.key"]
NO_REGISTRY = settings_from({}, Path())
DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal"}


@pytest.fixture(scope="module")
def registry():
    with Registry() as registry:
        registry.schemas += RECORDED["schemas"]
        yield registry


@pytest.fixture
def events(registry):
    reader = reader_for(registry.settings(), "debezium")
    return lambda form: [json.loads(reader.read(value, [])) for _, value in TOPICS[form] if value]


def read(value, is_key=False):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return json.loads(reader_for(NO_REGISTRY, "debezium", is_key).read(data, []))


def column(schema, value):
    struct = {"type": "struct", "fields": [schema | {"field": "c"}]}
    return read({"schema": struct, "payload": {"c": value}})["c"]


def test_every_form_has_one_shape(events):
    def shape(event):
        return list(event), list(event["source"]), list(event["row"] or ()), shop.summary(event)

    wrapped, bare, avro = ([shape(event) for event in events(form)] for form in FORMS)
    assert wrapped == bare == avro
    assert [each[-1] for each in avro] == shop.SNAPSHOT + shop.CHANGES


@pytest.mark.parametrize("form", ["wrapped", "avro", "numeric"])
def test_a_schema_gives_each_column_its_type(events, form):
    first = events(form)[0]
    assert first["after"] == first["row"] == shop.typed_row(form)


@pytest.mark.parametrize("form", ["connect_wrapped", "connect_avro"])
def test_connects_own_times_are_avros(events, form):
    assert events(form)[0]["row"] == shop.typed_row(form) | {
        "opens": "09:30:00.000",
        "packed": "2024-02-29T12:34:56.789Z",
        "sealed": "1969-12-31T23:59:59.700Z",
    }


def test_without_a_schema_nothing_is_guessed(events):
    row = events("schemaless")[0]["row"]
    assert (row["total"], row["rate"]) == ("AY7pD/bDc+DuTj8K0g==", {"scale": 10, "value": "hQ=="})
    assert (row["due"], row["packed"], row["volume"]) == (19782, 1709210096789012, "NaN")
    assert row["status"] == "new"  # the column is null: Connect has put its default there


def test_without_a_schema_the_manuals_settings_give_text(events):
    row = events("bare")[0]["row"]
    assert (row["total"], row["rate"]) == (shop.TYPED_ROW["total"], shop.TYPED_ROW["rate"])
    assert (row["due"], row["packed"]) == ("2024-02-29Z", "2024-02-29T12:34:56.789012Z")


@pytest.mark.parametrize("form", FORMS)
def test_a_flattened_record_is_its_row(events, form):
    record = events(f"flat_{form}")[0]
    assert (record.pop("__op"), record.pop("__deleted")) == ("r", "false")
    assert record.pop("__source_lsn") > 0
    assert record == events(form)[0]["row"]


@pytest.mark.parametrize("form", FORMS)
def test_a_heartbeat_has_only_its_time(events, form):
    assert [list(each) for each in events(f"heartbeat_{form}")] == [["ts_ms"]]


@pytest.mark.parametrize("form", FORMS)
def test_a_key_of_one_column_is_its_value(registry, events, form):
    reader = reader_for(registry.settings(), "debezium", is_key=True)
    keys = [key and json.loads(reader.read(key, [])) for key, value in TOPICS[form] if value]
    assert keys == [number for _, number, _ in shop.SNAPSHOT + shop.CHANGES]


def test_a_key_of_several_columns_is_an_object():
    key = {"shop": "a", "id": 1}
    assert read(key, True) == read({"schema": {"type": "struct"}, "payload": key}, True) == key


@pytest.mark.parametrize(
    "row",
    [
        {"schema": "public", "payload": "boxes"},
        {"schema": "public", "payload": None},
        {"schema": None, "payload": "boxes"},
        {"schema": {"name": "a"}, "payload": {"b": 1}},
        {"id": 1, "schema": {"type": "struct"}, "payload": {"b": 1}},
        {"op": "c", "source": "web", "after": "noon"},
    ],
)
def test_a_rows_columns_may_have_any_names(row):
    assert read(row) == read({"schema": {"type": "struct"}, "payload": row}) == row


@pytest.mark.parametrize("schema", [None, {"type": "struct", "optional": True}])
def test_an_empty_envelope_is_a_tombstone(schema):
    assert read({"schema": schema, "payload": None}) is None


def test_numbers_keep_their_digits():
    text = b'{"a":0.1234567890123456789012345678901234567890,"b":123456789012345678901234567890}'
    assert reader_for(NO_REGISTRY, "debezium").read(text, []) == text


@given(unscaled=st.integers(-(10**60), 10**60), scale=st.integers(-5, 40))
def test_a_decimal_keeps_every_digit(unscaled, scale):
    data = b64encode(unscaled.to_bytes(32, signed=True)).decode()
    variable = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"}
    text = column(DECIMAL | {"parameters": {"scale": str(scale)}}, data)
    assert text == column(variable, {"scale": scale, "value": data})
    assert text == f"{Decimal(f'{unscaled}e{-scale}'):f}"


def test_a_time_that_no_text_can_show_stays_a_number():
    infinity = 2**63 - 1
    assert (
        column({"type": "int64", "name": "io.debezium.time.MicroTimestamp"}, infinity) == infinity
    )


def test_a_maps_entries_have_their_types():
    day = {"type": "int32", "name": "io.debezium.time.Date"}
    by_name = {"type": "map", "keys": {"type": "string"}, "values": day}
    assert column(by_name, {"a": 1}) == {"a": "1970-01-02"}
    assert column(by_name | {"keys": day}, [[0, 1]]) == [
        {"key": "1970-01-01", "value": "1970-01-02"}
    ]


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        (DECIMAL | {"parameters": {"scale": "2"}}, "secret!", "`c` must be base64 text"),
        (DECIMAL, "AA==", "`c` is a decimal with no scale"),
        (DECIMAL | {"parameters": {"scale": "999999999"}}, "AQ==", "more than 2,000 digits"),
        ({"type": 5}, 1, "its `schema` is not one of Kafka Connect's"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(schema, value, cause):
    with pytest.raises(BadRecord, match=cause):
        column(schema, value)


def test_only_avro_needs_the_registry_and_the_extra(registry, monkeypatch):
    (_, avro), (_, wrapped) = TOPICS["avro"][0], TOPICS["wrapped"][0]
    with pytest.raises(BadRecord, match="KEYLANE_SCHEMA_REGISTRY_URL is not set"):
        read(avro)
    reader = reader_for(registry.settings(), "debezium")
    assert reader.ready(wrapped, []) and not reader.ready(avro, [])
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="HTTP 503"):
        patch.setattr(registry, "answer", (503, b"{}"))
        reader.read(avro, [])
    assert reader.read(avro, []) and reader.ready(avro, [])
    monkeypatch.setattr(debezium, "missing_extra", lambda format: f"install keylane[{format}]")
    with pytest.raises(Unavailable, match=r"keylane\[avro\]"):
        reader_for(registry.settings(), "debezium").read(avro, [])


def warnings(folder, key="row.id", **fields):
    write_files(folder, ECHO | follower("ship", "orders", key, **fields))
    return [str(each) for each in load_project(folder).warnings]


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"format": "json", "event_id": "source.lsn"}, RECIPE),
        ({"event_id": ["source.lsn"]}, RECIPE),
        ({"event_id": ["source.lsn", "source.txId", "op"]}, RECIPE),
        ({"format": "json", "event_id": "payload.source.lsn"}, RECIPE),
        ({"event_id": "__source_lsn"}, "add `_kafka.key`"),
    ],
)
def test_check_warns_of_an_id_that_rows_share(tmp_path, fields, remedy):
    [warning] = warnings(tmp_path, **fields)
    assert warning.startswith("connectors/ship.yaml:")
    assert "skips some of them as duplicates" in warning and remedy in warning
    assert "the same concurrency key" in warning


def test_check_warns_of_an_id_that_needs_the_format(tmp_path):
    [warning] = warnings(tmp_path, format="json", event_id=["source.lsn", "row.id"])
    assert "gives no id" in warning and "set `format: debezium`, without which" in warning


@pytest.mark.parametrize("when", [None, "input.op in ['c', 'd']", "input.row.total > 5"])
def test_check_warns_of_a_key_that_a_delete_lacks(tmp_path, when):
    [warning] = warnings(tmp_path, "after.id", when=when)
    assert "give ship the key 'row.id'" in warning


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"format": "json", "event_id": ["source.lsn", "after.id"]},
        {"event_id": FLAT_ID},
        {"key": "after.id", "when": "input.op in ['c', 'u']"},
        {"key": "after.id", "when": "input.op not in ['d']"},
    ],
)
def test_check_accepts_what_is_safe(tmp_path, fields):
    assert warnings(tmp_path, **fields) == []


def test_the_warning_gives_the_manuals_recipe():
    assert f"[{', '.join(recipe()['event_id'])}]" == RECIPE


@pytest.fixture(scope="module")
def running(services, registry, tmp_path_factory):
    """One node. Each agent follows the manual's recipe, on the topic of its own name."""
    variables = registry.variables | {"KEYLANE_PARTITIONS": "3"}
    with System(services, tmp_path_factory.mktemp("debezium"), variables) as system:
        fewer = NewTopic(system.settings.topic("results"), 2)  # as an administrator may make it
        system.admin.create_topics([fewer])[fewer.topic].result()
        agents = {form: {} for form in FORMS} | {
            "customers": {"key": "row.customer_id"},
            "keyless": {"key": "order.id"},
            "enveloped": {"key": "after.id", "when": "input.op in ['c', 'u']"},
            "everything": {"key": "_kafka.key", "when": None},
            "decimal": {"key": "_kafka.key"},
            "ordered": {},
            "switched": {},
            "unkeyed": {},
            "rekeyed": {"key": "row.customer_id"},
            "flat": {"key": "customer_id", "when": None, "event_id": FLAT_ID},
            "old": {"format": "json", "event_id": "source.lsn"},
        }
        system.write(ECHO)
        for name, fields in agents.items():
            system.write(follower(name, system.topic(name, 1), **fields))
        outbound = {"mode": "outbound", "agents": ["ordered"], "value": "output", "key": "row.id"}
        outbound["config"] = {"topic": system.topic("outputs")}
        system.write({"connectors/outputs.yaml": json.dumps(outbound)})
        system.node = system.start()
        yield system


def produce(system, agent, records):
    for key, value in records:
        system.produce(f"{agent}-{system.environment}", [value], key)


def results(system, agent, count):
    wait_until(lambda: len(results_of(system, agent)) >= count, f"{count} runs of {agent}")
    return results_of(system, agent)


def counted(system, agent, outcome):
    return system.node.metrics().value("keylane_events_total", agent=agent, outcome=outcome)


@pytest.mark.parametrize("form", FORMS)
def test_the_recipe_runs_each_change_once_in_its_rows_lane(running, form):
    wanted = [each for each in shop.SNAPSHOT + shop.CHANGES if each[0] != "t"]
    produce(running, form, TOPICS[form] * 2)
    wait_until(lambda: counted(running, form, "duplicate") == len(wanted))
    ran = [
        (each["key"], shop.summary(each["output"])) for each in results(running, form, len(wanted))
    ]
    assert changes_by_key(ran) == changes_by_key((str(each[1]), each) for each in wanted)


@pytest.mark.parametrize("agent", ["customers", "keyless"])
def test_the_rows_of_one_copy_share_an_lsn_and_all_run(running, agent):
    copied = TOPICS["bare"][2:5]
    assert len({json.loads(value)["source"]["lsn"] for _, value in copied}) == 1
    produce(running, agent, copied)
    assert sorted(each["output"]["row"]["id"] for each in results(running, agent, 3)) == [2, 3, 4]


def test_a_change_that_is_sent_again_in_another_form_runs_once(running):
    key, value = TOPICS["wrapped"][0]
    bare = [json.dumps(json.loads(each)["payload"]).encode() for each in (key, value)]
    produce(running, "switched", [bare, (key, value)])
    wait_until(lambda: counted(running, "switched", "duplicate") == 1)
    assert len(results(running, "switched", 1)) == 1


def test_equal_rows_of_a_table_without_a_primary_key_all_run(running):
    produce(running, "unkeyed", [(None, TOPICS["bare"][2][1])] * 2)
    assert len(results(running, "unkeyed", 2)) == 2


def test_rows_that_share_an_lsn_and_a_kafka_key_all_run(running):
    produce(running, "rekeyed", [(b'{"customer_id": 5}', row) for _, row in TOPICS["bare"][2:5]])
    assert [each["output"]["row"]["id"] for each in results(running, "rekeyed", 3)] == [2, 3, 4]


def test_flattened_rows_that_share_an_lsn_each_run_once(running):
    produce(running, "flat", TOPICS["flat_wrapped"] * 2)
    wait_until(lambda: counted(running, "flat", "duplicate") == 2)
    assert [each["output"]["id"] for each in results(running, "flat", 2)] == [shop.BIG_ID, 1]


def test_events_in_connects_envelope_run(running):
    produce(running, "enveloped", TOPICS["wrapped"][2:4])
    assert sorted(each["key"] for each in results(running, "enveloped", 2)) == ["2", "3"]


def test_one_id_is_one_key_in_every_form_and_a_tombstone_is_no_run(running):
    firsts = [TOPICS[form][0] for form in FORMS]
    empty = [(firsts[0][0], None), (firsts[0][0], {"schema": None, "payload": None})]
    produce(running, "everything", [*empty, *firsts, (str(shop.BIG_ID), {"op": "other"})])
    assert [each["key"] for each in results(running, "everything", 4)] == [str(shop.BIG_ID)] * 4
    wait_until(lambda: counted(running, "everything", "tombstone") == 2)
    peeked = running.json("connectors", "peek", "everything")
    assert sum('"tombstone"' in json.dumps(each) for each in peeked) == 2


def test_an_outbound_topic_gets_one_rows_outputs_in_order(running):
    changes = [{"op": "u", "source": {"lsn": lsn}, "after": {"id": 1}} for lsn in range(30)]
    running.produce(f"ordered-{running.environment}", changes)
    written = running.read(f"outputs-{running.environment}", len(changes))
    assert [each["source"]["lsn"] for each in written] == list(range(30))


def test_a_decimal_id_is_the_key_of_its_number(running):
    struct = {"type": "struct", "fields": [DECIMAL | {"field": "id", "parameters": {"scale": "2"}}]}
    key = {"schema": struct, "payload": {"id": b64encode((4200).to_bytes(2)).decode()}}
    produce(running, "decimal", [(json.dumps(key), {"op": "c", "source": {}, "after": {}})])
    assert [each["key"] for each in results(running, "decimal", 1)] == ["42"]


def test_a_node_logs_the_recipe_that_loses_rows(running):
    [line] = [line for line in running.node.log.splitlines() if "as duplicates" in line]
    assert "old" in line and RECIPE in line
