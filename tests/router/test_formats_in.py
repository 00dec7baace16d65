"""Connectors' formats and headers on a real node, from the record to the run or the dead letter."""

import json
from urllib.parse import quote

import httpx
import pytest
from formats.registry import Registry
from support.system import LONG_LEASE, System
from support.waiting import wait_until

from keylane.formats.registry import URL
from keylane.messages.events import ENVELOPE_HEADER
from keylane.messages.results import SOURCE_KEY_HEADER
from keylane.operations.erasure.runs import _sent
from keylane.operations.events import Sender

TOKEN = "Bearer never-to-be-shown"
CODEC = """
    import os, time
    from pathlib import Path

    def read(value, headers):
        gates = Path(os.environ["GATES"])
        if value == b"slow":
            (gates / "entered").touch()
            while not (gates / "go").exists():
                time.sleep(0.01)
        if value == b"broken" and not (gates / "mended").exists():
            raise ValueError("no such line")
        return {"line": value.decode(), "unit": headers.get("unit")}
"""


def schema(name):
    fields = [{"name": "id", "type": "long"}, {"name": "who", "type": "string"}]
    return {"type": "record", "name": name, "fields": fields}


class Shop(System):
    def connect(self, agent, topic, key=None, **fields):
        if topic not in self.topics:
            self.topics[topic] = self.topic(topic)
        spec = {"name": agent, "description": agent, "type": "tool", "tool_name": "echo.echo"}
        connector = {"mode": "inbound", "config": {"topic": self.topics[topic]}, "agents": [agent]}
        spec |= {"concurrency": {"key": key}} if key else {}
        self.write({f"agents/{agent}.yaml": json.dumps(spec)})
        self.write({f"connectors/{agent}.yaml": json.dumps(connector | fields)})

    def put(self, topic, *values, partition=0, **options):
        self.produce(self.topics[topic], values, partition=partition, **options)

    def avro(self, name, id, who="ana"):
        return self.registry.avro(name, schema(name), {"id": id, "who": who})

    def of(self, agent, count):
        def results():
            found = [each for each in self.results() if each["agent_name"] == agent]
            return len(found) >= count and [found]

        return wait_until(results, f"{count} results of {agent}")[0]

    def records(self, name, wanted):
        return wait_until(lambda: [*filter(wanted, self.messages(name))], f"a record on {name}")

    def api(self, path, body=None):
        return self.client.request("GET" if body is None else "POST", path, json=body).json()

    def letters(self, agent, count):
        def listed():
            found = self.api(f"/dead-letters?agent={agent}")["items"]
            return len(found) == count and [found]

        return wait_until(listed, f"{count} letters of {agent}")[0]

    def replay(self, letter):
        [outcome] = self.api(f"/dead-letters/{letter['letter_id']}/replay", {})["outcomes"]
        return outcome

    def waiting(self, topic):
        metrics = self.nodes[0].metrics()
        return metrics.value("keylane_waiting_partitions", topic=self.topics[topic])


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    with Registry() as registry, Shop(services, folder, LONG_LEASE | {"GATES": folder}) as shop:
        shop.registry, shop.topics = registry, {}
        shop.env |= registry.variables | {"KEYLANE_PARTITIONS": "1"}  # so results keep their order
        shop.write({"tools/echo.py": "def echo(payload):\n    return payload\n"})
        shop.write({"codecs/lines.py": CODEC})
        shop.connect("orders", "orders", "_kafka.key.id", format="avro", key_format="avro")
        shop.connect("archive", "orders", format="bytes")
        shop.connect("away", "away", "who", format="avro")
        shop.connect("lines", "lines", "unit", decode="lines.read")
        shop.connect(
            "people", "people", "who", format="avro", key_format="avro", when="input.who > 1"
        )
        shop.connect("plain", "plain", "who")
        shop.connect("numbered", "numbered", "id")
        shop.connect(
            "cloud",
            "cloud",
            "_kafka.headers.app.tenant",
            when="input._kafka.headers['ce-type'] == 'placed'",
            event_id=["_kafka.headers.ce-source", "_kafka.headers.ce-id"],
        )
        node = shop.start()
        headers = {"Authorization": f"Bearer {shop.token}"}
        with httpx.Client(
            base_url=f"{node.url}/api/v1", headers=headers, timeout=60, trust_env=False
        ) as shop.client:
            yield shop
        assert not node.own_tracebacks
        assert TOKEN not in node.log + json.dumps(shop.results())


