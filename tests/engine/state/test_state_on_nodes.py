"""State in PostgreSQL: through `kill -9`, and as an operator reads, clears and erases it."""

import json
import threading

import httpx
import pytest
from engine.state.counter import FILES
from support.backups import dump, restore
from support.waiting import wait_until
from support.world import World

from keylane.errors import NotFound
from keylane.operations import control
from keylane.operations.erasure import erasing
from keylane.operations.retention import sweep
from keylane.operations.state import states

HELD = ["before the write", "after the write", "in a call", "in middleware", "before the end"]
POINTS = [*HELD, "waiting", "ended"]


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("state")) as world:
        world.write(FILES)
        world.node = world.start("router", "scheduler", "api", wait=False)
        world.worker = world.start("worker")
        world.node.wait_ready()
        yield world


def value(world, agent, key):
    return states.show_state_of(world.db, agent, key).value


def release(world, sent):
    assert request(world, "POST", f"/api/v1/runs/{sent.run_id}/signals/go").is_success


def request(world, method, path, **query):
    headers = {"authorization": f"Bearer {world.token}"}
    return httpx.request(
        method, world.node.url + path, headers=headers, params=query, trust_env=False, timeout=60
    )


def forget_runs(world):
    sweep(world.db, world.artifacts, 0, threading.Event())


def test_a_kill_at_any_point_counts_each_run_once(world):
    lanes = {at: [world.send("flow", key=at, at=it) for it in (None, at, None)] for at in POINTS}
    for at in HELD:
        wait_until((world.world / f"{lanes[at][1].payload['id']}.held").exists, what=at)
        assert value(world, "flow", at)["runs"] == 1
    lanes["waiting"][1].reaches("waiting")
    lanes["ended"][2].reaches("completed")
    world.worker.kill()
    (world.world / "go").touch()
    world.worker = world.start("worker", wait=False)
    release(world, lanes["waiting"][1])
    for at, sent in lanes.items():
        assert [each.result()["output"] for each in sent] == [1, 2, 3], at
        booked = [each.payload["id"] for each in sent]
        assert value(world, "flow", at) == {"runs": 3, "booked": booked, "calls": 3, "afters": 3}
    assert "booked" not in json.dumps(world.results())

    reopened = control.reopen(world.db, lanes["ended"][0].run_id, "op").run_id
    [result] = wait_until(lambda: [it for it in world.results() if it["run_id"] == reopened])
    assert result["output"] == 1 and value(world, "flow", "ended")["runs"] == 3


def test_a_clear_wins_over_the_run_that_it_races_and_says_who_did_it(world):
    key, note = "<b>a/\0", "<i>\0"
    world.send("note", key=key, note=note).result()
    [listed] = request(world, "GET", "/api/v1/states", agent="note").json()["items"]
    assert (listed["key"], value(world, "note", key)) == (key, {"4": [note], "text": note})
    for path in ("/states", f"/states/{listed['state_id']}"):
        page = request(world, "GET", path)
        assert "&lt;b&gt;a/" in page.text and "<b>a" not in page.text and "<i>" not in page.text
    assert request(world, "DELETE", f"/api/v1/states/{listed['state_id']}").json()["cleared_by"]
    assert not states.list_states(world.db, "note")

    world.send("flow", key="raced").result()
    (racing := world.send("flow", key="raced", at="waiting")).reaches("waiting")
    done = world.cli("state", "clear", "flow", "raced", "--yes")
    assert racing.run_id in done.stderr
    release(world, racing)
    assert racing.result()["output"] == 2
    shown = world.json("state", "show", "flow", "raced")
    [dropped] = (it for it in racing.show()["history"] if it["event"] == "state_dropped")
    assert shown["value"] == {} and shown["cleared_by"] == dropped["detail"]["cleared_by"] != ""
    assert world.send("flow", key="raced").result()["output"] == 1
    assert value(world, "flow", "raced")["runs"] == 1
    with pytest.raises(NotFound, match="did you mean"):
        states.show_state_of(world.db, "flwo", "raced")


def test_it_outlives_its_runs_but_not_its_ttl(world):
    world.send("brief", key="k", note="a").result()
    world.send("brief", key="k", note="b").result()
    forget_runs(world)
    assert sorted(value(world, "brief", "k")["4"]) == ["a", "b"]
    world.db.execute("update states set expires_at = expires_at - 3600e6 where agent = 'brief'")
    assert world.send("brief", key="k", note="c").result()["output"] == {"4": ["c"], "text": "c"}
    world.db.execute("update states set expires_at = expires_at - 3600e6 where agent = 'brief'")
    forget_runs(world)
    assert not world.db.execute("select from states where agent = 'brief'").fetchall()


def test_an_erasure_finds_it_when_its_runs_are_gone_and_names_what_others_share(world):
    for key, person in [("hers", "ana"), ("ours", "ana"), ("ours", "bo"), ("ana", "bo")]:
        world.send("note", key=key, person=person, note=person).result()
    world.send("flow", key="ana").result()
    forget_runs(world)
    report = erasing.erase(world.settings, world.db, "ana", "op", all_agents=True, patience=0)
    assert (report.runs, report.states, report.ok) == (0, 2, False)
    assert "Still stored: the state of note 'ours'" in report.message
    assert {it.key for it in states.list_states(world.db, "note")} == {"ours", "ana"}
    with pytest.raises(NotFound):
        value(world, "flow", "ana")


@pytest.mark.outage
def test_a_recovery_names_the_states_that_a_dump_has_set_back(services, tmp_path):
    with World(services, tmp_path) as world:
        world.write(FILES)
        node = world.start()
        for key in ("same", "older"):
            world.send("note", key=key, note="a").result()
        backup = dump(world, tmp_path / "dump")
        for key in ("older", "older", "lost"):
            world.send("note", key=key, note="b").result()
        node.stop()
        vars(world).pop("db", None)
        restore(world, backup)
        for _ in range(2):  # it may be cut off, and run again
            done = world.cli("recover", "--json")
            stale = json.loads(done.stdout)["stale_states"]
            assert {it["key"]: it["missed_runs"] for it in stale} == {"lost": 1, "older": 2}
            assert "older than their results" in done.stderr
        assert len([it for it in world.json("state", "list") if it["missed_runs"]]) == 2
        world.start()
        (sent := world.send("note", key="older", note="c")).result()
        assert "A restore lost what 2 run(s)" in world.cli("runs", "logs", sent.run_id).stdout
