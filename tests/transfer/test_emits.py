"""Emitted records on their way to users' topics, with real processes. Most tests share a node."""

import json
from contextlib import contextmanager

import pytest
from confluent_kafka.admin import NewTopic
from support.backups import dump, restore
from support.system import System
from support.waiting import wait_until

from keylane.artifacts.store import Artifacts
from keylane.journal.changes import Change, Emit
from keylane.operations import control, waits
from keylane.operations.audit import show_run
from keylane.operations.queries import rows_of
from keylane.store.arguments import commit_arguments, commit_query
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL
from keylane.streams.output import key_hash
from keylane.streams.topics import set_config

PROJECT = {
    "agents/flow.yaml": """
        name: flow
        description: Emits what it is told to.
        type: workflow
        workflow: main.flow
        max_concurrent_runs: 20
        concurrency: {key: who}
        health: {deliverable: c.fine, stuck_after: 3}
    """,
    "checks/c.py": "def fine(output, context):\n    return True\n",
    "workflows/main.py": """
        from pathlib import Path
        from keylane import PermanentError, tool

        @tool(read_only=True)
        def gate(path: str):
            if not Path(path).exists():
                raise PermanentError("shut")

        async def flow(run, payload):
            try:
                for each in payload["steps"]:
                    if each == "wait":
                        await run.signal("go")
                    elif isinstance(each, str):
                        await run.call(gate, each)
                    else:
                        await run.emit(**each)
            finally:
                for each in payload.get("last", ()):
                    await run.emit(**each)
    """,
}
# Kafka takes a batch, and PostgreSQL is not told until the test lets go of the lock.
HOLD_DELETES = """
    create function held() returns trigger language plpgsql as $$ begin
        perform pg_advisory_xact_lock(hashtext(current_schema()), 7);
        raise 'lost' using errcode = '57P01';
    end $$;
    create trigger held before delete on emits for each row execute function held();
    select pg_advisory_lock(hashtext(current_schema()), 7);
"""
REPEAT_OUTBOX = """
    create function twice() returns trigger language plpgsql as $$ begin
        insert into outbox (parcel) values (new.parcel); return null;
    end $$;
    create trigger twice after insert on outbox for each row when (pg_trigger_depth() = 0)
    execute function twice();
"""


class Emitting(System):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.source = self.topic("in", partitions=1)
        connector = {"mode": "inbound", "agents": ["flow"], "config": {"topic": self.source}}
        self.write(PROJECT | {"connectors/in.yaml": json.dumps(connector)})
        self._sent = 0

    def send(self, *steps, headers=None, **fields):
        """The run's id, once it has one."""
        self._sent += 1
        event = {"who": f"k{self._sent}", "steps": steps} | fields
        self.produce(self.source, [event], headers=headers)
        query = "select run_id from runs where key = %s"
        return wait_until(lambda: self.ask(query, [json.dumps(event["who"])]), what="the run")

    def ask(self, *query):
        with connect(self.settings) as db:
            return scalar(db, *query)

    def show(self, run_id):
        with connect(self.settings) as db:
            return show_run(db, run_id)

    def signal(self, run_id):
        with connect(self.settings) as db:
            waits.signal(db, Artifacts(self.settings), run_id, "go", b"null", "test")

    def retry(self, run_id):
        self.verdict(run_id, "failed")
        with connect(self.settings) as db:
            return control.retry(db, run_id, "test").run_id

    def verdict(self, run_id, name):
        def found():
            record = self.verdicts().get(run_id, {})
            return record.get("verdict") == name and record

        return wait_until(found, what=f"the verdict {name}")

    def all_of(self, topic):
        """Its values, up to a record that is written now."""
        self.produce(topic, ["end"])
        wait_until(lambda: "end" in self.read(topic), what="the end")
        return self.read(topic)[:-1]

    def drained(self):
        wait_until(lambda: not self.ask("select count(*) from emits"), what="the records to go")

    @contextmanager
    def deletes_held(self):
        with connect(self.settings) as db:
            db.execute(HOLD_DELETES)
            yield
            db.execute("select pg_advisory_unlock_all()")
            db.execute("drop function held cascade")


def numbers(topic, *span, **fields):
    return [{"topic": topic, "value": n, **fields} for n in range(*span)]


@pytest.fixture(scope="module")
def shared(services, tmp_path_factory):
    with Emitting(services, tmp_path_factory.mktemp("emits")) as system:
        system.start()
        yield system
        assert not system.nodes[-1].own_tracebacks


