"""Verdicts as an operator meets them: their advice, their resolution, and acknowledging them."""

import json
import re
import secrets
import threading

import msgspec
import pytest
from confluent_kafka.admin import NewTopic
from playwright.sync_api import expect
from support.chromium import button, card, press
from support.receipts import ago, validate
from support.waiting import wait_until

from keylane.messages.receipts import Effect
from keylane.operations import control, verdicts
from keylane.operations.clearing.corrections import advise_effects, correct_verdicts
from keylane.operations.clearing.resolving import Resolver
from keylane.receipts import Receipts
from keylane.store.database import connect
from keylane.streams import clients

TOPIC = f"bookings-{secrets.token_hex(8)}"
FILES = {
    "agents/book.yaml": """
        name: book
        description: Books a carrier.
        type: tool
        tool_name: desk.book
        max_concurrent_runs: 20
        retry_options: {attempts: 1}
    """,
    "agents/write.yaml": """
        name: write
        description: Writes a letter.
        type: tool
        tool_name: desk.write
        retry_options: {attempts: 2, initial_delay: 0.1}
        health: {deliverable: desk.written, stuck_after: 2}
    """,
    "connectors/bookings.yaml": f"""
        type: kafka
        mode: inbound
        config: {{topic: {TOPIC}}}
        agents: [book]
    """,
    "tools/desk.py": """
        import pathlib
        from keylane import PermanentError, tool

        @tool(idempotent=True)
        def book(payload: dict, context) -> str:
            with open(f"keys-{payload['order']}", "a") as file:
                print(context["operation_id"], file=file)
            if not pathlib.Path(payload["carrier"]).exists():
                raise KeyError("carrier")
            return "booked"

        @tool(read_only=True)
        def write(payload: dict) -> str:
            if pathlib.Path(payload["order"]).read_text() == "fail":
                raise PermanentError("no paper")
            return payload["order"]
    """,
    "checks/desk.py": """
        import pathlib
        from keylane import Checked, TransientError

        def written(output):
            match pathlib.Path(output).read_text():
                case "busy":
                    raise TransientError("the archive is busy")
                case "judged":
                    return Checked(True, "reads well", 0.95)
                case answer:
                    return answer == "there"
    """,
}


@pytest.fixture
def db(shop):
    with connect(shop.system.settings) as db:
        yield db


def write(shop, order, state, verdict, linked_from=None, action="retry"):
    """A run that finds its letter in this state, once it has this verdict."""
    shop.system.write({order: state})
    if linked_from:
        run_id = shop.post(f"/runs/{linked_from}/{action}").json()["run_id"]
    else:
        run_id = shop.send("write", order)
    shop.verdict(run_id, verdict)
    return run_id


def gauge(shop, name):
    lines = re.findall(rf'^keylane_verdicts{{.*verdict="{name}".*}} (\S+)', metrics(shop), re.M)
    return sum(map(float, lines))


def metrics(shop):
    return shop.api.get("/metrics").text


def test_a_retry_cures_a_key_error_in_an_idempotent_tool_and_resolves_its_chain(shop, page):
    first = shop.send("book", "chain", carrier="carrier-1")
    assert "idempotency key" in shop.verdict(first, "uncertain_effect")["action"]
    page.goto("/verdicts?verdict=uncertain_effect")
    expect(card(page, first)).to_contain_text("retry, which is safe")
    expect(card(page, first)).not_to_contain_text("do not retry")
    press(card(page, first), "Retry")
    second = wait_until(lambda: shop.get(f"/runs/{first}")["retried_as"])
    shop.verdict(second, "uncertain_effect")

    shop.system.write({"carrier-1": ""})
    page.goto(f"/runs/{second}")
    press(page, "Retry")
    third = wait_until(lambda: shop.get(f"/runs/{second}")["retried_as"])
    for run_id in (first, second):
        validate("verdicts", found := shop.verdict(run_id, "resolved"))
        assert (found["verdict"], found["resolved_by"]) == ("failed", third)
    assert len(set((shop.system.directory / "keys-chain").read_text().split())) == 1

    page.goto("/verdicts?verdict=resolved")
    row = page.locator("tr", has=page.locator(f"td.first a[title='{first}']"))
    expect(row).to_contain_text(f"resolved by …{third[-10:]}")
    page.goto(f"/runs/{first}")
    expect(page.locator("main")).to_contain_text(f"Resolved by …{third[-10:]}")
    expect(button(page, "Acknowledge")).to_have_count(0)
    assert f"resolved by run {third}" in shop.system.cli("health", first).stdout


