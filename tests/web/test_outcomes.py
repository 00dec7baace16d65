"""What lanes and runs say of their state, and what an action says came of it."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from playwright.sync_api import expect
from support.chromium import button, card, press, refresh
from support.provider import calls, says
from support.shop import Shop
from support.waiting import wait_until

from keylane.clock import to_datetime
from keylane.errors import Conflict, Unreachable
from keylane.operations import control, verdicts
from keylane.operations.runs import find
from keylane.operations.standing import outcomes
from keylane.store.database import connect


def agent(name, *lines):
    return "\n".join([f"name: {name}", "description: It.", "concurrency: {key: order}", *lines])


FILES = {
    "agents/narrow.yaml": agent(
        "narrow", "type: workflow", "workflow: desk.narrow", "max_concurrent_runs: 1"
    ),
    "agents/hung.yaml": agent(
        "hung",
        "type: tool",
        "tool_name: desk.book",
        "max_concurrent_runs: 5",
        "health: {stuck_after: 1}",
    ),
    "agents/audit.yaml": agent(
        "audit",
        "type: tool",
        "tool_name: shop.ship",
        "health: {deliverable: desk.slowly}",
        "retry_options: {attempts: 1}",
    ),
    "agents/pack.yaml": agent(
        "pack", "type: workflow", "workflow: desk.pack", "retry_options: {initial_delay: 0.2}"
    ),
    "agents/helper.yaml": agent(
        "helper", "model: scripted/helper", "session: {key: input.order}", "tools: [desk.stock]"
    ),
    "tools/desk.py": """
        import asyncio, pathlib, time
        from keylane import TransientError, tool

        def book(payload: dict) -> str:
            while not pathlib.Path(payload["order"]).exists():
                time.sleep(0.02)
            return "booked"

        @tool(read_only=True)
        async def weigh(seconds: float) -> None:
            await asyncio.sleep(seconds)

        tries = []

        @tool(idempotent=True)
        async def flaky() -> None:
            await asyncio.sleep(0.05)
            tries.append(1)
            if len(tries) % 2:
                raise TransientError("busy")

        @tool(read_only=True)
        def stock(sku: str, depot: dict) -> dict:
            '''How many are left.'''
            return {"left": 7, "shelves": ["<i>A1</i>", "B2"]}
    """,
    "workflows/desk.py": """
        import asyncio
        from tools.desk import book, flaky, weigh

        async def narrow(run, payload):
            if payload.get("sleeps"):
                await run.signal("go")
            else:
                await run.call(book, payload=payload)

        async def pack(run, payload):
            await asyncio.gather(run.call(weigh, seconds=0.3), run.call(weigh, seconds=0.2))
            await run.call(flaky)
            await run.sleep(0.2)
    """,
    "checks/desk.py": """
        import pathlib, time
        from keylane import TransientError

        def slowly(output):
            if pathlib.Path("check-is-away").exists():
                raise TransientError("away")
            while pathlib.Path("check-hangs").exists():
                time.sleep(0.02)
            return False
    """,
}


@pytest.fixture
def db(shop):
    with connect(shop.system.settings) as db:
        yield db


def lane_row(page, key):
    return page.locator("#lanes tbody tr", has=page.get_by_text(key, exact=True))


def cell(row, name):
    return row.locator(f"[data-name='{name}']")


def lanes(shop, agent):
    return {lane["key"]: lane for lane in shop.get("/lanes", agent=agent)["items"]}


def address(page, text):
    """Where a button would send its request, to send that once the button is out of date."""
    return button(page, text).get_attribute("data-address")


def shown(page, run_id):
    page.mouse.move(0, 0)
    page.goto(f"/runs/{run_id}")
    return page.locator("#verdict")


def test_an_unstarted_run_is_queued_and_its_lane_keeps_one_row_as_it_moves(shop, page):
    shop.post("/agents/narrow/pause")
    first, second = (shop.send("narrow", "moving", sleeps=True) for _ in range(2))
    assert shop.run(second, "queued")["waits_for"] == ["key", "pause"]

    [lane] = shop.system.json("lanes", "--agent=narrow")
    assert (lane["active_run_id"], lane["active_seconds"]) == (None, None)
    assert (lane["waiting"], lane["next"], lane["waits_for"]) == (2, [first, second], ["pause"])
    assert lane["oldest_wait_seconds"] > 0
    said = shop.system.cli("runs", "show", first).stdout
    assert re.search(r"why_waiting +its agent is paused", said)
    page.goto("/lanes?agent=narrow")
    row = lane_row(page, "moving")
    expect(cell(row, "Active run")).to_have_text("none")
    expect(cell(row, "Queued")).to_have_text("2")
    expect(cell(row, "Waits because")).to_have_text("its agent is paused")
    row.evaluate("row => { row.mark = true }")

    shop.post("/agents/narrow/resume")
    shop.run(first, "waiting")
    shop.post("/agents/narrow/pause")
    causes = lanes(shop, "narrow")["moving"]["waits_for"]
    shop.post("/agents/narrow/resume")
    assert causes == ["key", "pause"]
    shop.post(f"/runs/{first}/signals/go")
    shop.run(second, "waiting")
    refresh(page)

    expect(cell(row, "Active run")).to_contain_text(second[-10:])
    expect(cell(row, "Its age")).to_have_text(re.compile(r"\d+ m?s"))
    expect(cell(row, "Queued")).to_have_text("0")
    assert row.count() == 1 and row.evaluate("row => row.mark")
    assert shop.post(f"/runs/{second}/cancel").json()["message"] == "The run is cancelled."


def test_a_new_run_and_a_woken_one_wait_for_a_slot(shop, page):
    woken = shop.send("narrow", "woken", sleeps=True)
    shop.run(woken, "waiting")
    assert shop.get(f"/runs/{woken}")["waits_for"] == []
    shop.run(shop.send("narrow", "holder"), "running")
    fresh, behind = shop.send("narrow", "fresh", sleeps=True), shop.send("narrow", "holder")
    shop.post(f"/runs/{woken}/signals/go")
    shop.run(fresh, "queued")

    assert shop.run(behind, "queued")["waits_for"] == ["key"]
    found = lanes(shop, "narrow")
    assert {key: (it["waits_for"], it["waiting"]) for key, it in found.items()} == {
        "woken": (["slot"], 0),
        "fresh": (["slot"], 1),
        "holder": (["key"], 1),
    }
    assert found["woken"]["active_run_id"] == woken
    shown(page, woken)
    expect(page.locator("#why-waiting")).to_contain_text("its agent's only slot is taken")
    page.goto("/lanes?agent=narrow")
    expect(cell(lane_row(page, "holder"), "Waits because")).to_contain_text("has the key")
    expect(cell(lane_row(page, "fresh"), "Waits because")).to_contain_text("only slot")

    first = shop.get("/lanes", agent="narrow", limit=1)
    assert (len(first["items"]), first["total"]) == (1, 3)
    page.goto("/lanes?agent=narrow&cursor=50")
    expect(page.locator("main")).to_contain_text("This page is now empty. The list still has 3.")
    page.get_by_role("link", name="Previous page").click()
    expect(page.locator("h1")).to_have_text("Lanes 3")
    page.goto("/lanes?agent=label")
    expect(page.locator("main")).to_contain_text("No key of label is busy.")
    page.get_by_role("link", name="Show every agent").click()
    expect(lane_row(page, "fresh")).to_be_visible()
    shop.system.write({"holder": ""})
    shop.run(behind, "completed")


def test_migrate_says_that_the_run_is_quarantined_again_and_old_choices_are_refused(shop, page):
    run_id = shop.quarantine("twice")
    page.goto("/inbox")
    stale = [address(card(page, run_id), text) for text in ("Migrate", "Replan", "Abort")]

    card(page, run_id).get_by_label("Migration function").fill("no.such")
    press(card(page, run_id), "Migrate")

    expect(page.locator("#outcome.failed")).to_contain_text("The run is quarantined again: ")
    for each in stale:
        answer = shop.api.post(each)
        assert answer.status_code == 409 and "migrate, by operator" in answer.json()["error"]
    said = shop.system.cli("runs", "migrate", run_id, "--with=no.such")
    assert "quarantined" in said.stdout and "The run is quarantined again: " in said.stderr
    shown(page, run_id)
    press(page, "Replan")
    expect(page.locator("#outcome")).to_have_text(
        "The run started over from its input. It waits for the signal go."
    )

    migrated = shop.post(f"/runs/{shop.quarantine('once')}/migrate").json()
    assert migrated["ok"] and migrated["outcome"] in ("completed", "going_on")
    assert migrated["message"].startswith("The run carries on under the new definition.")


def test_recover_and_cancel_say_which_write_they_wait_for(shop, page):
    run_id = shop.send("hung", "hung-write")
    shop.verdict(run_id, "stuck")
    hung = "its write desk.book is still going on"
    verdict = shown(page, run_id)

    button(page, "Recover once").evaluate("it => { it.dataset.address += '&wait=1' }")
    press(page, "Recover once")

    expect(page.locator("#outcome")).to_contain_text(f"The run is not recovered yet: {hung}")
    verdict = shown(page, run_id)
    expect(verdict).to_contain_text(f"Recovery pending: {hung}")
    assert button(page, "Recover once").count() == 0

    told = shop.post(f"/runs/{run_id}/cancel?wait=0.2").json()
    assert (told["outcome"], told["cancel_requested"], told.get("ok")) == ("pending", True, None)
    assert told["message"].startswith(f"The run is not cancelled yet: {hung}")
    expect(shown(page, run_id)).to_contain_text(f"Cancel pending: {hung}")
    assert [button(page, it).count() for it in ("Cancel run", "Force its end")] == [0, 1]
    wait_until(lambda: shop.get("/verdicts", run_id=run_id)["items"][0]["verdict"] != "working")
    page.goto("/")
    expect(card(page, run_id)).to_contain_text("Cancel pending")
    assert button(card(page, run_id), "Cancel run").count() == 0

    # More requests wait at once than the API has connections.
    def force(_):
        return shop.post(f"/runs/{run_id}/cancel?wait=10", json={"force": True}).json()

    with ThreadPoolExecutor(10) as pool:
        answers = pool.map(force, range(10))
        wait_until(lambda: shop.get(f"/runs/{run_id}")["actions"] == 12)
        expect(shown(page, run_id)).to_contain_text("Forced end pending")
        assert button(page, "Force its end").count() == 0
        shop.system.write({"hung-write": ""})
    assert {(each["status"], each["outcome"]) for each in answers} == {("cancelled", "cancelled")}
    assert shop.get(f"/runs/{run_id}")["pending"] is None


def test_recover_is_refused_for_another_stuck_state_than_the_one_shown(shop, page, db, monkeypatch):
    run_id = shop.send("sync", "stuck-state")
    shop.verdict(run_id, "stuck")
    shown(page, run_id)
    [verdict] = verdicts.read_verdicts(db, [("sync", run_id)])
    earlier = {"stuck_since": (verdict.at - timedelta(seconds=1)).isoformat()}

    for action in ("recover", "cancel"):
        answer = shop.post(f"/runs/{run_id}/{action}", params=earlier)
        assert answer.status_code == 409 and "has moved on" in answer.json()["error"]
    assert "stuck_since=" in address(page, "Recover once")
    press(page, "Recover once")
    expect(page.locator("#outcome")).to_contain_text("The run was resumed from its record.")
    assert shop.post(f"/runs/{run_id}/cancel").json()["outcome"] == "cancelled"

    # The verdict's copy still says stuck, but the record has a step that finished since.
    moved = shop.send("saga", "moved")
    shop.run(moved, "failed")
    verdict.at = to_datetime(find(db, moved).record.outcomes[0].at - 1)
    monkeypatch.setattr(control, "read_verdicts", lambda *_: [verdict])
    with pytest.raises(Conflict, match="has moved on"):
        control.recover(db, moved, "ana", control.Seen(stuck_since=verdict.at))


def test_check_again_says_that_it_failed_again_and_a_cleared_run_is_not_reopened(shop, page, db):
    run_id = shop.send("ship", "checked", lost="found")
    shop.verdict(run_id, "false_success")
    shown(page, run_id)
    stale = address(page, "Reopen")

    press(page, "Check again")

    again = "The check failed again: no booking at the carrier"
    expect(page.locator("#outcome.failed")).to_contain_text(again)
    expect(shown(page, run_id)).to_contain_text(again)
    events = page.locator("#history td b").all_inner_texts()
    assert events.count("Check failed") == 2 and "Delivered" not in events

    # As if the copy of the verdict lagged behind the record.
    [(body,)] = db.execute("select body from verdicts where id = %s", [f"{run_id} ship"])
    shop.system.write({"found": ""})
    assert shop.system.cli("runs", "recheck", run_id, "--dry-run").returncode == 0
    assert shop.get(f"/runs/{run_id}")["actions"] == 1
    [told] = shop.system.json("runs", "recheck", run_id)
    assert (told["outcome"], told["ok"]) == ("check_passed", True)
    shop.verdict(run_id, "healthy_complete")
    db.execute("update verdicts set body = %s where id = %s", [body, f"{run_id} ship"])

    verdict = shown(page, run_id)
    expect(verdict.locator("header .badge")).to_have_text("False success")
    expect(verdict).to_contain_text("The check passed: booking 77120")
    assert verdict.locator(".actions button").count() == 0
    assert shop.api.post(stale).status_code == 409
    assert "has passed its check" in shop.post(f"/runs/{run_id}/reopen?seen=2").json()["error"]
    assert shop.get(f"/runs/{run_id}")["retried_as"] is None
    assert shop.post(f"/runs/{run_id}/reopen").json()["outcome"] == "completed"


def test_a_check_that_takes_long_is_pending_and_one_that_cannot_run_says_so(shop, page):
    run_id, unchecked = shop.send("audit", "slow"), shop.send("label", "unchecked")
    shop.verdict(run_id, "false_success")
    shop.system.write({"check-hangs": ""})

    assert shop.post(f"/runs/{run_id}/recheck?wait=0").json()["outcome"] == "pending"

    verdict = shown(page, run_id)
    expect(verdict).to_contain_text("New check pending: the check is still running")
    assert verdict.locator(".actions button").count() == 0
    assert "being checked again" in shop.post(f"/runs/{run_id}/reopen?seen=1").json()["error"]
    (shop.system.directory / "check-hangs").unlink()
    expect(button(verdict, "Reopen")).to_be_visible()
    shop.system.write({"check-is-away": ""})
    assert "The check did not answer" in shop.post(f"/runs/{run_id}/recheck").json()["message"]
    assert shop.get(f"/runs/{run_id}")["history"][-1]["event"] == "check_did_not_answer"
    shop.run(unchecked, "completed")
    told = shop.post(f"/runs/{unchecked}/recheck").json()
    assert (told["outcome"], told["ok"]) == ("not_checked", False)


def test_a_retry_says_what_became_of_the_linked_run(shop, page):
    failed = shop.send("ship", "refused", refused=True)
    shop.run(failed, "failed")
    shown(page, failed)

    press(page, "Retry")

    told = page.locator("#outcome.failed")
    expect(told).to_contain_text(re.compile("Retried as run .*, which failed: .*carrier refused"))
    shop.post("/agents/ship/pause")
    again = shop.get(f"/runs/{failed}")["retried_as"]
    assert "has not started: its agent is paused" in shop.post(f"/runs/{again}/retry").text
    shop.post("/agents/ship/resume")


def test_an_outage_while_waiting_does_not_hide_that_the_action_was_taken(shop, db):
    run_id = shop.send("track", "outage")
    shop.run(run_id, "waiting")

    @contextmanager
    def away():
        raise Unreachable("PostgreSQL is away.")
        yield

    [told] = outcomes.await_outcomes(away, "cancel", [control.cancel(db, run_id, "ana")], 0)
    assert told.status == "cancelled" and "The request is stored" in told.message


def test_steps_are_bars_on_one_time_axis(shop, page):
    run_id = shop.send("pack", "timeline")
    shop.run(run_id, "completed")
    shown(page, run_id)

    def bars(step, kinds="rect:not(.bar-whole)"):
        found = page.locator(f"#step-{step} summary {kinds}").all()
        boxes = [(it.get_attribute("class"), it.bounding_box()) for it in found]
        return [(kind, box["x"], box["x"] + box["width"]) for kind, box in boxes]

    [(_, long_start, long_end)], [(_, short_start, short_end)] = bars(0), bars(1)
    assert short_start < long_end and long_start < short_end
    kinds, starts, _ = zip(*bars(2), strict=True)
    assert kinds == ("bar-fault", "bar-wait", "bar-work")
    [(kind, sleep_start, _)] = bars(3)
    assert kind == "bar-wait"
    assert long_start < starts[0] < starts[1] < starts[2] < sleep_start
    assert page.locator(".timeline-axis text").count() >= 2
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_conversation_reads_as_messages_with_times_in_its_run_and_its_session(shop, page):
    asked = calls(("stock", {"sku": "a-17", "depot": {"city": "Ghent"}}))
    shop.provider.script("helper", [asked, says("Seven are left.")])
    run = shop.run(shop.send("helper", "talk", text="Is a-17 in stock?"), "completed")
    shown(page, run["run_id"])

    def reads_well(place, count):
        text = page.locator(place).inner_text()
        assert re.search(r"sku\s+a-17\s+depot\s+city\s+Ghent", text)
        assert re.search(r"left\s+7\s+shelves\s+<i>A1</i>\s+B2", text)
        assert "Is a-17 in stock?" in text and "{" not in text and "call_" not in text
        times = [it.get_attribute("datetime") for it in page.locator(".line time").all()]
        assert len(set(times)) == page.locator(".line").count() == count
        assert times == sorted(times)

    reads_well("#conversation", 4)
    page.locator("#facts div", has_text="Session").get_by_role("link").click()
    expect(page).to_have_url(f"/sessions/{run['sessions'][0]}")
    reads_well("#messages", 4)

    page.goto("/sessions?agent=helper")
    expect(page.locator("h1")).to_contain_text("Sessions 1")
    expect(page.locator("#filter-agent")).to_contain_text("Only agent helper")
    totals = {it: shop.get(it, limit=1)["total"] for it in ("/sessions", "/deployments", "/agents")}
    agents = len(shop.get("/agents")["items"])
    assert totals == {"/sessions": 1, "/deployments": 1, "/agents": agents}
    shop.api.delete(f"/api/v1/sessions/{run['sessions'][0]}")
    assert shop.get(f"/runs/{run['run_id']}")["sessions"] == []


def test_with_no_worker_lanes_and_actions_say_so(shop, page):
    """It comes last: the shop's worker is gone afterwards."""
    quarantined = shop.quarantine("alone")
    assert shop.node.stop() == 0
    topic = shop.system.topic("labels")
    connector = f"type: kafka\nmode: inbound\nconfig: {{topic: {topic}}}\nagents: [label]"
    shop.system.write({"connectors/labels.yaml": connector})
    shop = Shop(shop.system, shop.system.start("router", "scheduler", "api"))
    shop.system.produce(topic, [{"order": "alone"}])
    run_id = wait_until(lambda: lanes(shop, "label").get("alone"))["run_id"]

    assert shop.run(run_id, "queued")["waits_for"] == ["no_worker"]
    told = shop.post(f"/runs/{quarantined}/migrate").json()
    assert told["message"] == "The run is not migrated yet: no worker is alive."
    page.goto(f"{shop.url}/login?token={shop.system.token}")
    page.goto(f"{shop.url}/lanes?agent=label")
    expect(cell(lane_row(page, "alone"), "Waits because")).to_have_text("no worker is alive")
    page.goto(f"{shop.url}/runs/{quarantined}")
    expect(page.locator("#verdict")).to_contain_text("Migration pending: no worker is alive")
    assert button(page, "Migrate").count() == 0
