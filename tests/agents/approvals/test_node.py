"""Approvals that do not block a conversation, through a real node."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from agents.approvals.desk import Desk, usual
from support.chats import Held
from support.provider import calls, says
from support.waiting import wait_until
from support.world import Sent

from keylane.errors import Conflict, NotFound
from keylane.journal.changes import as_text
from keylane.journal.entries import Decision
from keylane.operations import control, waits
from keylane.operations.erasure.erasing import erase
from keylane.operations.retention import sweep
from keylane.store.database import open_connection

MODES = ("drop", "coalesce", "collect")


@pytest.fixture(scope="module")
def desk(services, tmp_path_factory):
    with Desk(services, tmp_path_factory.mktemp("desk")) as desk:
        for name in ("plain", "slow"):
            desk.chat(name)
        for mode in MODES:
            desk.chat(mode, mode)
        desk.chat("brief", timeout=0.5)
        desk.inbound, desk.replies = desk.topic("messages"), desk.topic("replies")
        config = {"topic": desk.replies}
        outbound = {"type": "kafka", "mode": "outbound", "config": config, "agents": ["plain"]}
        inbound = outbound | {"mode": "inbound", "config": {"topic": desk.inbound}}
        desk.write({"connectors/replies.yaml": json.dumps(outbound)})
        desk.write({"connectors/messages.yaml": json.dumps(inbound)})
        desk.node = desk.start(env={"KEYLANE_API_TOKEN": "t" * 32})
        # These need housekeeping's next turn, so they begin now.
        desk.expiring, desk.older = desk.refund("brief", "expiring"), desk.refund("plain", "older")
        decision = as_text(Decision(v=1, outcome="approved", by="ana"))
        given = [desk.approval(desk.older), desk.older.run_id, decision]
        desk.db.execute("select decide_wait(%s, %s, %s, 'approved', '{}', null)", given)
        yield desk


def test_racing_deciders_start_one_run_whose_reply_has_the_key(desk):
    desk.produce(desk.inbound, [event := {"key": "race", "text": "refund race"}], key=b"phone")
    [asked] = wait_until(lambda: [it for it in desk.results() if it["key"] == "race"])
    first = Sent(desk, asked["run_id"], event)
    assert first.result()["context"]["awaits_approval"] is True
    assert "is with finance" in first.judged("waiting")["reason"]
    assert desk.answer("plain", key="race", text="any news?") == "any news?"
    token = desk.approval(first)
    headers = {"Authorization": f"Bearer {'t' * 32}"}
    web = httpx.Client(base_url=desk.node.url, headers=headers, timeout=60, trust_env=False)
    listed = web.get("/api/v1/approvals").json()["items"]
    assert [it["blocks"] for it in listed if it["resume_token"] == token] == [False]
    assert f"{token}/withdraw" in web.get("/inbox").text
    assert f"{token}/withdraw" in web.get(f"/runs/{first.run_id}").text

    def approve(_):
        with open_connection(desk.settings) as db, suppress(Conflict):
            return waits.decide_approval(db, token, True, "ana").linked_run
        return None

    with ThreadPoolExecutor(6) as pool:
        [run_id] = filter(None, pool.map(approve, range(6)))
    result = Sent(desk, run_id, first.payload).result()
    assert (result["output"], result["key"], desk.times("race")) == ("refunded", "race", 1)
    assert desk.linked(first) == [result]
    first.judged("unverified")
    assert desk.stored("plain", "race").count("refund race") == 1
    assert f'href="/runs/{run_id}"' in web.get(f"/runs/{first.run_id}").text
    assert f'href="/runs/{first.run_id}"' in web.get(f"/runs/{run_id}").text
    assert web.post(f"/api/v1/approvals/{token}/withdraw").status_code == 409

    def keys():
        return {it.key() for it in desk.messages(desk.replies) if run_id.encode() in it.value()}

    assert wait_until(keys, what="the reply") == {b"phone"}


@pytest.mark.parametrize("mode", MODES)
def test_it_queues_behind_a_run_that_repeats_the_call_and_loses_no_event(desk, mode):
    first = desk.refund(mode, mode)
    first.result()
    held = Held(calls(("refund", {"order": mode})))
    desk.script(mode, lambda it: held(it) if "news?" in it.texts[-1] else usual(it))
    news = desk.ask(mode, key=mode, text="any news?")
    held.asked()
    waiting = desk.ask(mode, key=mode, text="hello?")
    waiting.show()
    linked = desk.approve(first)
    assert linked.show()["status"] == "queued"
    held.release()
    assert "has just been approved" in news.result()["output"]
    assert linked.result()["output"] == "refunded"
    assert waiting.result()["output"] == (None if mode == "drop" else "hello?")
    assert (desk.times(mode), desk.times(mode, "notice")) == (1, 1)


def test_one_reply_opens_an_approval_for_each_call_and_a_cancel_withdraws_them(desk):
    held = Held(says("later"))
    desk.script("slow", [calls(*(("refund", {"order": order}) for order in "aab")), held])
    first = desk.ask("slow", key="several")
    held.asked()
    assert len(waits.list_approvals(desk.db, agent="slow")) == 2
    assert (desk.times("a", "notice"), desk.times("b", "notice")) == (1, 1)
    control.cancel(desk.db, first.run_id, "ana")
    assert first.result()["status"] == "cancelled"
    held.release()
    assert [wait["outcome"] for wait in first.show()["waits"]] == ["withdrawn"] * 2
    assert waits.list_approvals(desk.db, agent="slow") == []


def test_expiry_and_an_older_nodes_decision_each_start_a_run(desk):
    [expired] = wait_until(lambda: desk.linked(desk.expiring), what="the expiry")
    assert "did not come before its deadline" in expired["output"]
    [approved] = wait_until(lambda: desk.linked(desk.older), what="the linked run")
    assert (approved["output"], desk.times("older"), desk.times("expiring")) == ("refunded", 1, 0)


def test_a_withdrawal_by_command_starts_no_run(desk):
    first = desk.refund("plain", "withdrawn")
    token = desk.approval(first)
    assert token in desk.cli("approvals", "list").stdout
    [answer] = desk.json("approvals", "withdraw", token)
    assert (answer["outcome"], "linked_run" in answer) == ("withdrawn", False)
    with pytest.raises(Conflict, match="already decided: withdrawn"):
        waits.decide_approval(desk.db, token, True, "ana")
    first.judged("unverified")


def test_an_erasure_takes_the_approval_and_a_linked_run_that_is_on_its_way(desk):
    undecided, decided = desk.refund("plain", "erased"), desk.refund("plain", "decided")
    token, _ = desk.approval(undecided), decided.result()
    linked = desk.approve(decided)
    for key in ("decided", "erased"):
        erase(desk.settings, desk.db, key, "ana", agents=["plain"], patience=60)
    with pytest.raises(NotFound):
        waits.decide_approval(desk.db, token, True, "ana")
    query = "select removed_at from erased_runs where run_id = %s"
    wait_until(lambda: desk.db.execute(query, [linked.run_id]).fetchone()[0], what="its erasure")


def test_retention_keeps_the_first_run_until_its_linked_run_has_gone(desk):
    def kept():
        sweep(desk.db, desk.artifacts, 0, threading.Event())
        query = "select from runs where run_id = %s"
        return desk.db.execute(query, [first.run_id]).rowcount

    first = desk.refund("plain", "kept")
    first.result()
    assert kept()
    desk.db.execute("insert into paused_agents values ('plain', 'ana', 0)")
    linked = desk.approve(first)
    assert kept()
    desk.db.execute("delete from paused_agents")
    assert linked.result()["output"] == "refunded"
    wait_until(lambda: not kept(), what="its deletion")