def outputs(results, *names):
    return [tuple(result["output"][name] for name in names) for result in results]


def test_two_connectors_read_one_topic_each_in_its_format(shop):
    key = shop.registry.avro("orders", schema("Key"), {"id": 2**62 + 1, "who": ""}, key=True)
    good = shop.avro("Order", 1)
    shop.put("orders", good, None, good[:-2], shop.avro("Order", 2), key=key)
    shop.put("orders", good, key=b"plain")

    first, second = shop.of("orders", 2)
    assert outputs([first, second], "id", "who") == [(1, "ana"), (2, "ana")]
    assert first["output"]["_kafka"]["key"] == {"id": 2**62 + 1, "who": ""}
    assert first["key"] == str(2**62 + 1)
    [record] = shop.records("results", lambda each: each.key() == first["run_id"].encode())
    assert dict(record.headers())[SOURCE_KEY_HEADER] == key  # an outbound topic's key, by default
    assert all(each["output"]["_kafka"]["key"] for each in shop.of("archive", 4))
    cut, badly_keyed = sorted(shop.letters("orders", 2), key=lambda letter: letter["offset"])
    assert cut["reason"].startswith("the event cannot be read by `avro`")
    assert badly_keyed["reason"].startswith("the key cannot be read by `avro`")
    assert shop.client.get(f"/dead-letters/{cut['letter_id']}/value").content == good[:-2]
    assert shop.letters("archive", 0) == []

    run_id = Sender(shop.settings).send("orders", b'{"id": NaN}')
    assert (shop.of("orders", 3)[2]["run_id"], shop.of("orders", 3)[2]["output"]["id"]) == (
        run_id,
        None,
    )


def test_headers_give_the_key_the_condition_and_the_event_id(shop):
    def put(n, kind="placed", **more):
        headers = {"ce-type": kind, "app.tenant": "acme", "authorization": TOKEN}
        shop.put("cloud", {"n": n}, headers=headers | {f"ce-{k}": v for k, v in more.items()})

    put(1, source="a", id="1")
    put(2, source="a", id="1")
    put(3, source="b", id="1")
    put(4, "paid", source="a", id="2")
    put(5, id="1")
    shop.put("cloud", b'{"n": -Infinity}', headers={"ce-type": "placed", "app.tenant": "acme"})
    results = shop.of("cloud", 4)
    assert outputs(results, "n") == [(1,), (3,), (5,), (None,)]
    assert {result["key"] for result in results} == {"acme"}
    assert results[0]["output"]["_kafka"]["headers"]["authorization"] == "[secret]"
    assert TOKEN not in shop.client.get(f"/runs/{results[0]['run_id']}").text

    options = ["--header", "app.tenant=a=b", "--header", "ce-type=x", "--wait"]
    [sent] = shop.json("send", "cloud", "--file", "-", *options, input='{"n": NaN}\n')
    assert (sent["key"], sent["output"]["n"]) == ("a=b", None)
    assert sent["output"]["_kafka"]["headers"] == {"app.tenant": "a=b", "ce-type": "x"}
    posted = shop.client.post("/agents/cloud/events?wait=60", content=b"[Infinity]").json()
    assert posted["output"]["message"] == [None]


def test_a_registry_that_is_away_holds_up_one_partition(shop):
    known, new = shop.avro("Known", 0), [shop.avro("New", n) for n in (1, 2)]
    shop.put("away", known)
    shop.of("away", 1)
    shop.registry.stop()
    try:
        shop.put("away", new[0], known, None, new[1])
        wait_until(lambda: shop.waiting("away") == 1, "the metric")
        assert "A partition waits" in shop.nodes[0].log
        shop.put("away", known, partition=1)
        Sender(shop.settings).send("away", b'{"id": 9, "who": "ana"}')
        assert sorted(outputs(shop.of("away", 3), "id")) == [(0,), (0,), (9,)]
        assert shop.nodes[0].get("/readyz")[0] == 200
    finally:
        shop.registry.start()
    assert outputs(shop.of("away", 6)[3:], "id") == [(1,), (0,), (2,)]
    assert shop.letters("away", 0) == []


