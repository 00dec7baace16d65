"""Triggers on real services: from a model, and from each place where users' code runs."""

import json

import pytest
from agents.triggers.trigger_project import FILES, ask
from support.chats import Chats
from support.provider import calls, says
from support.waiting import wait_until
from support.world import Sent

from keylane.operations import control, waits


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("triggers")) as world:
        world.write(FILES)
        world.start(env={"KEYLANE_MAX_PROCESSES": "1", "KEYLANE_LEASE_SECONDS": "15"})
        yield world


def children_of(world, *parents):
    query = "select run_id from children where parent = any (%s)"
    return [row[0] for row in world.db.execute(query, [[each.run_id for each in parents]])]


def run_of(world, run_id):
    return Sent(world, run_id, {"key": None})


def approve(world, run_id):
    def own():
        return [each for each in waits.list_approvals(world.db) if each.run_id == run_id]

    waits.decide_approval(world.db, wait_until(own)[0].resume_token, True, "ana")


def test_code_gets_every_answer_wherever_it_runs(world):
    asks = [
        ask("echo", '{"n": 1}'),
        ask("echo", [1, 2]),
        ask("isolated-echo", "hello"),
        ask("frail"),
        ask("gated"),
        ask("nap", {"seconds": 600}, timeout_seconds=0.2),
        ask("echo", wait_for_response=False),
        ask("echo", delay={"s": 0.5}),
    ]
    for parent in [world.send(agent, asks=asks) for agent in ("task", "thread", "isolated")]:
        answers = parent.result()["output"]
        assert [(each.get("status"), each.get("response")) for each in answers] == [
            ("completed", {"n": 1}),
            ("completed", {"message": [1, 2]}),
            ("completed", {"message": "hello"}),
            ("failed", None),
            ("awaiting_approval", None),
            ("timeout", None),
            (None, None),
            ("scheduled", None),
        ]
        assert "broken" in answers[3]["error"]
        assert sorted(each["run_id"] for each in answers) == sorted(children_of(world, parent))
        gated, napping, *unawaited = (run_of(world, each["run_id"]) for each in answers[4:])
        approve(world, gated.run_id)
        assert {each.result()["status"] for each in (gated, *unawaited)} == {"completed"}
        napping.reaches("waiting")


def test_a_tool_that_runs_again_finds_its_children(world):
    asks = [ask("echo", {"n": n}) for n in (1, 2, 2)]
    stumbled = world.send("stumbling", asks=asks, then="stumble")
    assert [each["response"]["n"] for each in stumbled.result()["output"]] == [1, 2, 2]
    assert len(children_of(world, stumbled)) == 3

    failed = world.send("surrounded", asks=[ask("echo"), ask("frail")], then="break")
    assert failed.result()["status"] == "failed"
    before = children_of(world, failed)
    retry = run_of(world, control.retry(world.db, failed.run_id, "ana").run_id)
    responses = [each["response"] for each in retry.result()["output"]]
    assert responses == [{"from": "middleware"}, {}, "mended", {"from": "hook"}]
    after = children_of(world, failed, retry)
    assert len(after) == 4
    assert set(before) < set(after)


def test_a_cancel_reaches_the_child_of_a_waiting_thread_and_a_timeout_does_not(world):
    asks = [ask("nap", {"seconds": 600}, timeout_seconds=600)]
    parent, impatient = world.send("thread", asks=asks), world.send("impatient", asks=asks)
    assert impatient.result()["output"] == "gave up"
    [child] = wait_until(lambda: children_of(world, parent))
    run_of(world, child).reaches("waiting")
    control.cancel(world.db, parent.run_id, "ana")
    assert parent.result()["status"] == run_of(world, child).result()["status"] == "cancelled"
    run_of(world, *children_of(world, impatient)).reaches("waiting")


def test_a_call_cannot_await_its_own_slot(world):
    assert "cycle of slots" in world.error("lone", asks=[ask("lone", {"asks": []})])


def test_a_model_waits_without_its_slot(world):
    def reply(request):
        if request.roles == ["user"]:
            asks = json.loads(request.texts[0])["asks"]
            return calls(*(("trigger_agent", each) for each in asks))
        return says(" ".join(json.loads(each)["status"] for each in request.texts[2:]))

    world.script("model", reply)
    first = world.send("model", asks=[ask("echo", {"gate": "first"}, timeout_seconds=600)])
    first.reaches("waiting")
    asks = [ask("gated"), ask("frail"), ask("nap", {"seconds": 600}, timeout_seconds=0.2)]
    second = world.send("model", asks=asks)
    assert second.result()["output"] == "awaiting_approval failed timeout"
    (world.world / "first").touch()
    assert first.result()["output"] == "completed"
    first.judged("unverified")  # nothing is left in doubt
