"""Restarts on a real node. Each test has a key of its own."""

import json
import re
import secrets

import msgspec
import pytest
from support.backups import delete_topics
from support.chats import Chats, Held
from support.provider import calls, says
from support.waiting import wait_until, wait_until_blocking

from keylane.operations import control
from keylane.operations.queries import rows_of
from keylane.operations.waits import decide_approval, list_approvals, list_effects, signal
from keylane.store.outbox import OutboxRecord

FILES = {
    "tools/desk.py": """
        import asyncio, os, time
        from pathlib import Path
        from keylane import tool

        def refund(amount: int, context):
            key = context["payload"]["key"]
            with Path(os.environ["WORLD"], f"{key}.refunds").open("a") as file:
                file.write(f"{amount}\\n")
            while Path(os.environ["WORLD"], f"{key}.shut").exists():
                time.sleep(0.01)
            return f"refunded {amount}"

        @tool(read_only=True)
        async def look(key: str):
            Path(os.environ["WORLD"], f"{key}.looking").touch()
            await asyncio.sleep(600)
    """,
    "workflows/desk.py": """
        from tools.desk import look, refund

        async def pay(run, payload):
            paid = []
            try:
                for event in payload.get("_events", [payload]):
                    paid.append(await run.call(refund, event["amount"]))
                if payload.get("packs"):
                    paid.append(await run.signal("packed"))
                if payload.get("slow"):
                    await run.call(look, payload["key"])
            except BaseException:
                await run.call(refund, -1)
                raise
            return paid
    """,
}


def rule(mode):
    return {"key": "key", "on_conflict": mode, "restart": True, "max_wait": 300}


def workflow(desk, name, concurrency):
    fields = f"type: workflow\nworkflow: desk.pay\nconcurrency: {json.dumps(concurrency)}"
    desk.write({f"agents/{name}.yaml": f"name: {name}\ndescription: Pays\n{fields}"})


@pytest.fixture(scope="module")
def desk(services, tmp_path_factory):
    with Chats(services, tmp_path_factory.mktemp("restarts")) as desk:
        desk.write(FILES)
        session = {"key": "input.key"}
        desk.llm("chat", tools=["desk.refund"], concurrency=rule("collect"), session=session)
        desk.llm("plain", tools=["desk.refund"], concurrency=rule("collect"))
        desk.llm("newest", tools=["desk.refund"], concurrency=rule("coalesce"))
        asks = {"tools": ["desk.refund"], "approval": {"tools": ["desk.refund"]}}
        desk.llm("careful", concurrency=rule("collect"), **asks)
        for name, mode in ("each", "collect"), ("last", "coalesce"), ("paused", "collect"):
            workflow(desk, name, rule(mode))
        desk.node = desk.start()
        yield desk


@pytest.fixture
def key():
    return secrets.token_hex(6)


def refunds(desk, key):
    path = desk.world / f"{key}.refunds"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def noted(sent, event):
    wait_until(lambda: event in [line["event"] for line in sent.show()["history"]], what=event)


def approval_of(desk, sent):
    sent.reaches("waiting")
    [found] = [it for it in list_approvals(desk.db) if it.run_id == sent.run_id]
    return found


def assert_restarted(old, new):
    result = old.result()
    assert (result["status"], result["output"], result["error"]) == ("cancelled", None, None)
    assert result["context"]["restarted_by"] == new.run_id


def test_a_slow_answer_is_neither_published_nor_kept(desk, key):
    model = desk.script("chat", [slow := Held(says("stale")), says("fresh")])
    first = desk.ask("chat", key=key, text="my parcel")
    slow.asked()
    second = desk.ask("chat", key=key, text="is late")
    result = second.result()
    slow.release()
    assert (result["output"], result["context"]["restarts"]) == ("fresh", first.run_id)
    assert_restarted(first, second)
    [question] = model.requests[1].texts
    assert question.index("my parcel") < question.rindex("is late")
    assert desk.stored("chat", key) == [question, "fresh"]
    assert first.show()["context"]["restarted_by"] == second.run_id
    _, page = desk.node.get(f"/runs/{first.run_id}", desk.token)
    assert re.search(f'Restarted by</dt><dd><a[^>]*/runs/{second.run_id}"', page)
    assert first.receipts("status")[-1]["continued_in"] == second.run_id


