"""Keys, rules, duplicates and dead letters, through every role. One node serves most tests."""

import json
import secrets

import pytest
from support.system import System
from support.waiting import wait_until

TOOLS = """
    import asyncio, json, pathlib
    from keylane import tool

    def note(what, context):
        with open("calls.jsonl", "a") as log:
            print(json.dumps([what, context["run_id"]]), file=log)

    @tool(idempotent=True)
    async def work(payload: dict, context: dict):
        note("start", context)
        while "gate" in payload and not pathlib.Path(payload["gate"]).exists():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.002)
        note("end", context)
        if payload.get("fail"):
            from keylane import PermanentError
            raise PermanentError("told to fail")
        return payload
"""


def agent(name, rule="queue", key="k"):
    return {
        f"agents/{name}.yaml": f"""
            name: {name}
            description: Echoes.
            type: tool
            tool_name: jobs.work
            max_concurrent_runs: 20
            concurrency: {{key: {key}, on_conflict: {rule}}}
        """
    }


class Lanes:
    def __init__(self, system):
        self.system = system
        self.topics = {}
        system.write({"tools/jobs.py": TOOLS})

    def connect(self, name, *agents, **fields):
        self.topics[name] = self.system.topic(name, config={"max.message.bytes": "1048588"})
        config = {"topic": self.topics[name]}
        spec = {"name": name, "type": "kafka", "mode": "inbound", "config": config}
        self.system.write(
            {f"connectors/{name}.yaml": json.dumps(spec | {"agents": agents} | fields)}
        )

    def produce(self, name, events, **options):
        self.system.produce(self.topics[name], events, **{"partition": 0} | options)

    def results(self, name, count):
        """Those of one source topic, in its order."""

        def found():
            assert self.system.nodes[-1].running
            mine = [r for r in self.system.results() if r["source"]["topic"] == self.topics[name]]
            return len(mine) >= count and sorted(mine, key=lambda r: r["source"]["offset"])

        return wait_until(found, f"{count} results from {name}")

    def calls(self, results):
        ids = {result["run_id"] for result in results}
        lines = (self.system.directory / "calls.jsonl").read_text().split("\n")[:-1]
        return [(what, run_id) for what, run_id in map(json.loads, lines) if run_id in ids]

    def gate(self):
        return self.system.folder / secrets.token_hex(4)

    def letters(self, name, count):
        def found():
            listed = self.system.json("dead-letters", "list")
            mine = [letter for letter in listed if letter["topic"] == self.topics[name]]
            return len(mine) >= count and mine

        return wait_until(found, f"{count} dead letters from {name}")

    def counted(self, agent_name, outcome, count, metric="keylane_events_total"):
        def value():
            return self.system.nodes[-1].metrics().value(metric, agent=agent_name, outcome=outcome)

        wait_until(lambda: value() >= count, f"{count} {outcome}")
        return value()


@pytest.fixture(scope="module")
def lanes(services, tmp_path_factory):
    with System(services, tmp_path_factory.mktemp("lanes")) as system:
        lanes = Lanes(system)
        for name in ("queue", "drop", "coalesce"):
            system.write(agent(name, name))
            lanes.connect(name, name)
        system.write(agent("keyless", "drop") | agent("cdc", key="after.id") | agent("sent"))
        system.write(agent("by-kafka-key", "drop", key="_kafka.key"))
        lanes.connect("second", "queue")
        lanes.connect("texts", "drop")
        lanes.connect("whole", "drop")
        lanes.connect("keyless", "keyless")
        lanes.connect("keyed", "by-kafka-key")
        lanes.connect("ids", "queue")
        lanes.connect("bad", "queue")
        lanes.connect("cancel", "queue")
        lanes.connect("large", "queue")
        lanes.connect("cdc", "cdc", when="input.op in ['c', 'u']", event_id="source.lsn")
        system.start()
        yield lanes


def statuses(results):
    return [result["status"] for result in results]


