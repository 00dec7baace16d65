"""`keylane connectors`, and what the API and the dashboard say of connectors.

The router has no PostgreSQL, and the API is in another process.
"""

import json
import os
import subprocess
import time
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pytest
from confluent_kafka import TopicPartition
from formats.registry import Registry
from playwright.sync_api import expect
from support.chromium import chromium, refresh
from support.delivery import call
from support.nodes import KEYLANE, environ
from support.system import LONG_LEASE, System
from support.waiting import wait_until

from keylane.errors import Conflict, NotFound, Unreachable, UsageError
from keylane.operations.connectors import lag, peeking, rewinding
from keylane.operations.connectors.board import Board
from keylane.operations.erasure import erasing
from keylane.project.loader import load_project
from keylane.router.service import reading_jobs
from keylane.settings import settings_from
from keylane.store.database import connect
from keylane.streams import clients

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
MARKUP = "<b class=injected>marked"
ORDER = {"type": "record", "name": "Order", "fields": [{"name": "n", "type": "long"}]}
AGENTS = {"ship": "id", "bill": None, "wrapped": "after.id", "person": "who", "plain": None}
AGENTS |= {"post": "who", "audit": "who", "total": "id"}
CONNECTORS = {  # each has its topic, its agents and further fields
    "orders": ("orders", ["ship"], {"when": "input.op != 'd'", "event_id": "n"}),
    "billing": ("orders", ["bill"], {}),
    "wrapped": (
        "wrapped",
        ["wrapped"],
        {"when": "input.op in ['c', 'u']", "event_id": "source.lsn"},
    ),
    "people": ("people", ["person"], {"event_id": "n"}),
    "changes": ("changes", ["post", "audit"], {"format": "debezium", "event_id": "n"}),
    "totals": ("totals", ["total"], {"event_id": "id", "dedupe_for": 60}),
    "ledger": ("ledger", ["plain"], {}),
    "avro": ("avro", ["plain"], {"format": "avro"}),
    "absent": ("absent", ["plain"], {"name": MARKUP}),
    "billed": ("billed", ["bill"], {"mode": "outbound"}),
    "nowhere": ("nowhere", ["ship"], {"mode": "outbound"}),
}


def files(system, connectors):
    found = {"tools/echo.py": 'def echo(payload):\n    """Echo."""\n    return payload.get("n")\n'}
    for name, key in AGENTS.items():
        agent = {"name": name, "description": "Echo", "type": "tool", "tool_name": "echo.echo"}
        rule = {"concurrency": {"key": key}} if key else {}
        found[f"agents/{name}.yaml"] = json.dumps(agent | rule)
    for name, (topic, agents, more) in connectors.items():
        fields = {"mode": "inbound", "config": {"topic": full(system, topic)}, "agents": agents}
        found[f"connectors/{name}.yaml"] = json.dumps(fields | more)
    return found


def full(system, topic):
    return f"{topic}-{system.environment}"


def start_router(system, folder=None):
    return system.start("router", directory=folder, env={"KEYLANE_DATABASE_URL": None})


@pytest.fixture(scope="module")
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def system(services, tmp_path_factory, registry):
    folder = tmp_path_factory.mktemp("connectors")
    with System(services, folder, LONG_LEASE | registry.variables) as system:
        for topic in {topic for topic, *_ in CONNECTORS.values()} - {"absent", "nowhere"}:
            system.topic(topic, partitions=1 + (topic == "orders"))
        system.write(files(system, CONNECTORS))
        system.api = system.start("scheduler", "worker", "api", "health", wait=False)
        system.router = start_router(system)
        system.api.wait_ready()
        yield system


@pytest.fixture(scope="module")
def project(system):
    return load_project(system.directory)


def listed(system):
    status, text = system.api.get("/api/v1/connectors", system.token)
    assert status == 200, text
    return {each["name"]: each for each in json.loads(text)["items"]}


