"""Approvals, signals and sleeps, and what they report to the health aggregator."""

import json
import time
from datetime import datetime

import pytest
from support.flows import approve, called, flow, signal, tokens
from support.waiting import wait_until
from support.world import World

from keylane.errors import Conflict
from keylane.operations import waits
from keylane.store.database import connect, listen

ASK = """
    async def flow(run, payload):
        try:
            decision = await run.approval("Go?", owner="ana", timeout=payload.get("timeout", 600))
        except Rejected as rejection:
            return str(rejection)
        await run.call(write, "approved")
        return decision
"""
PAY = """
    async def flow(run, payload):
        calls = [run.call(write, what) for what in payload["calls"]]
        return [str(each) for each in await asyncio.gather(*calls, return_exceptions=True)]
"""
LISTEN = """
    async def flow(run, payload):
        await run.call(slow_write, "first")
        try:
            return [await run.signal("go", timeout=payload.get("timeout", 600)) for _ in "ab"]
        except WaitTimeout:
            return "silence"
"""
NAP = """
    async def flow(run, payload):
        await run.call(write, "one")
        await run.sleep(payload["seconds"])
        await run.call(write, "two")
        await asyncio.sleep(0.1)
        await run.call(write, "three")
"""
BESIDE = """
    async def flow(run, payload):
        async def gated():
            await run.approval("Go?")
            await run.call(write, "approved")

        await asyncio.gather(run.call(slow_write, "slow"), gated())
"""
RULES = {"tools": [{"acts.write": "param.what != 'small'"}], "owner": "bo", "notify": "acts.tell"}


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("waits")) as world:
        world.write(flow("ask", ASK) | flow("pay", PAY, approval=RULES) | flow("listen", LISTEN))
        world.write(flow("nap", NAP, max_concurrent_runs=1, timeout=5) | flow("beside", BESIDE))
        rules = {"tools": [{"script.plain": "param.payload.amount > 10"}], "message": "Pay?"}
        world.agent("strict", "plain", approval=rules)
        world.agent("lenient", "plain", approval=rules | {"on_rejection": "continue"})
        world.start("router", "scheduler", "worker", "health")
        yield world


def test_an_approval_is_decided_once_and_the_history_says_by_whom(world):
    sent = world.send("ask")
    [token] = tokens(sent)
    sent.judged("waiting")
    [listed] = [a for a in world.json("approvals", "list") if a["run_id"] == sent.run_id]
    assert (listed["resume_token"], listed["owner"], listed["message"]) == (token, "ana", "Go?")

    env = {"LOGNAME": "carol"}
    assert world.cli("approvals", "approve", token, "--reason=fine", env=env).returncode == 0
    assert sent.result()["output"] == {"by": "carol", "reason": "fine"}
    [line] = [line for line in sent.show()["history"] if line["event"] == "approved"]
    assert line["detail"]["by"] == "carol" and line["at"]

    record = sent.show()
    for given, message in ((token, "already decided: approved, by carol"), ("no", "No approval")):
        refused = world.cli("approvals", "reject", given)
        assert refused.returncode == 1 and message in refused.stderr
    assert sent.show() == record and len(sent.log("approved")) == 1

    sent.judged("unverified")
    opened, closed = sent.receipts("wait")
    assert (opened["owner"], opened["resume_token"], closed["state"]) == ("ana", token, "closed")
    assert [receipt["state"] for receipt in sent.receipts("effect")] == ["attempted", "verified"]
    assert [receipt["milestone"] for receipt in sent.receipts("progress")] == ["acts.write"]
    assert sent.key not in json.dumps(sent.receipts())


def test_an_approval_past_its_deadline_counts_as_rejected(world):
    sent = world.send("ask", timeout=0.3)
    assert "did not come before its deadline" in sent.result()["output"]
    with pytest.raises(Conflict, match="expired at"):
        waits.decide_approval(world.db, sent.show()["waits"][0]["resume_token"], True, "ana")
    assert not sent.log("approved")


