"""Schedules on real nodes, with a tick every second."""

import json
from collections import Counter
from datetime import datetime

import pytest
from support.backups import delete_topics, dump, restore
from support.waiting import wait_until, wait_until_blocking
from support.world import World

from keylane.store.database import open_connection

TOOL = """
import os, pathlib, time
from keylane import tool

@tool(read_only=True)
def note(payload, context):
    world = pathlib.Path(os.environ["WORLD"])
    with open(world / "calls", "a") as calls:
        print(context["agent_name"], payload["triggered_at"], file=calls)
    while (world / "hold").exists():
        time.sleep(0.02)
    return payload
"""
KAFKA_SIDE = "router", "scheduler", "health"


class Ticking(World):
    def project(self, agents=("aa",), fields=None, **config):
        for agent in agents:
            self.agent(
                agent, "", **{"tool_name": "job.note", "concurrency": None, **(fields or {})}
            )
        spec = {"type": "cron", "agents": agents, "config": {"schedule": "* * * * * *", **config}}
        self.write({"tools/job.py": TOOL, "connectors/job.yaml": json.dumps(spec)})

    def ticks(self, agent="aa"):
        """Those that have a completed run, in seconds."""
        own = (r for r in self.results() if (r["agent_name"], r["status"]) == (agent, "completed"))
        return sorted(
            int(datetime.fromisoformat(r["output"]["triggered_at"]).timestamp()) for r in own
        )

    def calls(self):
        path = self.world / "calls"
        return Counter(path.read_text().splitlines() if path.exists() else [])

    def count(self, table):
        return self.db.execute(f"select count(*) from {table}").fetchone()[0]

    def assert_no_gap_or_double(self, agents=("aa",)):
        """From the first tick until one that is yet to come."""
        [last] = self.db.execute("select now_us() / 1000000 + 1").fetchone()
        for agent in agents:
            wait_until(lambda a=agent: last in self.ticks(a), f"the present tick of {agent}")
            first = self.ticks(agent)[0]
            every = [*range(first, last + 1)]
            wait_until(lambda a=agent, e=every: {*e} <= {*self.ticks(a)}, f"all ticks of {agent}")
            assert [tick for tick in self.ticks(agent) if tick <= last] == every

    def stuck(self, ending):
        found = self.json("health", "--verdict", "stuck")
        return [each for each in found if each["run_id"].endswith(ending)]

    def recover(self):
        done = self.cli("recover")
        assert done.returncode == 0, done.stderr


@pytest.fixture
def ticking(services, tmp_path):
    with Ticking(services, tmp_path) as world:
        yield world


def test_ticks_run_and_a_skip_is_shown_everywhere_until_it_is_acknowledged(ticking):
    ticking.project(timezone="Asia/Kolkata", payload={"days": 7})
    node = ticking.start()
    first = ticking.results(1)[0]
    assert first["context"]["connector_id"] == "job"
    payload = dict(first["output"])
    assert payload.pop("triggered_at").endswith("+05:30")
    assert payload == {"trigger": "cron", "schedule": "* * * * * *", "days": 7}

    def state():
        return json.loads(node.get("/api/v1/schedules", ticking.token)[1])["items"][0]["state"]

    assert state() == "scheduled"
    long_ago = "update schedules set next_at = next_at - 600000000, revision = revision + 1"
    ticking.db.execute(long_ago)
    wait_until(lambda: state() == "skipped", "the skip")
    [report] = ticking.stuck(":skipped")
    assert report["action"] == "send what is still needed, and acknowledge"
    assert "needs a person" in node.get("/", ticking.token)[1]
    assert 'class="badge stuck"' in node.get("/connectors", ticking.token)[1]
    _, page = node.get(
        f"/verdict?workflow_id=keylane.schedules&run_id={report['run_id']}", ticking.token
    )
    assert "about ticks of a" in page and "Reported as queued" not in page
    [listed] = ticking.json("connectors", "list")
    [agent] = listed["agents"]
    assert agent["last_tick_at"] < agent["next_tick_at"] and agent["skipped"] > 500
    assert node.metrics().value("keylane_ticks_total", outcome="skipped") == agent["skipped"]
    ticking.json("health", report["run_id"], "--acknowledge", "ana")
    wait_until(lambda: state() == "scheduled", "the acknowledgement")
    ticks = ticking.ticks()
    assert len(set(ticks)) == len(ticks)
    assert not node.own_tracebacks


@pytest.mark.outage
def test_a_kill_at_each_commit_of_a_tick_neither_loses_nor_doubles_it(ticking):
    agents = "aa", "bb"
    ticking.project(agents, catch_up="all", missed_after=1)
    node = ticking.start("worker")
    wait_until(lambda: ticking.count("sent_ticks") >= 2, "ticks that no scheduler takes")

    # Inside the statement that sends one, which PostgreSQL goes on with.
    with open_connection(ticking.settings) as db, db.transaction():
        db.execute("select from schedules for update")
        wait_until_blocking(db, "a tick's statement")
        node.kill()
    # That tick is now in the outbox alone, the earlier ones are in Kafka, and no node is left.
    wait_until(lambda: ticking.count("outbox"), "its commit")
    wait_until(lambda: len(ticking.stuck(":overdue")) == 2, "the command's own look")

    # Decided by the scheduler, and not yet admitted.
    node = ticking.start(*KAFKA_SIDE)
    ticking.messages("dispatch", 2)
    node.kill()

    # In its call, while two nodes tick.
    (hold := ticking.world / "hold").touch()
    nodes = [ticking.start(wait=False), ticking.start("worker", wait=False)]
    wait_until(ticking.calls, "a call")
    nodes[1].wait_ready().kill()
    hold.unlink()
    ticking.assert_no_gap_or_double(agents)
    wait_until(lambda: not ticking.stuck(":overdue"), "the end of the alarms")


@pytest.mark.outage
def test_no_tick_runs_again_after_a_restore_and_none_is_lost_with_a_topic(ticking, tmp_path):
    ticking.project(catch_up="all")
    node = ticking.start()
    ticking.results(1)
    backup = dump(ticking, tmp_path / "dump")
    ticking.results(len(ticking.results()) + 4)
    node.stop()
    ran = ticking.calls()
    restore(ticking, backup)
    ticking.recover()

    node = ticking.start("worker")
    wait_until(lambda: ticking.count("sent_ticks") and not ticking.count("outbox"), "sent ticks")
    node.stop()
    delete_topics(ticking, "commands")
    ticking.recover()
    ticking.start()
    ticking.assert_no_gap_or_double()
    assert set(ticking.calls().values()) == {1} and ran.keys() < ticking.calls().keys()


@pytest.mark.outage
def test_ticks_behind_a_slow_run_follow_the_agents_rule(ticking):
    ticking.project(fields={"concurrency": {"key": "schedule", "on_conflict": "coalesce"}})
    (hold := ticking.world / "hold").touch()
    ticking.start()
    superseded = ticking.results(2)
    assert all(each["context"]["superseded_by_concurrency_rule"] for each in superseded)
    assert len(ticking.calls()) == 1
    hold.unlink()
    wait_until(lambda: len(ticking.ticks()) >= 2, "the next run")
