"""The dashboard in real Chromium, on real runs."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect
from support.chromium import button, card, look_away, press, refresh
from support.shop import OWNERS
from support.waiting import wait_until

from keylane.receipts import Receipts

MARKUP = """"'><img src=x class=injected><script class=injected>alert(1)</script>"""


@pytest.fixture(scope="module", autouse=True)
def indexing(shop):
    """Started first and looked at last: a standing verdict gets new evidence only every 30 s."""
    return shop.send("index", "six")


def counts_shown(page):
    tiles = page.locator(".tile").evaluate_all("all => all.map(t => [t.id, t.innerText])")
    return {id.removeprefix("count-"): int(text.split()[0]) for id, text in tiles}


def test_an_approval_survives_refreshes_while_it_is_typed_in(shop, page):
    earlier, run_id = shop.send("refund", "earlier"), shop.send("refund", "typed", cents=2**70)
    token = shop.listed("/approvals", earlier)["resume_token"]
    shop.listed("/approvals", run_id)
    page.goto("/inbox")
    look_away(page)
    expect(card(page, run_id).locator("pre")).to_contain_text(f'"order": "typed", "cents": {2**70}')
    card(page, run_id).get_by_label("Reason").focus()
    page.keyboard.type("checked with ")

    shop.post(f"/approvals/{token}/reject")
    later = shop.send("refund", "later")
    expect(card(page, later)).to_be_visible()
    expect(card(page, earlier)).to_have_count(0)
    page.keyboard.type("finance")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")

    expect(page.locator("#outcome")).to_have_text("Approved.")
    [wait] = shop.run(run_id, "completed")["waits"]
    assert (wait["decided_by"], wait["reason"]) == ("operator", "checked with finance")


def test_whoever_decides_second_is_told(shop, page):
    run_id = shop.send("refund", "second")
    token = shop.listed("/approvals", run_id)["resume_token"]
    page.goto("/inbox")
    card(page, run_id).get_by_label("Reason").fill("too much")
    page.route("**/inbox", lambda route: route.abort())  # so that the page does not know yet
    expect(page.locator("#trouble")).to_be_visible()

    shop.client(OWNERS["ana"]).post(f"/api/v1/approvals/{token}/approve")
    press(card(page, run_id), "Reject")

    expect(page.locator("#outcome")).to_contain_text("already decided: approved, by ana")
    expect(button(card(page, run_id), "Approve")).to_be_disabled()


def test_an_unknown_effect_is_resolved(shop, page):
    run_id = shop.send("charge", "resolved")
    shop.listed("/effects", run_id)
    page.goto("/inbox")

    card(page, run_id).get_by_label("Its result").fill("{charge")
    press(card(page, run_id), "It happened")
    expect(page.locator("#outcome")).to_contain_text("is not JSON")
    card(page, run_id).get_by_label("Its result").fill('{"charge": "ch_1"}')
    press(card(page, run_id), "It happened")

    run = shop.run(run_id, "completed")
    assert run["output"] == {"charge": "ch_1"}
    assert [(each["evidence"], each["attempts"]) for each in run["effects"]] == [("operator", 1)]


def test_a_quarantined_run_is_migrated(shop, page):
    run_id = shop.quarantine("migrated")
    page.goto("/inbox")

    expect(card(page, run_id)).to_contain_text("the file invoice-migrated.pdf changed")
    press(card(page, run_id), "Migrate")

    assert shop.run(run_id, "completed")["output"] == "archived"


def test_a_conversation_is_read_in_its_run_and_its_session_and_deleted(shop, page):
    run = shop.run(shop.send("support", MARKUP, text="Where is my parcel?"), "completed")
    assert [line["role"] for line in run["conversation"]] == ["user", "assistant"]
    page.goto(f"/runs/{run['run_id']}")
    expect(page.locator(".line.user")).to_contain_text("Where is my parcel?")
    reply = page.locator(".line.assistant")
    expect(reply).to_contain_text(re.compile(r"scripted/support\s*10 in, 2 out\s+[\d.]+ m?s"))
    expect(reply).to_contain_text("Your parcel left <b>today</b>.")
    expect(page.locator("#facts")).to_contain_text(re.compile(r"Tokens\s*12\s*Cost\s*not known"))
    assert page.locator(".injected").count() == 0
    page.get_by_role("link", name="Storage").click()
    page.get_by_role("link", name=MARKUP).click()

    expect(page.locator("#messages")).to_contain_text("Where is my parcel?")
    expect(page.locator("#messages")).to_contain_text("Your parcel left <b>today</b>.")
    assert page.locator(".injected").count() == 0
    press(page, "Delete")

    expect(page.locator("main")).to_contain_text("No session is stored")
    assert shop.get("/sessions")["items"] == []