def await_state(system, name, state, lag=0):
    def reached():
        found = listed(system)[name]
        return (found["state"], found["lag"]) == (state, lag) and found

    return wait_until(reached, what=f"{name} to be {state}")


def outputs(system, agent, count):
    def own():
        return [each["output"] for each in system.results() if each["agent_name"] == agent]

    wait_until(lambda: len(own()) >= count, what=f"{count} results of {agent}")
    return Counter(own())


def transact(system, topic, *groups):
    """Each group is whether it commits, and its numbers."""
    producer = clients.producer(system.settings, transactional_id=full(system, topic))
    producer.init_transactions(30)
    for commits, numbers in groups:
        producer.begin_transaction()
        for number in numbers:
            producer.produce(full(system, topic), json.dumps({"n": number}))
        producer.flush(30)
        (producer.commit_transaction if commits else producer.abort_transaction)(30)


def counts(report):
    return {name: n for name, n in msgspec.structs.asdict(report.agents[0]).items() if n}


def test_a_rewind_runs_what_its_preview_counted_and_nothing_else(system, project):
    def send(number, op="c", **options):
        system.produce(topic, [{"id": number % 2, "n": number, "op": op}], key="k", **options)

    topic, hour_ago = full(system, "orders"), int(time.time() - 3600) * 1000
    send(0, timestamp=hour_ago)
    for number, op in (1, "c"), (2, "c"), (2, "c"), (3, "d"):
        send(number, op)
    system.produce(topic, [None, b"no JSON"], key="other")
    assert outputs(system, "ship", 3) == Counter([0, 1, 2])
    await_state(system, "orders", "current")

    refused = system.cli("connectors", "rewind", "orders", "--to", "30m")
    assert refused.returncode == 2 and "Give --yes" in refused.stderr
    assert "effects happen again" in refused.stdout and "other agents" in refused.stdout
    [preview] = system.json("connectors", "rewind", "orders", "--to", "30m", "--dry-run", "--yes")
    expected = {"records": 6, "runs": 2, "filtered": 1, "duplicates": 1, "dead_letters": 1}
    others = {"agent_name": "ship", "tombstones": 1, "erased": 0, "left_out": 0, "signals": 0}
    assert preview["agents"] == [others | expected]
    assert not preview["rewound"] and listed(system)["orders"]["state"] == "current"

    [done] = system.json(
        "connectors", "rewind", "orders", "--to", "30m", "--yes", "--agent", "ship"
    )
    assert done == preview | {"rewound": True, "to": done["to"]}
    outputs(system, "ship", 5)
    send(2)  # still a duplicate
    send(4)
    assert outputs(system, "ship", 6) == Counter([0, 1, 2, 1, 2, 4])
    assert outputs(system, "bill", 7) == Counter([0, 1, 2, 2, 3, 2, 4])

    # Each outbound connector is behind only by its own agents' results.
    await_state(system, "billed", "current")
    await_state(system, "nowhere", "no_topic", lag=6)

    # The unusable record has a letter for both agents, and the rewind's for `ship` alone.
    def letters():
        found = [it for it in system.json("dead-letters", "list") if it["topic"] == topic]
        return len(found) == 2 and sorted(found, key=lambda it: it["at"])

    def replayed(letter_id):
        return call(system, "POST", f"/dead-letters/{letter_id}/replay")[1]

    first, second = (replayed(each["letter_id"])["outcomes"] for each in wait_until(letters))
    assert [each["agent"] for each in first] == ["bill"]
    assert [each["agent"] for each in second] == ["ship"]
    system.json("connectors", "rewind", "billing", "--to", "30m", "--yes")
    assert "a rewind has taken its record again" in str(replayed(first[0]["letter_id"]))
    outputs(system, "bill", 13)