@pytest.fixture
def own(services, tmp_path):
    with Emitting(services, tmp_path) as system:
        yield system


def test_a_consumer_has_the_records_while_the_run_waits(shared):
    topic, keys = shared.topic("out", partitions=5), [f"key-{n}" for n in range(10)]
    run_id = shared.send(
        *({"topic": topic, "value": {"n": 2**70}, "key": k, "headers": {"h": k}} for k in keys),
        {"topic": topic, "value": None, "key": 42},
        "wait",
    )
    messages = {message.key(): message for message in shared.messages(topic, 11)}

    assert messages.pop(b"42").value() is None
    for key, message in messages.items():
        assert (message.value(), message.headers()) == (b'{"n":%d}' % 2**70, [("h", key)])
        assert message.partition() == key_hash(key) % 5
    shared.verdict(run_id, "waiting")
    shared.signal(run_id)
    shared.verdict(run_id, "healthy_complete")
    assert [effect.state for effect in shared.show(run_id).effects] == ["verified"] * 11
    assert all(message.key() != b"42" for message in shared.messages("results"))


def test_a_missing_topic_holds_up_only_its_own_records_and_is_not_green(shared):
    late, other = f"late-{shared.environment}", shared.topic("other", partitions=1)
    run_id = shared.send(*numbers(late, 5), *numbers(other, 3))
    node = shared.nodes[-1]

    assert shared.read(other, 3) == [0, 1, 2]
    assert f"still waits for topic {late}" in shared.verdict(run_id, "uncertain")["reason"]
    assert run_id in [result["run_id"] for result in shared.results()]
    assert "healthy_complete" not in [
        each["verdict"] for each in shared.read("verdicts") if each["run_id"] == run_id
    ]
    wait_until(lambda: node.metrics().value("keylane_consumer_lag", topic=late) == 5)
    assert node.metrics().value("keylane_topic_blocked", role="emit", topic=late) == 1
    assert any("takes no emitted" in line and late in line for line in node.log.splitlines())
    assert node.get("/readyz")[0] == 200
    effect = json.loads(node.get(f"/api/v1/runs/{run_id}", shared.token)[1])["effects"][0]
    assert (effect["state"], "Unknown topic" in effect["evidence"]) == ("waiting", True)
    assert effect["evidence"] in node.get(f"/runs/{run_id}", shared.token)[1]

    shared.admin.create_topics([NewTopic(late, 1)])[late].result()
    shared.verdict(run_id, "healthy_complete")
    assert shared.all_of(late) == [0, 1, 2, 3, 4]
    wait_until(lambda: not node.metrics().value("keylane_consumer_lag", topic=late))


def test_a_rejected_record_is_a_dead_letter_that_is_replayed_once(shared):
    config = {"max.message.bytes": "2000", "cleanup.policy": "compact"}
    topic = shared.topic("strict", partitions=1, config=config)
    large = {"topic": topic, "value": ["x" * 3000], "key": "big", "headers": {"h": "v"}}
    with shared.deletes_held():  # so that the others come as one batch
        shared.send(*numbers(topic, 1, key="k"))
        shared.read(topic, 1)
        steps = *numbers(topic, 1, 2, key="k"), large, *numbers(topic, 9, 10)
        run_id = shared.send(*steps, *numbers(topic, 2, 3, key="k"))
        wait_until(lambda: shared.show(run_id).status == "completed")

    assert shared.read(topic, 3) == [0, 1, 2]
    wait_until(lambda: "rejected a record" in shared.verdict(run_id, "uncertain")["reason"])
    states = [effect.state for effect in shared.show(run_id).effects]
    assert states == ["verified", "rejected", "rejected", "verified"]
    letters = {each["key"]: each for each in shared.json("dead-letters", "list")}
    assert {(each["run_id"], each["role"]) for each in letters.values()} == {
        (run_id, f"emit.{topic}")
    }
    assert "no key" in letters[None]["reason"]
    ids = letters["big"]["letter_id"], letters[None]["letter_id"]
    refusals = " ".join(shared.cli("dead-letters", "replay", *ids).stdout.split())
    assert "still too large" in refusals and "Dismiss" in refusals
    wait_until(lambda: "dismiss the dead letter" in str(shared.verdict(run_id, "uncertain")))

    set_config(shared.admin, topic, "max.message.bytes", "100000")
    set_config(shared.admin, topic, "cleanup.policy", "delete")
    wait_until(lambda: shared.cli("dead-letters", "replay", ids[0]).returncode == 0)
    assert shared.cli("dead-letters", "replay", ids[0]).returncode != 0
    wait_until(lambda: shared.cli("dead-letters", "replay", ids[1]).returncode == 0)
    shared.verdict(run_id, "healthy_complete")
    assert shared.all_of(topic) == [0, 1, 2, large["value"], 9]
    assert shared.messages(topic)[3].headers() == [("h", b"v")]
    assert {effect.state for effect in shared.show(run_id).effects} == {"verified"}