def test_a_stuck_run_gets_one_recovery(shop, page):
    run_id = shop.send("sync", "recovered")
    shop.verdict(run_id, "stuck")
    page.goto(f"/runs/{run_id}")

    press(page, "Recover once")

    expect(page.locator("#verdict")).to_contain_text("It has had its one recovery.")
    assert page.get_by_role("button", name="Recover once").count() == 0
    assert shop.post(f"/runs/{run_id}/recover").status_code == 409


def test_a_false_success_is_reopened_or_checked_again(shop, page):
    run_id = shop.send("ship", "reopened", lost="booking")
    shop.verdict(run_id, "false_success")
    page.goto(f"/runs/{run_id}")

    press(page, "Reopen")
    # The tool declares nothing, so the linked run asks whether its call took effect.
    expect(page.locator("#verdict")).to_contain_text("did this call to shop.ship take effect?")
    shop.system.write({"booking": ""})
    press(page, "Check again")
    expect(page.locator("#verdict header .badge")).to_have_text("Healthy complete")

    page.locator("#facts div", has_text="Linked run").get_by_role("link").click()
    expect(page.locator("#facts")).to_contain_text("Linked from")
    press(page, "It happened")
    expect(page.locator("#verdict header .badge")).to_have_text("Healthy complete")


def test_a_run_links_to_the_one_it_waits_behind_or_was_replaced_by(shop, page):
    active, replaced, newest = (shop.send("track", "linked") for _ in range(3))
    shop.run(replaced, "cancelled")
    page.goto(f"/runs/{replaced}")

    page.locator("#facts div", has_text="Replaced by").get_by_role("link").click()
    expect(page).to_have_url(f"/runs/{newest}")
    page.locator("#facts div", has_text="Waits behind").get_by_role("link").click()
    expect(page).to_have_url(f"/runs/{active}")
    page.goto("/lanes")
    lane = page.locator("#lanes tr", has=page.locator(f"a[title='{active}']"))
    expect(lane).to_contain_text(newest[-10:])


def test_markup_stays_text_and_no_page_is_wider_than_a_phone(shop, page):
    run_id = shop.send("refund", MARKUP, note=f"\u202e{MARKUP}")
    outside = f"{MARKUP}/\0é"
    with Receipts(shop.system.settings) as receipts:
        run = receipts.run(outside, outside)
        run.progress(MARKUP, MARKUP)
        run.effect(MARKUP, MARKUP, "unknown", MARKUP)
    shop.system.produce("health", [MARKUP.encode()], key=MARKUP)
    shop.verdict(run_id, "waiting")
    shop.verdict(outside, "uncertain_effect")
    page.set_viewport_size({"width": 360, "height": 700})

    for path in ("/inbox", "/runs", f"/runs/{run_id}", "/lanes", "/verdicts", "/"):
        page.goto(path)
        expect(page.locator("#dead-letters" if path == "/inbox" else "main")).to_contain_text(
            MARKUP
        )
        assert page.locator(".injected").count() == 0
        assert "\u202e" not in page.content()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    page.locator("a.outside").click()
    expect(page.locator("#receipt-effect")).to_contain_text(f"Evidence: {MARKUP}")
    assert page.locator(".injected").count() == 0

    press(page, "Acknowledge")
    expect(page.locator("#verdict")).to_contain_text("Acknowledged by operator")