def test_a_rewind_that_cannot_be_says_why(system, project, tmp_path):
    def plan(name, *agents, to=LONG_AGO, project=project):
        return rewinding.plan(system.settings, project, name, to, agents)

    with pytest.raises(UsageError, match=r"outbound connector.*cannot be rewound"):
        plan("billed")
    with pytest.raises(NotFound, match=r"no connector 'order'.*orders"):
        plan("order")
    with pytest.raises(NotFound, match="no agent 'bill'"):
        plan("orders", "bill")
    with pytest.raises(NotFound, match="does not exist"):
        plan(MARKUP)
    system.write(files(system, {"new": ("orders", ["plain"], {})}), tmp_path)
    with pytest.raises(Conflict, match="no position to rewind"):
        plan("new", project=load_project(tmp_path))
    config = {"topic": full(system, "orders"), "auto_offset_reset": "earliest"}
    system.write(files(system, {"new": ("orders", ["plain"], {"config": config})}), tmp_path)
    with pytest.raises(Conflict, match="Deploy the connector: it will read the topic from"):
        plan("new", project=load_project(tmp_path))
    assert plan("orders", to=datetime(2200, 1, 1, tzinfo=UTC)).is_empty


@pytest.mark.outage
def test_a_rewind_leaves_out_the_events_of_an_erased_person(system, project):
    def erase(who):
        with connect(system.settings) as db:
            return erasing.erase(system.settings, db, who, "test", agents=["person"], patience=30)

    def plan():
        return rewinding.plan(system.settings, project, "people", LONG_AGO)

    topic = full(system, "people")
    events = [{"who": who, "n": n} for n, who in enumerate(["ann", "bob", "cy"])]
    system.produce(topic, [*events, events[0], b'{"who": "ann", broken'])
    outputs(system, "person", 3)
    wait_until(lambda: "broken" in str([m.value() for m in system.messages("dead-letters")]))
    stale = plan()
    assert not any("erased" in note for note in stale.report.notes)
    erase("ann")
    with pytest.raises(Conflict, match="erased since the preview"):
        rewinding.rewind(system.settings, stale)
    planned = plan()
    assert counts(planned.report) == {"agent_name": "person", "records": 5, "runs": 2, "erased": 3}
    assert any("Repeat your erasures" in note for note in planned.report.notes)

    system.router.stop()
    rewinding.rewind(system.settings, planned)
    assert await_state(system, "people", "rewinding", lag=5)
    assert plan().is_empty
    assert any("history is being run again" in note for note in erase("bob").notes)
    system.produce(topic, [{"who": "cy", "n": 3}])
    system.router = start_router(system)
    assert outputs(system, "person", 5) == Counter([0, 1, 2, 2, 3])


def test_a_rewind_runs_an_id_again_that_came_back_after_its_time(system, project):
    def send(number, seconds_ago):
        at = int(time.time() - seconds_ago) * 1000
        system.produce(full(system, "totals"), [{"id": 7, "n": number}], timestamp=at)

    for number, seconds_ago in enumerate([600, 590, 300]):
        send(number, seconds_ago)
    await_state(system, "totals", "current")
    report = rewinding.plan(system.settings, project, "totals", LONG_AGO).report
    assert counts(report) == {"agent_name": "total", "records": 3, "runs": 2, "duplicates": 1}

    assert into_a_closed_pipe(system, "connectors", "rewind", "totals", "--to", "1h", "--yes") == 0
    assert outputs(system, "total", 3) == Counter([0, 0, 2])


def await_scheduler(system):
    commands = clients.read_to_end(system.settings, system.settings.topic("commands"))
    last = {(m.topic(), m.partition()): m.offset() for m in commands}
    with closing(clients.consumer(system.settings, system.settings.topic("scheduler"))) as reader:
        for partition, offset in last.items():
            asked = [TopicPartition(*partition)]
            wait_until(lambda at=offset, asked=asked: reader.committed(asked, 30)[0].offset > at)