def test_retrying_many_clears_their_verdicts_counts_and_metrics(shop, db):
    before = shop.get("/verdicts/counts")
    shop.system.admin.create_topics([NewTopic(TOPIC, 1)])[TOPIC].result()
    producer = clients.producer(shop.system.settings)
    for number in range(60):
        producer.produce(TOPIC, json.dumps({"order": number, "carrier": "carrier-2"}))
    assert producer.flush(60) == 0
    doubtful = before["uncertain_effect"] + 60
    wait_until(lambda: shop.get("/verdicts/counts")["uncertain_effect"] == doubtful)
    assert gauge(shop, "uncertain_effect") == doubtful

    shop.system.write({"carrier-2": ""})
    retried = shop.post("/agents/book/retry", json={"since": ago(600).isoformat()}).json()
    assert (len(retried["items"]), retried["refused"]) == (60, [])
    after = {"resolved": before["resolved"] + 60, "unverified": before["unverified"] + 60}
    wait_until(lambda: shop.get("/verdicts/counts") == before | after)
    assert gauge(shop, "uncertain_effect") == before["uncertain_effect"]
    assert gauge(shop, "resolved") == after["resolved"]
    assert not db.execute("select from unresolved_runs where agent = 'book'").rowcount


def test_an_operators_word_settles_the_effect_for_every_run_that_failed_on_it(shop):
    runs = [shop.send("book", "settled", carrier="never")]
    for _ in range(2):
        shop.verdict(runs[-1], "uncertain_effect")
        runs.append(shop.post(f"/runs/{runs[-1]}/retry").json()["run_id"])
    effect = shop.verdict(runs[-1], "uncertain_effect")["evidence"]["effect"]
    assert shop.post(f"/effects/{effect['operation_id']}/not-happened").status_code == 200
    for run_id in runs:
        assert "resolved_by" not in shop.verdict(run_id, "failed")


def test_the_inbox_offers_a_retry_again_once_one_is_cancelled(shop, page, db):
    failed = shop.send("book", "twice-retried", carrier="never")
    shop.verdict(failed, "uncertain_effect")
    shop.post("/agents/book/pause")
    unstarted = shop.post(f"/runs/{failed}/retry").json()["run_id"]
    wait_until(lambda: shop.post(f"/runs/{unstarted}/cancel").is_success)
    wait_until(lambda: shop.get(f"/runs/{unstarted}")["status"] == "cancelled")
    shop.post("/agents/book/resume")
    page.goto("/inbox")
    press(card(page, failed), "Retry")
    wait_until(lambda: verdicts.run_state(db, failed).retried_as)


def test_a_judgement_or_a_busy_check_is_no_false_success(shop, page):
    judged = write(shop, "judged", "judged", "unverified")
    busy = write(shop, "busy", "busy", "unverified")
    with Receipts(shop.system.settings) as receipts:  # its verdict says that their time is up
        run = receipts.run("clock", "promise")
        run.running(expects=["report"], stuck_after=2)
        run.completed()
    shop.verdict("promise", "false_success")
    assert shop.verdict(judged, "unverified")["evidence"]["deliverable"]["method"] == "judged"
    page.goto(f"/runs/{busy}")
    expect(page.locator("main")).to_contain_text("check desk.written could not be made")
    shop.system.write({"busy": "there"})
    press(page, "Check again")
    shop.verdict(busy, "healthy_complete")


def test_only_a_passed_check_resolves_a_false_success_and_only_while_it_passes(shop, db):
    false = write(shop, "letter", "missing", "false_success")
    judged = write(shop, "letter", "judged", "unverified", false, "reopen")
    read = "select link_read and resolved_by is null from ended where run_id = %s"
    wait_until(lambda: db.execute(read, [false]).fetchone()[0])

    for state, verdict in (("there", "resolved"), ("missing", "false_success")):
        shop.system.write({"letter": state})
        control.recheck(db, judged, "ana")
        assert shop.verdict(false, verdict).get("resolved_by") == (
            judged if state == "there" else None
        )


def test_what_an_earlier_release_left_is_put_right(shop, db):
    failed = write(shop, "earlier", "fail", "failed")
    linked = write(shop, "earlier", "there", "healthy_complete", failed)
    shop.verdict(failed, "resolved")
    unread = "update ended set resolved_by = null, link_read = false where run_id = %s"
    db.execute(unread, [failed])
    Resolver(10**12).turn(db, threading.Event())
    resolved = "select resolved_by from ended where run_id = %s"
    wait_until(lambda: db.execute(resolved, [failed]).fetchone() == (linked,))

    lost = write(shop, "lost", "fail", "failed")  # as if an earlier aggregator had its receipt
    db.execute("update ended set resolved_by = %s where run_id = %s", [linked, lost])
    correct_verdicts(db)
    assert shop.verdict(lost, "resolved")["resolved_by"] == linked