@pytest.mark.parametrize(("agent", "again"), [("chat", False), ("plain", True), ("newest", False)])
def test_a_model_sees_the_calls_of_a_chain_and_repeats_one_only_if_allowed(desk, key, agent, again):
    slow = [Held(says("stale")), Held(says("stale"))]
    pay = ("refund", {"amount": 50})
    model = desk.script(agent, [calls(pay), *slow, calls(pay), says("done")])
    sent = [desk.ask(agent, key=key, text="refund 50")]
    for held, text in zip(slow, ("thanks", "another 50"), strict=True):
        held.asked()
        sent.append(desk.ask(agent, key=key, text=text))
    approval = approval_of(desk, sent[2])
    assert refunds(desk, key) == [50]
    shown = model.requests[3]
    assert shown.texts.count("refunded 50") == 1
    assert str(shown.texts).count("refund 50") == 1
    assert shown.roles[-1] == "user"
    decide_approval(desk.db, approval.resume_token, again, "ana")
    assert sent[2].result()["output"] == "done"
    assert refunds(desk, key) == [50] * (1 + again)
    assert ("was not made again" in model.requests[4].texts[-1]) != again
    for held in slow:
        held.release()


@pytest.mark.parametrize(
    ("agent", "paid"), [("each", ["refunded 5"] * 2), ("last", ["refunded 5"])]
)
def test_a_workflow_writes_once_an_event_and_runs_no_handler(desk, key, agent, paid):
    first = desk.ask(agent, key=key, amount=5, slow=True)
    wait_until((desk.world / f"{key}.looking").exists)
    second = desk.ask(agent, key=key, amount=5)
    assert second.result()["output"] == paid
    assert_restarted(first, second)
    assert refunds(desk, key) == [5, 5]


def test_a_write_in_flight_finishes_first(desk, key):
    (shut := desk.world / f"{key}.shut").touch()
    first = desk.ask("each", key=key, amount=5, slow=True)
    wait_until(lambda: refunds(desk, key))
    second = desk.ask("each", key=key, amount=7)
    noted(first, "interrupted")
    assert first.show()["status"] == "running"
    shut.unlink()
    assert second.result()["output"] == ["refunded 5", "refunded 7"]
    assert_restarted(first, second)
    assert [effect["state"] for effect in first.show()["effects"]] == ["verified"]
    assert refunds(desk, key) == [5, 7]
    assert not (desk.world / f"{key}.looking").exists()


def test_a_run_goes_on_if_its_successor_is_cancelled_first(desk, key):
    (shut := desk.world / f"{key}.shut").touch()
    first = desk.ask("each", key=key, amount=5)
    wait_until(lambda: refunds(desk, key))
    second = desk.ask("each", key=key, amount=7)
    noted(first, "interrupted")
    second.show()
    control.cancel(desk.db, second.run_id, "ana")
    second.result()
    shut.unlink()
    assert first.result()["output"] == ["refunded 5"]


@pytest.mark.parametrize("early", [True, False])
def test_a_run_that_is_sent_a_signal_goes_on(desk, key, early):
    (shut := desk.world / f"{key}.shut").touch()
    first = desk.ask("each", key=key, amount=5, packs=True)
    wait_until(lambda: refunds(desk, key))
    if not early:
        desk.ask("each", key=key, amount=7)
        noted(first, "interrupted")
    assert desk.cli("signal", first.run_id, "packed", '"boxed"').returncode == 0
    desk.ask("each", key=key, amount=9).show()
    shut.unlink()
    assert first.result()["output"] == ["refunded 5", "boxed"]


def test_a_signal_that_comes_as_a_run_makes_way_goes_to_the_new_run(desk, key):
    (shut := desk.world / f"{key}.shut").touch()
    first = desk.ask("each", key=key, amount=5, packs=True)
    wait_until(lambda: refunds(desk, key))
    second = desk.ask("each", key=key, amount=7, packs=True)
    noted(first, "interrupted")
    with desk.db.transaction():
        signal(desk.db, desk.artifacts, first.run_id, "packed", b'"boxed"', "ana")
        shut.unlink()
        wait_until_blocking(desk.db, "the commit that ends the first run")
    assert_restarted(first, second)
    assert second.result()["output"] == ["refunded 5", "refunded 7", "boxed"]