def into_a_closed_pipe(system, *arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        options = {"cwd": system.directory, "env": environ(system.env), "stdout": pipe}
        return subprocess.run([*KEYLANE, *arguments], check=False, **options).returncode


@pytest.mark.outage
def test_an_erasure_holds_for_its_own_agent_in_any_terminal(system, project, registry, tmp_path):
    def plan(settings=system.settings, project=project):
        return rewinding.plan(settings, project, "changes", LONG_AGO)

    def with_registry(url):
        variables = system.settings.variables | {"KEYLANE_SCHEMA_REGISTRY_URL": url}
        return settings_from(variables, system.directory)

    def arriving():
        with connect(system.settings) as db:
            return [each.arriving for each in erasing.preview(system.settings, db, "ana").agents]

    topic = full(system, "changes")
    schema = ORDER | {"fields": [*ORDER["fields"], {"name": "who", "type": "string"}]}
    events = [{"n": 1, "who": "ana"}, {"n": 2, "who": "pat"}]
    system.produce(topic, [registry.avro(topic, schema, each) for each in events] * 2)
    system.produce(topic, [registry.avro(topic, schema, events[1])[:-1]])
    assert outputs(system, "post", 2) == outputs(system, "audit", 2)
    await_state(system, "changes", "current")
    await_scheduler(system)
    assert arriving() == [0, 0]

    with pytest.raises(Unreachable, match="KEYLANE_SCHEMA_REGISTRY_URL is not set"):
        plan(with_registry(""))
    with pytest.raises(Unreachable, match="KEYLANE_SCHEMA_REGISTRY_URL is not set"):
        peeking.peek(with_registry(""), project, "changes", 1)
    with Registry() as other, pytest.raises(Conflict, match=r"had a run.*registry has no schema"):
        plan(with_registry(other.variables["KEYLANE_SCHEMA_REGISTRY_URL"]))

    assert into_a_closed_pipe(system, "erase", "--key", "ana", "--agent", "post", "--yes") == 0
    planned = plan()
    found = [(each.runs, each.duplicates, each.erased) for each in planned.report.agents]
    assert found == [(1, 1, 2), (2, 2, 0)]
    assert {(each.dead_letters, each.left_out) for each in planned.report.agents} == {(0, 1)}
    no_id = {"changes": ("changes", ["post", "audit"], {"format": "debezium"})}
    system.write(files(system, CONNECTORS | no_id), tmp_path)
    with pytest.raises(Conflict, match=r"another version.*erased"):
        plan(project=load_project(tmp_path))

    rewinding.rewind(system.settings, planned)
    assert outputs(system, "audit", 4) == Counter([1, 2, 1, 2])
    assert outputs(system, "post", 3) == Counter([1, 2, 2])


@pytest.mark.parametrize(
    ("line", "cause"),
    [("import a_missing_library", "ModuleNotFoundError"), ('os.environ["NO_KEY"]', "NO_KEY")],
)
def test_peek_refuses_when_its_codec_lacks_something_here(system, tmp_path, line, cause):
    topic = system.topic(cause, partitions=1)
    own = files(system, {"csv": (cause, ["ship"], {"decode": "a.f"})})
    system.write(own | {"codecs/a.py": f"import os\ndef f(value, headers):\n    {line}"}, tmp_path)
    system.produce(topic, [b"a"])
    with pytest.raises(Unreachable, match=cause):
        peeking.peek(system.settings, load_project(tmp_path), "csv", 1)


def test_lag_and_peek_count_only_committed_records(system, project, monkeypatch, tmp_path):
    def peeked(limit):
        records, _ = peeking.peek(system.settings, project, "ledger", limit)
        return [json.loads(bytes(each.payload))["n"] for each in records]

    topic = full(system, "ledger")
    transact(system, "ledger", (True, [1, 2, 3]), (False, range(50)))
    [agent] = await_state(system, "ledger", "current")["agents"]
    assert agent["partitions"] == [{"partition": 0, "position": 3, "end": 55}]
    assert (peeked(2), peeked(100)) == ([2, 3], [1, 2, 3])

    system.router.freeze()
    try:
        transact(system, "ledger", (True, [4, 5]), (False, [0]), (True, [6]))
        assert await_state(system, "ledger", "behind", lag=3)["lag_exact"]
        monkeypatch.setattr(lag, "MAX_RECORDS", 2)
        [capped] = (each for each in Board(system.settings).connectors() if each.name == "ledger")
        assert capped.lag >= 2 and not capped.lag_exact
    finally:
        system.router.thaw()
    await_state(system, "ledger", "current")

    [deleted] = system.admin.delete_records([TopicPartition(topic, 0, 2)]).values()
    deleted.result()
    report = rewinding.plan(system.settings, project, "ledger", LONG_AGO).report
    assert report.agents[0].runs == 4
    assert any("Retention has removed the first offsets (2 of" in note for note in report.notes)

    system.write(files(system, CONNECTORS | {"new": ("orders", ["plain"], {})}), tmp_path)
    table = system.cli("connectors", "list", directory=tmp_path).stdout
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()}
    assert rows["ledger"] == ["inbound", topic, "plain", "current", "0", "0:61"]
    assert rows["new"][3:] == ["not_started", "-", "-"]
    assert rows["<b"][-3:] == ["no_topic", "0", "-"]