def test_a_retry_is_green_only_once_the_records_that_it_inherits_are_written(shared, tmp_path):
    late, gate = f"inherited-{shared.environment}", tmp_path / "gate"
    small = shared.topic("small", partitions=1, config={"max.message.bytes": "2000"})
    first = shared.send(*numbers(late, 2), {"topic": small, "value": ["x" * 3000]}, str(gate))
    second = shared.retry(first)
    shared.verdict(second, "failed")
    gate.touch()
    third = shared.retry(second)

    wait_until(lambda: "rejected a record" in shared.verdict(third, "uncertain")["reason"])
    set_config(shared.admin, small, "max.message.bytes", "100000")
    [letter] = [each for each in shared.json("dead-letters", "list") if each["run_id"] == first]
    wait_until(lambda: shared.cli("dead-letters", "replay", letter["letter_id"]).returncode == 0)
    wait_until(lambda: "still waits" in shared.verdict(third, "uncertain")["reason"])
    assert [each.state for each in shared.show(third).effects] == ["waiting"] * 2 + ["verified"]
    told = [each["verdict"] for each in shared.read("verdicts") if each["run_id"] == third]
    assert "healthy_complete" not in told

    shared.admin.create_topics([NewTopic(late, 1)])[late].result()
    shared.verdict(third, "healthy_complete")
    assert [shared.verdict(id, "failed")["resolved_by"] for id in (first, second)] == [third] * 2
    assert shared.all_of(late) == [0, 1]
    assert shared.ask("select count(*) from inherited_emits") == 0


def test_a_run_that_ends_before_it_hears_of_its_erasure_publishes_no_key(shared):
    run_id = shared.send("wait")
    wait_until(lambda: shared.show(run_id).status == "waiting")
    with connect(shared.settings) as db:  # as if removed at once, so that nothing cancels it
        db.execute(
            "with begun as (insert into erasures (erased_at, erased_by, topics) "
            "values (now_us(), 'test', '[]') returning id) "
            "insert into erased_runs select %s, id, now_us() from begun",
            [run_id],
        )
    shared.signal(run_id)
    [result] = wait_until(lambda: [each for each in shared.results() if each["run_id"] == run_id])
    assert (result["status"], result["key"]) == ("completed", None)


def test_an_erasure_takes_waiting_records_and_letters_but_lets_handlers_emit(shared):
    missing, out = f"never-{shared.environment}", shared.topic("farewell", partitions=1)
    strict = shared.topic("keyed", config={"cleanup.policy": "compact"})
    steps = *numbers(missing, 1), *numbers(strict, 1), "wait"
    run_id = shared.send(*steps, who="ana", last=numbers(out, 1))
    wait_until(lambda: [e.state for e in shared.show(run_id).effects] == ["waiting", "rejected"])
    shared.produce(shared.source, [{"who": "ana", "steps": []}])
    queued = wait_until(lambda: shared.ask("select run_id from live where state = 'queued'"))

    assert shared.cli("erase", "--key", "ana", "--yes").returncode == 0
    assert shared.all_of(out) == [0]
    ids = run_id, queued
    ends = wait_until(lambda: (r := [e for e in shared.results() if e["run_id"] in ids])[1:] and r)
    assert [(each["status"], each["key"]) for each in ends] == [("cancelled", None)] * 2
    assert shared.ask("select count(*) from emits") == 0
    assert run_id not in [each["run_id"] for each in shared.json("dead-letters", "list", "--all")]


def test_rows_that_come_again_after_a_kill_are_not_written_again(shared):
    topic = shared.topic("once", partitions=1)
    with shared.deletes_held():
        run_id = shared.send(*numbers(topic, 20), "wait", *numbers(topic, 20, 25))
        shared.read(topic, 1)
        wait_until(lambda: shared.show(run_id).status == "waiting")
        shared.nodes[-1].kill()
    assert shared.ask("select count(*) from emits") == 20
    shared.start()
    shared.signal(run_id)

    shared.verdict(run_id, "healthy_complete")
    assert shared.all_of(topic) == list(range(25))