def test_one_key_on_two_topics_runs_one_at_a_time_and_in_order(lanes):
    events = [{"k": "shared", "n": n} for n in range(25)]
    lanes.produce("queue", events)
    lanes.produce("second", events, key=lambda event: str(event["n"]), partition=1)

    first, second = lanes.results("queue", 25), lanes.results("second", 25)
    assert statuses(first + second) == ["completed"] * 50
    calls = lanes.calls(first + second)
    assert calls == [(what, run_id) for _, run_id in calls[::2] for what in ("start", "end")]
    for results in (first, second):
        assert [run_id for _, run_id in lanes.calls(results)[::2]] == [r["run_id"] for r in results]


def test_drop_cancels_a_run_whose_key_is_taken(lanes):
    gate = lanes.gate()
    lanes.produce("drop", [{"k": "a", "gate": str(gate)}, {"k": "a"}], key="source-key")
    [dropped] = lanes.results("drop", 1)
    gate.touch()
    lanes.results("drop", 2)
    lanes.produce("drop", [{"k": "a"}])

    assert statuses(lanes.results("drop", 3)) == ["completed", "cancelled", "completed"]
    assert dropped["context"]["dropped_by_concurrency_rule"] is True
    assert (dropped["context"]["connector_id"], dropped["started_at"]) == ("drop", None)
    assert lanes.calls([dropped]) == []
    assert lanes.system.json("runs", "show", dropped["run_id"])["status"] == "cancelled"
    [message] = [
        m for m in lanes.system.messages("results") if m.key() == dropped["run_id"].encode()
    ]
    assert dict(message.headers())["keylane-source-key"] == b"source-key"
    wait_until(
        lambda: lanes.system.verdicts().get(dropped["run_id"], {}).get("verdict") == "cancelled"
    )


def test_coalesce_makes_one_follow_up_with_the_newest_payload(lanes):
    gate = lanes.gate()
    lanes.produce("coalesce", [{"k": 1, "gate": str(gate)}] + [{"k": 1, "n": n} for n in range(9)])
    replaced = lanes.results("coalesce", 8)
    gate.touch()

    results = lanes.results("coalesce", 10)
    assert statuses(results) == ["completed"] + ["cancelled"] * 8 + ["completed"]
    assert results[-1]["output"]["n"] == 8
    assert [r["context"]["superseded_by"] for r in replaced] == [r["run_id"] for r in results[2:]]
    assert all(r["context"]["superseded_by_concurrency_rule"] for r in replaced)
    assert lanes.calls(replaced) == []
    assert lanes.counted("coalesce", "superseded", 8, "keylane_runs_total") == 8


def test_keys_are_compared_as_text(lanes):
    gate = lanes.gate()
    long = "é" * 100_000
    distinct = [42, True, 0, False, "", "*", "a:b", "a/b", "\0", 2**70, 2**70 + 1, long, long + "!"]
    distinct.append({"a": 1, "b": 2})
    same = [42.0, "42", "true", "0", "", "\0", str(2**70), long, {"b": 2.0, "a": 1}]
    lanes.produce("texts", [{"k": key, "gate": str(gate)} for key in distinct + same])
    lanes.results("texts", len(same))
    gate.touch()

    results = lanes.results("texts", len(distinct + same))
    assert statuses(results) == ["completed"] * len(distinct) + ["cancelled"] * len(same)
    assert [result["output"]["k"] for result in results[:11]] == distinct[:11]
    texts = ["42", "true", "0", "false", "", "*", "a:b", "a/b", "\0", str(2**70), str(2**70 + 1)]
    assert [result["key"] for result in results[:14]] == [*texts, None, None, '{"a":1,"b":2}']


def test_every_result_has_its_whole_key(lanes):
    gate, keys = lanes.gate(), ["k" * 199 + "…", "k" * 200, "k" * 201, "é" * 10_000]
    events = [{"k": key, "gate": str(gate), "fail": key == keys[2]} for key in keys * 2]
    lanes.produce("whole", events)
    lanes.results("whole", len(keys))
    gate.touch()

    results = lanes.results("whole", len(events))
    assert set(statuses(results)) == {"completed", "failed", "cancelled"}
    assert [result["key"] for result in results] == keys * 2