def test_agents_at_different_positions_have_lags_and_losses_of_their_own(services, tmp_path):
    with System(services, tmp_path) as system:
        topic = system.topic("orders", partitions=1)
        for agents in ["ship"], ["ship", "bill"]:
            system.write(files(system, {"orders": ("orders", agents, {})}))
            [job] = reading_jobs(system.settings, load_project(system.directory))
            job.starts.fix(system.admin)
            system.produce(topic, [{}] * 5)
        [deleted] = system.admin.delete_records([TopicPartition(topic, 0, 2)]).values()
        deleted.result()

        [found] = system.json("connectors", "list")
        assert (found["state"], found["lag"]) == ("behind", 8)
        assert [(each["lag"], each["lost"]) for each in found["agents"]] == [(8, 2), (5, 0)]


def test_peek_needs_no_deployment_and_changes_nothing(services, tmp_path):
    with System(services, tmp_path, {"KEYLANE_DATABASE_URL": None}) as system:
        topic = system.topic("orders", partitions=1)
        system.write(files(system, {"orders": CONNECTORS["orders"]}))
        headers = {"Authorization": "Basic c2VjcmV0", "ce-type": "order"}
        pretty = b'{\n  "id": "\\u001b[2J\xc2\x9b", "n": 1.10, "op": "c"\n}'
        system.produce(topic, [pretty, {"op": "d"}, None, b"{"], key="k", headers=headers)

        records = system.json("connectors", "peek", "orders")
        fates = [each["agents"][0] for each in records]
        assert [f["outcome"] for f in fates] == ["run", "filtered", "tombstone", "dead_letter"]
        assert (fates[0]["key"], fates[0]["event_id"]) == ("\x1b[2J\x9b", "1.1")
        assert [f["condition"] for f in fates[:2]] == [True, False]
        assert "not JSON" in fates[3]["reason"]
        shown = {"Authorization": "[secret]", "ce-type": "order"}
        assert records[0]["payload"]["_kafka"]["headers"] == shown

        text = system.cli("connectors", "peek", "orders", "--limit", 4).stdout
        assert "ship: would run, key \\x1b[2J\\x9b, event id 1.1, condition true" in text
        assert "1.10" in text and "c2VjcmV0" not in text and text.replace("\n", "").isprintable()
        assert [t for t in system.admin.list_topics().topics if system.environment in t] == [topic]


def test_peek_reads_through_a_codec_and_keeps_its_prints_apart(system, tmp_path):
    codec = 'def f(value, headers):\n    print("hi", flush=True)\n    return {"n": len(value)}\n'
    own = files(system, {"csv": ("csv", ["ship"], {"decode": "a.f"})})
    system.write(own | {"codecs/a.py": codec}, tmp_path)
    system.produce(system.topic("csv", partitions=1), [b"a,b", b"c"])
    done = system.cli("connectors", "peek", "csv", "--json", directory=tmp_path)
    assert [json.loads(line)["payload"]["n"] for line in done.stdout.splitlines()] == [3, 1]
    assert "Connector csv: the key id finds nothing" in done.stderr