def test_a_commit_that_is_sent_again_stores_its_records_once(settings):
    migrate(settings)
    changes = [Change("r", emits=tuple(Emit(id, "r", "a", "t", 1, b"x") for id in "cab"))]
    with connect(settings) as db:
        worker = {"deployment": "d", "agents": "[]", "name": "test", "lease": 10**9}
        db.execute(SQL["introduce_deployment"], worker)
        head = scalar(db, SQL["register_worker"], worker), 1, 0, False
        arguments = *head, *commit_arguments(changes), *commit_query(changes)[1]
        for stored in (["c", "a", "b"], []):
            db.execute(SQL["commit_with_emits"], arguments)
            assert [row.id for row in rows_of(db, "name_emits", ids=None)] == stored
            db.execute("delete from emits")

        rows_of(db, "remember_emits", ids=["a"], run_ids=[None], rejected=[True])
        for age, left in [(10**9, 1), (-1, 0)]:
            rows_of(db, "forget_emits", age=age)
            assert len(rows_of(db, "read_deliveries", ids=["a"])) == left


@pytest.mark.outage
def test_kills_of_every_role_and_repeated_outbox_rows_repeat_and_lose_nothing(own):
    topics = [own.topic(name, partitions=1) for name in "ab"]
    roles = [("worker",), ("api",), ("scheduler", "router", "health")]
    nodes = [own.start(*each) for each in roles]
    with connect(own.settings) as db:
        db.execute(REPEAT_OUTBOX)
    runs = []
    for turn in range(6):
        for _ in range(3):
            steps = [{"topic": topics[n % 2], "value": [len(runs), n]} for n in range(300)]
            runs.append(own.send(*steps))
        own.read(topics[0], 450 * turn + 1)
        nodes[turn % 3].kill()
        nodes[turn % 3] = own.start(*roles[turn % 3])

    own.results(len(runs))
    own.drained()
    for side, topic in enumerate(topics):
        written = own.all_of(topic)
        for number in range(len(runs)):
            assert [n for run, n in written if run == number] == list(range(side, 300, 2))
    assert any("lease_lost" in [line.event for line in own.show(id).history] for id in runs)
    for run_id in runs:
        own.verdict(run_id, "healthy_complete")


@pytest.mark.outage
def test_a_frozen_node_writes_nothing_again_when_it_wakes(own):
    topic = own.topic("out", partitions=1)
    first = own.start("api")
    own.start("scheduler", "router", "health")
    worker = own.start("worker")
    run_id = own.send(*numbers(topic, 3000))
    for turn, node in enumerate([first, worker, first, worker]):
        count = len(own.read(topic, 1))
        node.freeze()
        if node is first:
            own.read(topic, min(count + 100, 3000))
        else:
            wait_until(lambda: not own.ask("select count(*) from emits"), what=f"turn {turn}")
        node.thaw()
    own.verdict(run_id, "healthy_complete")
    assert own.all_of(topic) == list(range(3000))


@pytest.mark.outage
def test_more_topics_than_writers_all_get_their_records(own):
    topics = [own.topic(f"t{n}", partitions=1) for n in range(36)]
    own.start()
    missing = [{"topic": f"no{n}-{own.environment}", "value": 0} for n in range(40)]
    own.send(*missing, *({"topic": t, "value": n} for n in range(2) for t in topics))
    assert [own.read(topic, 2) for topic in topics] == [[0, 1]] * 36


@pytest.mark.outage
def test_a_restored_database_emits_nothing_twice(own, tmp_path):
    late, out = f"late-{own.environment}", own.topic("out", partitions=1)
    node = own.start()
    run_id = own.send(*numbers(late, 3), "wait", *numbers(out, 3), "wait", *numbers(out, 3, 4))
    wait_until(lambda: own.show(run_id).status == "waiting")
    backup = dump(own, tmp_path / "dump")
    own.admin.create_topics([NewTopic(late, 1)])[late].result()
    own.signal(run_id)
    own.read(out, 3)
    own.drained()
    own.verdict(own.send(*numbers(late, 3, 4), *numbers(out, 9, 10)), "healthy_complete")
    node.kill()

    restore(own, backup)
    assert own.cli("recover").returncode == 0
    own.start()
    own.signal(run_id)
    own.signal(run_id)
    own.verdict(run_id, "healthy_complete")
    assert (own.all_of(late), own.all_of(out)) == ([0, 1, 2, 3], [0, 1, 2, 9, 3])