def test_a_run_that_waits_for_approval_answers_its_own_event(desk, key):
    desk.script("careful", [calls(("refund", {"amount": 50})), says("paid"), says("welcome")])
    first = desk.ask("careful", key=key, text="refund 50")
    approval = approval_of(desk, first)
    second = desk.ask("careful", key=key, text="thanks")
    second.show()
    decide_approval(desk.db, approval.resume_token, True, "ana")
    assert [first.result()["output"], second.result()["output"]] == ["paid", "welcome"]
    assert len(second.show()["payload"]["_events"]) == 1


def test_retention_and_erasure_follow_what_was_carried(desk, key):
    first = desk.ask("each", key=key, amount=5, slow=True)
    wait_until((desk.world / f"{key}.looking").exists)
    second = desk.ask("each", key=key, amount=7)
    second.result()
    bounds = {"before": 2**62, "created_before": "z", "after": "", "limit": 1000}
    expired = [row.run_id for row in rows_of(desk.db, "expired_runs", **bounds)]
    assert second.run_id in expired
    assert first.run_id not in expired
    desk.db.execute("select begin_erasure('ana', '[]', %s)", [[first.run_id]])
    no_receipts = msgspec.msgpack.encode(OutboxRecord(1, []))
    desk.db.execute("select remove_erased(%s, '{null}', %s)", [[first.run_id], no_receipts])
    assert desk.db.execute("select from erased_runs where run_id = %s", [second.run_id]).rowcount


def test_runs_that_have_not_started_end_with_no_worker(desk, key):
    assert desk.cli("agents", "pause", "paused").returncode == 0
    sent = [desk.ask("paused", key=key, amount=1)]
    for amount in 2, 3:
        sent.append(desk.ask("paused", key=key, amount=amount))
        assert_restarted(*sent[-2:])
        assert sent[-2].result()["started_at"] is None
    assert desk.cli("agents", "resume", "paused").returncode == 0
    assert sent[2].result()["output"] == ["refunded 1", "refunded 2", "refunded 3"]


def test_a_retry_still_knows_the_calls_from_before_the_restart(desk, key):
    pay, slow = ("refund", {"amount": 50}), Held(says("stale"))
    desk.script("plain", [calls(pay), slow])
    desk.ask("plain", key=key, text="refund 50")
    slow.asked()
    second = desk.ask("plain", key=key, text="thanks")
    assert second.result()["status"] == "failed"
    slow.release()
    model = desk.script("plain", [calls(pay)])
    retry = control.retry(desk.db, second.run_id, "ana").run_id
    wait_until(lambda: [it for it in list_approvals(desk.db) if it.run_id == retry])
    assert "refunded 50" in model.requests[0].texts
    assert refunds(desk, key) == [50]


@pytest.mark.outage
def test_after_a_kill_an_unknown_effect_blocks_the_restart_until_it_is_resolved(desk, key):
    (shut := desk.world / f"{key}.shut").touch()
    first = desk.ask("each", key=key, amount=5, slow=True)
    wait_until(lambda: refunds(desk, key))
    second = desk.ask("each", key=key, amount=7)
    noted(first, "interrupted")
    desk.node.kill()
    shut.unlink()
    desk.node = desk.start()
    [effect] = wait_until(lambda: [it for it in list_effects(desk.db) if it.run_id == first.run_id])
    first.reaches("waiting")
    assert second.show()["started_at"] is None
    desk.resolve({"operation_id": effect.operation_id}, True, b'"found"')
    assert second.result()["output"] == ["found", "refunded 7"]
    assert_restarted(first, second)
    assert refunds(desk, key) == [5, 7]


@pytest.mark.outage
def test_a_recovery_hands_over_what_a_restart_had_yet_to(services, tmp_path, key):
    with Chats(services, tmp_path) as desk:
        desk.write(FILES)
        workflow(desk, "each", rule("collect"))
        scheduling, working = desk.start("router", "scheduler"), desk.start("worker")
        (shut := desk.world / f"{key}.shut").touch()
        first = desk.ask("each", key=key, amount=5, slow=True)
        wait_until(lambda: refunds(desk, key))
        second = desk.ask("each", key=key, amount=7)
        noted(first, "interrupted")
        scheduling.stop()
        shut.unlink()
        wait_until(lambda: first.show()["effects"][0]["state"] == "verified")
        working.stop()
        delete_topics(desk, "lanes")
        recovered = desk.cli("recover")
        assert recovered.returncode == 0, recovered.stderr
        desk.start()
        assert second.result()["output"] == ["refunded 5", "refunded 7"]
        assert_restarted(first, second)
        assert refunds(desk, key) == [5, 7]