def test_a_connector_that_waits_for_its_registry_says_so(system, project, registry):
    topic = full(system, "avro")
    record = registry.avro(topic, ORDER, {"n": 77})
    registry.answer = (503, b"{}")
    system.produce(topic, [record])
    [warning] = await_state(system, "avro", "waiting", lag=1)["warnings"]
    assert warning["kind"] == "waiting" and "registry" in warning["message"]
    wait_until(lambda: "Connector avro waits" in system.api.get("/", system.token)[1])
    with pytest.raises(Unreachable, match="registry"):
        peeking.peek(system.settings, project, "avro", 1)

    registry.answer = (401, b"{}")
    wait_until(lambda: "HTTP 401" in str(await_state(system, "avro", "waiting", lag=1)), "401")

    registry.answer = None
    wait_until(lambda: not await_state(system, "avro", "current")["warnings"])
    [record] = system.json("connectors", "peek", "avro")
    assert record["payload"]["n"] == 77


def test_a_condition_that_finds_nothing_is_on_the_overview_until_it_is_mended(system, tmp_path):
    def gauge():
        return system.router.metrics().value("keylane_connector_warnings", connector="wrapped")

    changes = [{"after": {"id": n}, "source": {"lsn": 900100 + n}, "op": "c"} for n in (1, 2)]
    envelopes = [{"schema": {"type": "struct", "fields": []}, "payload": it} for it in changes]
    with chromium() as browser:
        page = browser.new_page(base_url=system.api.url, viewport={"width": 360, "height": 700})
        page.goto(f"/login?token={system.token}")
        shown = page.locator("#connector-warnings")
        expect(shown).to_have_count(0)
        system.produce(full(system, "wrapped"), envelopes)
        expect(shown).to_contain_text("Connector wrapped: the condition's path input.op finds")
        expect(shown).to_contain_text("schema, payload. These are change events")
        wait_until(lambda: gauge() == 1)
        assert "`format: debezium`" in system.router.log and "900101" not in system.router.log

        shown.get_by_role("link").click()
        row = page.locator("#connector-wrapped")
        expect(row).to_contain_text("input.op finds nothing")
        expect(row.locator("[data-name=Lag]")).to_have_text("0")
        expect(row).to_contain_text("0:2")
        expect(page.locator("main")).to_contain_text(f"keylane connectors peek '{MARKUP}'")
        assert page.locator(".injected").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        for width in 1200, 1000:
            page.set_viewport_size({"width": width, "height": 700})
            brand, who = (page.locator(it).bounding_box() for it in (".brand", ".who"))
            assert who["y"] < brand["y"] + brand["height"]
            assert width < 1200 or page.locator("#top").bounding_box()["height"] < 60
            assert page.evaluate("document.documentElement.scrollWidth") == width

        page.goto("/")
        page.mouse.move(0, 0)
        mended = {"wrapped": (*CONNECTORS["wrapped"][:2], {"format": "debezium"})}
        system.write(files(system, CONNECTORS | mended), tmp_path)
        project = load_project(tmp_path)
        notes = rewinding.plan(system.settings, project, "wrapped", LONG_AGO).report.notes
        assert any("deploy it first" in note for note in notes)
        system.router.stop()
        system.router = start_router(system, tmp_path)
        refresh(page)
        expect(shown).to_have_count(0)
    assert gauge() == 0

    rewinding.rewind(system.settings, rewinding.plan(system.settings, project, "wrapped", LONG_AGO))
    assert outputs(system, "wrapped", 2).total() == 2
    assert not system.api.own_tracebacks and not system.router.own_tracebacks
