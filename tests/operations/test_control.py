"""Cancelling, pausing and listing runs."""

import pytest
from support.world import World

from keylane.operations import control


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("world")) as world:
        for tool in ("plain", "reading", "hasty"):
            world.agent(tool, tool, max_concurrent_runs=1)
        world.agent("plain-async", "plain_async")
        world.agent("merging", "plain", "coalesce")
        world.agent("patient", "plain", retry_options={"initial_delay": 600, "max_delay": 600})
        world.agent("pausable", "plain")
        world.agent("listed", "plain", "drop")
        world.start()
        yield world


def cancel(world, sent):
    sent.show()
    return control.cancel(world.db, sent.run_id, "ana")


def test_a_waiting_run_is_cancelled_without_starting_and_its_lane_keeps_its_order(world):
    first = world.send("plain", "gate").started()
    second, third, fourth = (world.send("plain", key=first.key) for _ in range(3))
    assert world.json("runs", "cancel", third.run_id)[0]["status"] == "cancelled"
    assert (third.result()["status"], third.result()["started_at"]) == ("cancelled", None)
    third.judged("cancelled")
    assert second.log() == fourth.log() == []
    first.open()
    assert second.result()["ended_at"] < fourth.result()["started_at"]
    assert third.log() == []
    refused = world.cli("runs", "cancel", third.run_id, "no-such-run")
    assert refused.returncode == 1
    assert "is cancelled" in refused.stderr
    assert "No run has the id no-such-run" in refused.stderr


def test_a_cancelled_coalesce_waiter_makes_room_for_the_next(world):
    first = world.send("merging", "gate").started()
    waiter = world.send("merging", key=first.key)
    cancel(world, waiter)
    assert "superseded_by" not in waiter.result()["context"]
    last = world.send("merging", key=first.key)
    first.open()
    assert last.result()["status"] == "completed"


def test_a_reading_call_is_abandoned(world):
    sent = world.send("reading", "gate").started()
    successor = world.send("reading", key=sent.key)
    cancel(world, sent)
    assert sent.result()["status"] == "cancelled"
    assert successor.result()["status"] == "completed"
    sent.open().judged("cancelled")


def test_a_writing_thread_keeps_the_key_until_it_returns(world):
    sent = world.send("plain", "gate").started()
    successor, other = world.send("plain", key=sent.key), world.send("plain")
    cancel(world, sent)
    assert other.result()["status"] == "completed"  # on the only slot
    assert (sent.show()["status"], successor.log()) == ("waiting", [])
    assert sent.open().result()["status"] == "cancelled"
    assert sent.show()["effects"][0]["state"] == "verified"
    assert successor.result()["status"] == "completed"


def test_an_interrupted_write_stays_unknown(world):
    running = world.send("plain-async", "gate").started()
    suspended = world.send("hasty", "gate")
    suspended.judged("uncertain_effect")
    suspended.reaches("waiting")
    for sent in (running, suspended):
        cancel(world, sent)
        assert sent.result()["status"] == "cancelled"
        assert sent.judged("uncertain_effect")
    listed = {each["run_id"] for each in world.json("effects", "list")}
    assert {running.run_id, suspended.run_id} <= listed


def test_a_run_in_backoff_is_waiting_and_can_be_cancelled(world):
    sent = world.send("patient", "transient")
    sent.judged("waiting")
    sent.reaches("waiting")
    assert cancel(world, sent).status == "cancelled"
    assert sent.result()["status"] == "cancelled"
    history = [(line["event"], line["detail"].get("by")) for line in sent.show()["history"]]
    assert ("cancel", "ana") in history


def test_a_paused_agent_admits_events_and_starts_none(world):
    started = world.send("pausable", "gate").started()
    world.json("agents", "pause", "pausable")
    held = [world.send("pausable") for _ in range(2)]
    assert [sent.show()["status"] for sent in held] == ["queued", "queued"]
    assert started.open().result()["status"] == "completed"
    [agent] = [each for each in world.json("agents", "list") if each["agent_name"] == "pausable"]
    assert (agent["paused"], agent["queued"], agent["running"]) == (True, 2, 0)
    world.json("agents", "resume", "pausable")
    assert [sent.result()["status"] for sent in held] == ["completed", "completed"]
    assert "pausable" in world.cli("agents", "pause", "pausible").stderr


def test_runs_are_listed_by_agent_status_and_key(world):
    active = world.send("listed", "gate", key=42).started()
    dropped, other = world.send("listed", key="42"), world.send("listed", "permanent")
    dropped.reaches("cancelled"), other.reaches("failed")

    def listed(*options):
        return [run["run_id"] for run in world.json("runs", "list", "--agent=listed", *options)]

    assert listed() == [other.run_id, dropped.run_id, active.run_id]
    assert listed("--key=42") == [dropped.run_id, active.run_id]
    assert listed("--status=running") == [active.run_id]
    assert listed("--status=failed", "--limit=1") == [other.run_id]
    shown = world.json("runs", "show", dropped.run_id)
    assert shown["context"]["dropped_by_concurrency_rule"] is True
    assert shown["steps"] == []
    assert "script.plain" in world.cli("runs", "show", active.open().run_id).stdout