def test_a_missing_key_skips_the_rule_and_is_counted(lanes):
    gate = lanes.gate()
    lanes.produce("keyless", [{"gate": str(gate)}, {"k": None, "gate": str(gate)}, {}, [1]])
    assert statuses(lanes.results("keyless", 2)) == ["completed"] * 2
    gate.touch()

    results = lanes.results("keyless", 4)
    assert statuses(results) == ["completed"] * 4
    assert results[3]["output"]["message"] == [1]
    assert [result["key"] for result in results] == [None] * 4
    assert lanes.counted("keyless", "key_missing", 4) == 4


def test_the_kafka_key_can_be_the_key(lanes):
    gate = lanes.gate()
    for key in (b"\xff", b"\xfe", b"\xff"):
        lanes.produce("keyed", [{"gate": str(gate), "_kafka": {"key": "mine"}}], key=key)
    lanes.results("keyed", 1)
    gate.touch()

    results = lanes.results("keyed", 3)
    assert statuses(results) == ["completed", "completed", "cancelled"]
    kafka = results[1]["output"]["_kafka"]
    assert kafka.pop("timestamp") > 0
    assert kafka == results[1]["source"] | {"key": "base64:/g==", "headers": {}}


def test_an_event_id_makes_one_run_in_each_lane(lanes):
    events = [{"k": "x"}, {"k": "x"}, {"k": "y"}, {}, {}]
    lanes.produce("ids", events, headers={"keylane-event-id": "one"})
    lanes.produce("ids", [{"k": "x"}])

    assert lanes.counted("queue", "duplicate", 2) == 2
    assert [result["source"]["offset"] for result in lanes.results("ids", 4)] == [0, 2, 3, 5]


def test_a_waiting_run_is_cancelled_once_and_its_lane_goes_on(lanes):
    gate = lanes.gate()
    lanes.produce("cancel", [{"k": "c", "gate": str(gate)}, {"k": "c"}, {"k": "c", "fail": True}])
    lanes.produce("cancel", [{"k": "c"}])
    runs = wait_until(
        lambda: len(found := lanes.system.json("runs", "list", "--key", "c")) == 4 and found
    )
    second = sorted(run["run_id"] for run in runs)[1]
    assert lanes.system.cli("runs", "cancel", second).returncode == 0
    assert [result["run_id"] for result in lanes.results("cancel", 1)] == [second]
    gate.touch()

    assert statuses(lanes.results("cancel", 4)) == ["completed", "cancelled", "failed", "completed"]


def test_change_events_with_redeliveries_and_tombstones(lanes):
    def change(op, lsn, after):
        source = {"connector": "postgresql", "table": "orders", "lsn": lsn}
        return {"before": None, "after": after, "source": source, "op": op, "ts_ms": 1}

    created = change("c", 100, {"id": 7, "state": "new"})
    paid = change("u", 108, {"id": 7, "state": "paid"})
    again = change("c", 124, {"id": 7, "state": "new again"})
    events = [created, paid, created, paid, change("d", 116, None), None, again]
    lanes.produce("cdc", events, key='{"id":7}')

    results = lanes.results("cdc", 3)
    assert [r["output"]["after"]["state"] for r in results] == ["new", "paid", "new again"]
    expected = {"duplicate": 2, "filtered": 1, "tombstone": 1, "dead_letter": 0}
    assert {name: lanes.counted("cdc", name, n) for name, n in expected.items()} == expected


def test_an_event_just_under_the_limit_runs(lanes):
    lanes.produce("large", [{"k": "x" * 1_048_000, "fail": True}])
    assert "told to fail" in lanes.results("large", 1)[0]["error"]