def test_a_page_on_another_port_cannot_act(shop, page):
    cookies = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["cookie"])
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            action = f"{shop.url}/api/v1/agents/label/pause"
            self.wfile.write(f"<form method=post action={action}><button>Go</button>".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        assert page.evaluate("[document.cookie, localStorage.length]") == ["", 0]
        press(page, "Go")
        expect(page.locator("body")).to_contain_text("can only read")
        server.shutdown()
    # The neighbour's server was sent the cookie, and that is not enough either.
    sent = shop.client().post("/api/v1/agents/label/pause", headers={"cookie": cookies[0]})

    assert sent.status_code == 403
    page.goto("/")
    press(page.locator("#agent-label"), "Pause")
    wait_until(lambda: any(agent["paused"] for agent in shop.get("/agents")["items"]))


def test_signing_out_and_in_again_as_an_owner(shop, page):
    assert page.url == f"{shop.url}/"
    shop.listed("/approvals", shop.send("refund", "for-ana"))
    press(page, "Sign out")

    page.get_by_label("Token").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That token is not valid.")
    page.get_by_label("Token").fill(OWNERS["ana"])
    press(page, "Sign in")

    expect(page).to_have_url("/inbox")
    expect(page.locator("#pages a")).to_have_text([f"Inbox {page.locator('article').count()}"])
    press(page.locator("article", has_text="for-ana"), "Approve")
    expect(page.locator("#outcome")).to_have_text("Approved.")
    page.context.clear_cookies()
    refresh(page)
    expect(page.locator("#trouble")).to_have_text(re.compile("Not updated since .* signed out"))


def test_every_page_in_the_menu_opens(shop, page):
    for link in page.locator("#pages a").all():
        assert shop.api.get(link.get_attribute("href")).status_code == 200
    page.goto("/deployments")
    expect(page.locator("#deployments .badge")).to_have_text("Active")
    page.goto("/api/docs")
    expect(page.locator("#submit_event")).to_contain_text("Idempotency-Key")


def test_six_live_runs_show_six_verdicts_with_their_evidence(shop, page, indexing):
    runs = {
        "working": (indexing, "progress", "products"),
        "waiting": (shop.send("refund", "six"), "wait", "Open, with ana"),
        "stuck": (shop.send("sync", "six"), "progress", "No receipt."),
        "uncertain_effect": (shop.send("charge", "six"), "effect", "Unknown shop.charge_card"),
        "false_success": (shop.send("ship", "six", lost="six"), "deliverable", "no booking at"),
        "healthy_complete": (shop.send("ship", "six"), "deliverable", "booking 77120"),
    }

    # The overview was loaded before these existed.
    for name in ("stuck", "uncertain_effect", "false_success"):
        expect(card(page, runs[name][0]).locator(".badge")).to_have_class(f"badge {name}")
    for name, (run_id, _, _) in runs.items():
        shop.verdict(run_id, name)
    wait_until(lambda: counts_shown(page) == shop.get("/verdicts/counts"), what="the counts")
    expect(page.locator("h1")).to_contain_text("runs need a person")
    assert page.locator(".chart.ended rect").count() > 0
    offered = {
        name: card(page, runs[name][0]).locator(".actions button").all_inner_texts()
        for name in ("stuck", "uncertain_effect", "false_success")
    }
    assert offered == {
        "stuck": ["Recover once", "Cancel run"],
        "uncertain_effect": ["It happened", "It did not happen"],
        "false_success": ["Check again", "Reopen"],
    }

    for name, (run_id, receipt, evidence) in runs.items():
        verdict = shop.verdict(run_id, name)
        page.goto(f"/runs/{run_id}")
        expect(page.locator("#verdict header .badge")).to_have_class(f"badge {name}")
        expect(page.locator("#verdict")).to_contain_text(verdict["action"])
        expect(page.locator(f"#receipt-{receipt}")).to_contain_text(evidence)


def test_a_saga_is_answered_and_ended_from_its_page(shop, page):
    failed = shop.send("saga", MARKUP)
    shop.run(failed, "failed")
    page.goto(f"/runs/{failed}")
    expect(page.locator("#tracebacks")).to_contain_text(f"ValueError: {MARKUP}")
    again = shop.post(f"/runs/{failed}/retry").json()["run_id"]
    shop.listed("/effects", again)
    page.goto(f"/runs/{again}")
    expect(page.locator("#verdict")).to_contain_text("shop.pay_back still stand?")
    press(page, "It stands")
    expect(page.locator("#waits")).to_contain_text("goes on without its result")
    press(page, "Approve")
    page.get_by_label("Its context, as JSON").fill('{"receipt": "r&1"}')
    press(page, "It happened")
    assert shop.listed("/signals", again)["name"] == "r&1"
    press(page, "Force its end")
    assert [step["kind"] for step in shop.run(again, "cancelled")["steps"]][-1] == "signal"