def test_an_effect_that_an_earlier_release_left_unknown_gets_its_remedy(shop, db):
    run_id = shop.send("book", "unadvised", carrier="never")
    effect = shop.verdict(run_id, "uncertain_effect")["evidence"]["effect"]
    with Receipts(shop.system.settings) as receipts:  # at equal times, this one stands
        unadvised = effect | {"v": 1, "workflow_id": "book", "run_id": run_id}
        receipts.send(msgspec.convert(unadvised, Effect))
    wait_until(lambda: "do not retry" in shop.verdict(run_id, "uncertain_effect")["action"])
    forget = "update waits set detail = (detail::jsonb - 'remedy')::text where run_id = %s"
    db.execute(forget, [run_id])

    advise_effects(db)
    assert verdicts.run_state(db, run_id).retry_is_safe
    wait_until(lambda: "is safe" in shop.verdict(run_id, "uncertain_effect")["action"])


def test_an_acknowledgement_names_the_cause_and_the_time_that_were_shown(shop, page):
    with Receipts(shop.system.settings) as receipts:
        run = receipts.run("mailer", "twice")
        run.effect("mail-1", "mail.send", "unknown")
        shown = shop.verdict("twice", "uncertain_effect")
        page.goto("/verdict?workflow_id=mailer&run_id=twice")
        seen = json.loads(button(page, "Acknowledge").get_attribute("data-body"))
        assert seen == {name: shown[name] for name in seen}

        run.effect("mail-2", "mail.send", "unknown")
        wait_until(lambda: "1 more" in shop.verdict("twice", "uncertain_effect")["reason"])
        assert "another reason" in shop.post("/verdicts/acknowledge", json=seen).json()["error"]

        for name in ("mail-1", "mail-2"):
            run.effect(name, "mail.send", "none")
        shop.verdict("twice", "stuck")
        run.effect("mail-1", "mail.send", "unknown")
    assert shop.verdict("twice", "uncertain_effect")["reason"] == shown["reason"]
    refused = shop.post("/verdicts/acknowledge", json=seen)
    assert (refused.status_code, "is over" in refused.text) == (409, True)
    page.reload()
    press(page, "Acknowledge")
    shop.verdict("twice", "uncertain_effect", acknowledged=True)


def test_a_list_has_a_total_and_pages_and_is_acknowledged_after_a_preview(shop, page):
    def doubt(*run_ids):
        with Receipts(shop.system.settings) as receipts:
            for run_id in run_ids:
                run = receipts.run("reports", run_id)
                run.deliverable("report", passed=True)
                run.failed()
        shop.verdict(run_ids[-1], "uncertain")

    doubt(*map(str, range(23)))
    wait_until(lambda: shop.get("/verdicts", verdict="uncertain", limit=1)["total"] == 23)
    page.goto("/verdicts?verdict=uncertain")
    expect(page.locator("#verdicts .total")).to_have_text("23")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#verdicts article")).to_have_count(3)
    expect(page.get_by_role("link", name="Previous page")).to_be_visible()
    second_page = page.url

    dry = shop.system.cli("health", "--verdict=uncertain", "--acknowledge=ana", "--dry-run")
    assert dry.stdout == "Would acknowledge 23 uncertain verdicts.\n"
    fewer = shop.post("/verdicts/acknowledge-all", json={"verdict": "uncertain", "at_most": 22})
    assert fewer.status_code == 409
    page.get_by_role("link", name="Acknowledge all").click()
    expect(button(page, "Acknowledge 23")).to_be_visible()
    doubt("later")
    press(page, "Acknowledge 23")
    expect(page.get_by_text("Acknowledged 23 uncertain verdicts.")).to_be_visible()
    wait_until(lambda: shop.get("/verdicts/counts")["uncertain"] == 1)
    page.goto(second_page)
    expect(page.locator("#verdicts .empty")).to_contain_text("The list still has 1.")


def test_a_quarantined_run_is_said_to_be_so(shop):
    found = shop.verdict(shop.quarantine("verdicts"), "stuck")
    assert found["reason"] == "the run is quarantined"
    assert found["action"] == "migrate, replan or abort"