def test_a_slow_codec_holds_up_one_partition_and_its_letter_replays_through_it(shop):
    headers = [("unit", "kg"), ("authorization", TOKEN), (ENVELOPE_HEADER, "forged")]
    shop.put("lines", b"one", b"slow", None, b"broken", b"two", headers=headers)
    wait_until((shop.folder / "entered").exists, "the slow call")
    shop.put("plain", {"who": "bo"})
    shop.of("plain", 1)
    (shop.folder / "go").touch()
    assert outputs(shop.of("lines", 3), "line") == [("one",), ("slow",), ("two",)]

    [letter] = shop.letters("lines", 1)
    assert "no such line" in letter["reason"]
    for path in ("/api/v1/dead-letters/", "/dead-letters/"):
        status, text = shop.nodes[0].get(path + letter["letter_id"], shop.token)
        assert (status, "[secret]" in text, TOKEN in text) == (200, True, False)
    [kept] = shop.records("dead-letters", lambda each: each.value() == b"broken")
    assert dict(kept.headers())["authorization"] == TOKEN.encode()

    assert shop.replay(letter)["became"] == "dead_letter"
    [letter] = shop.letters("lines", 1)
    assert letter["connector"] == "lines"

    (shop.folder / "mended").touch()
    shop.replay(letter)
    output = shop.of("lines", 4)[3]["output"]
    assert (output["line"], output["unit"], output["_kafka"]["offset"]) == ("broken", "kg", 3)
    assert output["_kafka"]["headers"] == {"unit": "kg", "authorization": "[secret]"}


def test_letters_of_any_format_are_shown_found_and_erased(shop):
    key = shop.registry.avro("people", {"type": "string"}, "card-7", key=True)
    shop.put("people", shop.avro("Person", 1, "cleo"), shop.avro("Person", 2, "dan"), key=key)
    long_name = "c" * 40  # its length is a letter, so the name is no word of the bytes
    unknown = b"\0\0\0\1\0"  # no registry has this schema
    people = [shop.avro("Person", 3, name) for name in (long_name, long_name + "x")]
    shop.put("plain", *(unknown + each[5:] for each in people))
    shop.put("numbered", shop.avro("Person", 42), shop.avro("Person", 7, "42"))
    for tenant in ("eve", "fay"):
        shop.put("cloud", b"eve or fay {", headers={"app.tenant": tenant, "keylane-decoded": "{}"})
    cleo, dan = sorted(shop.letters("people", 2), key=lambda letter: letter["offset"])
    assert (cleo["key"], json.loads(cleo["preview"])) == ("card-7", {"id": 1, "who": "cleo"})
    assert "`format: avro`" in shop.letters("plain", 2)[0]["reason"]
    assert shop.letters("cloud", 2)[0]["preview"] == "eve or fay {"
    agents = "people", "plain", "numbered", "cloud"
    last = {agent: max(each["offset"] for each in shop.letters(agent, 2)) for agent in agents}

    def found(path, text):
        letters = shop.api(f"{path}text={quote(text)}")["dead_letters"]
        return [each["agents"] for each in (letters if "payloads" in path else letters["items"])]

    assert found("/search?", "cleo") == found("/search/payloads?since=1h&", "CLEO") == [["people"]]
    assert found("/search?", "card-7") == [["people"], ["people"]]
    assert found("/search?", "eve") == [["cloud"]]

    shop.replay(dan)  # on its way, erasure reads it like this
    [replay] = shop.records("events", lambda each: each.key() == b"people")
    assert json.loads(_sent(replay)[2])["who"] == "dan"

    for agent, person in zip(agents, ("cleo", long_name, "42", "eve"), strict=True):
        assert shop.api("/erasures", {"key": person, "agents": [agent]})["ok"]
        [left] = shop.letters(agent, 1)
        assert left["offset"] == last[agent]


def test_an_erasure_that_cannot_read_a_letter_is_not_done(shop):
    before = len(shop.api("/dead-letters?agent=numbered")["items"])
    shop.put("numbered", shop.avro("Person", 80123))
    shop.letters("numbered", before + 1)

    shop.registry.answer = 503, b"{}"
    try:
        report = shop.api("/erasures", {"key": "80123"})
        assert not report["ok"] and "HTTP 503" in report["message"]
        assert "Nothing is stored" not in report["message"]
        assert "HTTP 503" in shop.api("/erasures/preview", {"key": "80123"})["unread"]
        assert "HTTP 503" in shop.nodes[0].get("/erase?key=80123", shop.token)[1]
    finally:
        shop.registry.answer = None

    # The routers have a registry, and this terminal has none.
    done = shop.cli("erase", "--key", "80123", "--yes", env={URL: ""})
    assert done.returncode == 1 and f"{URL} is not set" in done.stdout

    report = shop.api("/erasures", {"key": "80123"})
    assert (report["ok"], report["dead_letters"]) == (True, 1)