def test_a_decision_that_races_the_deadline_counts_exactly_if_it_was_accepted(world):
    accepted = {}
    runs = [world.send("ask", timeout=1.5) for _ in range(16)]
    found = [wait_until(lambda sent=sent: sent.show()["waits"])[0] for sent in runs]
    for number, (sent, wait) in enumerate(zip(runs, found, strict=True)):
        # From 16 ms before the deadline to 14 ms after it. Either answer is right.
        time.sleep(max(0, wait["deadline"].timestamp() + (number - 8) * 0.002 - time.time()))
        try:
            accepted[sent] = bool(waits.decide_approval(world.db, wait["resume_token"], True, "a"))
        except Conflict:
            accepted[sent] = False
    for sent in runs:
        assert isinstance(sent.result()["output"], dict) == accepted[sent]
        assert len(sent.log("approved")) == accepted[sent]


def test_gated_calls_have_a_token_each_and_the_owner_is_told(world):
    sent = world.send("pay", calls=["big", "small", "huge"])
    big, huge = tokens(sent, 2)
    told = {e["token"]: (e["owner"], e["tool"], e["arguments"]) for e in called(sent, "told", 2)}
    assert told == {
        big: ("bo", "acts.write", {"what": "big"}),
        huge: ("bo", "acts.write", {"what": "huge"}),
    }
    waits.decide_approval(world.db, huge, True, "bo")
    called(sent, "huge")
    assert tokens(sent) == [big]
    waits.decide_approval(world.db, big, False, "bo", "too much")
    assert sent.result()["output"] == ["the approval was rejected by bo: too much", "small", "huge"]
    assert [len(sent.log(what)) for what in ("big", "small", "huge", "told")] == [0, 1, 1, 2]


def test_a_tool_agents_condition_and_what_a_rejection_leads_to(world):
    small, unreadable = world.send("strict", amount=5), world.send("strict", amount="lots")
    failing, continuing = world.send("strict", amount=50), world.send("lenient", amount=50)
    assert small.result()["status"] == "completed" and not small.show()["waits"]
    assert approve(world, unreadable).result()["output"] == "done"
    assert approve(world, failing, False).result()["status"] == "failed"
    assert approve(world, continuing, False).result()["status"] == "completed"
    assert not failing.log() and not continuing.log()


def test_a_decision_reaches_a_run_whose_other_branch_is_executing(world):
    sent = world.send("beside")
    called(sent, "slow")
    waits.decide_approval(world.db, sent.show()["waits"][0]["resume_token"], True, "ana")
    called(sent, "approved")
    assert sent.open().result()["status"] == "completed"


def test_signals_are_kept_until_the_run_waits_and_arrive_in_order(world):
    sent = world.send("listen")
    called(sent, "first")
    assert world.json("signal", sent.run_id, "go", '{"n": 1}')[0]["awaited"] is False
    sent.open()
    wait_until(lambda: len(sent.show()["waits"]) == 2, what="the second wait")
    large = "\0é" * 50_000
    signal(world, sent, value=json.dumps(large).encode())
    assert sent.result()["output"] == [{"n": 1}, large]
    with pytest.raises(Conflict, match="takes no signal"):
        signal(world, sent)


def test_a_commit_that_finds_a_kept_signal_is_followed_by_its_wake(world):
    sent = world.send("listen")
    called(sent, "first")
    with connect(world.settings) as db:
        listen(db, world.settings)
        signal(world, sent)
        sent.open()
        assert "mail" in (notice.payload for notice in db.notifies(timeout=60))
    signal(world, sent)
    assert sent.result()["status"] == "completed"


def test_a_signal_that_does_not_come_raises_in_the_workflow(world):
    assert world.send("listen", timeout=0.2).open().result()["output"] == "silence"


def test_a_sleeping_run_keeps_its_key_but_not_its_slot_and_spends_no_timeout(world):
    first = world.send("nap", key="k", seconds=5.2)
    second, other = world.send("nap", key="k", seconds=0), world.send("nap", seconds=0)
    results = [sent.result() for sent in (first, second, other)]
    assert [result["status"] for result in results] == ["completed"] * 3
    assert other.log("one")[0]["at"] < first.log("two")[0]["at"]
    assert first.log("two")[0]["at"] - first.log("one")[0]["at"] >= 5.2
    assert first.log("three")[0]["at"] < second.log("one")[0]["at"]
    sleep = first.receipts("wait")[0]
    assert sleep["owner"] == "keylane" and sleep["resume_token"]
    assert datetime.fromisoformat(sleep["deadline"]) > datetime.fromisoformat(sleep["at"])