def test_unusable_events_are_set_aside_and_hold_nothing_up(lanes):
    bad = [b"not json", b"\xff", b'"\\ud800"', b"[" * 5000 + b"]" * 5000, b""]
    lanes.produce("bad", [*bad, {"k": "good"}], key=b"\x00key")

    assert statuses(lanes.results("bad", 1)) == ["completed"]
    letters = lanes.letters("bad", 5)
    assert [(letter["offset"], letter["agents"]) for letter in letters] == [
        (offset, ["queue"]) for offset in range(5)
    ]
    causes = ["not JSON", "not UTF-8", "lone surrogate", "nested", "empty"]
    assert all(cause in letter["reason"] for cause, letter in zip(causes, letters, strict=True))
    stored = [m.value() for m in lanes.system.messages("dead-letters", 5) if m.key() == b"\x00key"]
    assert stored == bad


def test_send_prints_the_first_run_for_a_duplicate(lanes):
    send = ("send", "sent", '{"k": "é", "n": 1}', "--event-id", "invoice-1")
    [first] = lanes.system.json(*send)

    assert lanes.system.cli(*send).stdout == first["run_id"] + "\n"
    [result] = lanes.system.json(*send, "--wait")
    assert (result["run_id"], result["output"]["k"]) == (first["run_id"], "é")
    assert result in wait_until(
        lambda: [r for r in lanes.system.results() if r["run_id"] == first["run_id"]]
    )


def test_send_reads_a_file_as_people_save_it(lanes):
    text = '\ufeff{"k": "f", "n": "é"}\r\n\r\n{"k": "f", "fail": true}\r\n"text"'
    lanes.system.write({"events.jsonl": text.encode()})
    done = lanes.system.cli("send", "sent", "--file", "events.jsonl", "--wait", "--json")

    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, statuses(results)) == (1, ["completed", "failed", "completed"])
    assert (results[0]["output"]["n"], results[2]["output"]["message"]) == ("é", "text")


def test_send_refuses_an_unknown_agent_with_the_nearest_name(lanes):
    done = lanes.system.cli("send", "coalese", "{}")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Did you mean 'coalesce'?" in done.stderr


def test_a_deploy_changes_the_rule_and_mends_dead_letters(system):
    lanes, gate = Lanes(system), system.folder / "gate"
    system.write(agent("job") | agent("other") | agent("picky"))
    lanes.connect("jobs", "job")
    lanes.connect("shared", "other", "picky")
    shared = json.loads((system.directory / "connectors/shared.yaml").read_text())
    picky = shared | {"name": "picky", "agents": ["picky"], "when": "input.n > 1"}
    system.write({"connectors/shared.yaml": json.dumps(shared | {"agents": ["other"]})})
    system.write({"connectors/picky.yaml": json.dumps(picky)})
    node = system.start(env={"KEYLANE_GRACE_SECONDS": "0"})

    lanes.produce("jobs", [{"k": 1, "gate": str(gate)}, {"k": 1}, {"k": 1}])
    lanes.produce("shared", [{"n": "two"}], key="original")
    [letter] = lanes.letters("shared", 1)
    assert (letter["agents"], lanes.results("shared", 1)[0]["agent_name"]) == (["picky"], "other")
    system.write(agent("new"))
    unknown = system.cli("send", "new", "{}", "--wait")
    assert (unknown.returncode, "no agent named 'new'" in unknown.stderr) == (1, True)
    wait_until(lambda: len(system.json("runs", "list", "--agent", "job")) == 3)
    node.stop()

    system.write(agent("job", "coalesce"))
    system.write({"connectors/picky.yaml": json.dumps(picky | {"when": "input.n != 1"})})
    system.start()
    lanes.produce("jobs", [{"k": 1}, {"k": 1}])
    lanes.results("jobs", 1)
    gate.touch()
    assert statuses(lanes.results("jobs", 5)) == ["completed"] * 3 + ["cancelled", "completed"]

    assert len(system.json("dead-letters", "replay", "--all")) == 2
    [mended] = [r for r in lanes.results("shared", 2) if r["agent_name"] == "picky"]
    assert mended["context"]["connector_id"] == "picky"
    assert mended["output"]["_kafka"]["key"] == "original"
    [new] = [result for result in system.results(8) if result["agent_name"] == "new"]
    assert new["run_id"] in unknown.stderr
    assert system.json("dead-letters", "list") == []
