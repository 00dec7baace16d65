"""A click acts on what was shown: in real Chromium, with a pointer that rests."""

import json
import os
import pty
import random
import re
import secrets
import subprocess
from collections import Counter

import pytest
from confluent_kafka.admin import NewTopic
from playwright.sync_api import expect
from support.chromium import button, card, look_away, press, refresh
from support.shop import OWNERS
from support.system import environ
from support.waiting import wait_until

from keylane.store.database import connect
from keylane.streams import clients

TOPIC = f"refunds-{secrets.token_hex(8)}"
FILES = {
    "agents/parcel.yaml": """
        name: parcel
        description: A test.
        type: workflow
        workflow: parcels.parcel
        max_concurrent_runs: 20
        concurrency: {key: order}
    """,
    "agents/payout.yaml": """
        name: payout
        description: A test.
        type: workflow
        workflow: parcels.payout
        concurrency: {key: order}
        approval: {tools: [parcels.pay_out], owner: ana}
    """,
    "agents/wire.yaml": "{name: wire, description: A test., type: tool, tool_name: parcels.wire}",
    "connectors/refunds.yaml": f"""
        type: kafka
        mode: inbound
        config: {{topic: {TOPIC}}}
        agents: [refund]
    """,
    "tools/parcels.py": """
        from pydantic import SecretStr

        def pay_out(order: str, currency: str = "EUR", pin: SecretStr = SecretStr("pin-7719")):
            return currency

        def wire(payload: dict):
            raise OSError("the line broke")
    """,
    "workflows/parcels.py": """
        from tools.parcels import pay_out
        from keylane import WaitTimeout

        async def parcel(run, payload):
            try:
                first = await run.signal("delivered", owner="ana", timeout=payload.get("for", 600))
            except WaitTimeout:
                first = "late"
            return [first, await run.signal("delivered", owner="ana")]

        async def payout(run, payload):
            return await run.call(pay_out, payload["order"])
    """,
}

UNDER = "([x, y]) => document.elementFromPoint(x, y).closest('button')?.dataset.address"


def rest_on(target):
    """Gives the point."""
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    point = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
    target.page.mouse.move(*point)
    return point


def click_in_place(page):
    page.mouse.down()
    page.mouse.up()


def freeze(page):
    """The page learns nothing more, as when a click comes before the next update."""
    page.route(page.url, lambda route: route.abort())
    refresh(page)
    expect(page.locator("#trouble")).to_be_visible()


def following(shop, path, earlier):
    """The run's next item in a list."""
    return wait_until(
        lambda: (
            (it := shop.listed(path, earlier["run_id"]))["resume_token"] != earlier["resume_token"]
            and it
        )
    )


def approval(shop, order, **payload):
    return shop.listed("/approvals", shop.send("refund", order, **payload))


def test_the_next_refund_does_not_slide_under_a_resting_pointer(shop, page):
    shop.system.admin.create_topics([NewTopic(TOPIC, 1)])[TOPIC].result()
    producer = clients.producer(shop.system.settings)
    for cents in (5, 99_000):
        producer.produce(TOPIC, json.dumps({"order": cents, "cents": cents}))
    assert producer.flush(60) == 0
    first_listed, other = wait_until(lambda: (it := shop.get("/approvals")["items"])[1:] and it)
    page.clock.install()
    page.goto("/inbox")
    first = card(page, first_listed["run_id"])
    rest_on(button(first, "Approve"))
    box = button(first, "Approve").bounding_box()
    page.reload()  # the pointer does not move again

    shop.post(f"/approvals/{first_listed['resume_token']}/reject")
    expect(first).to_contain_class("gone")
    page.clock.fast_forward("10:00")
    later = approval(shop, "later")
    expect(card(page, later["run_id"])).to_be_visible()
    unknown = shop.send("charge", "above")
    expect(page.locator("#effects-title")).to_have_text("Unknown effects 1")
    expect(page.locator("#held")).to_be_visible()
    expect(page.get_by_text("No effect is in doubt.")).to_be_hidden()
    click_in_place(page)

    assert button(first, "Approve").bounding_box() == box
    assert first.locator("button:enabled").count() == 0
    said = "end => getComputedStyle(end, '::after').content"
    assert first.locator(".end").evaluate(said) == '"No longer open"'
    look_away(page)
    expect(first).to_have_count(0)
    expect(card(page, unknown)).to_be_visible()
    expect(page.locator("#held")).to_be_hidden()
    assert shop.listed("/approvals", other["run_id"]) == other


def test_a_second_click_finds_a_dead_button_and_the_banner_moves_nothing(shop, page):
    mine, other = approval(shop, "mine"), approval(shop, "other")
    page.goto("/inbox")
    approve = button(card(page, mine["run_id"]), "Approve")
    point, box = rest_on(approve), approve.bounding_box()
    freeze(page)
    assert approve.bounding_box() == box

    click_in_place(page)
    expect(page.locator("#outcome")).to_have_text("Approved.")
    assert card(page, mine["run_id"]).locator("button:enabled").count() == 0
    page.unroute_all()
    expect(card(page, mine["run_id"])).to_contain_class("gone")
    click_in_place(page)

    assert mine["resume_token"] in page.evaluate(UNDER, point)
    assert shop.listed("/approvals", other["run_id"]) == other


def test_a_pointer_that_the_page_never_saw_presses_nothing_that_slid_under_it(shop, page):
    gone, kept = approval(shop, "slid-1"), approval(shop, "slid-2")
    page.set_viewport_size({"width": 1280, "height": 3000})
    page.goto("/inbox")
    x, y = point = rest_on(button(card(page, gone["run_id"]), "Approve"))
    page = page.context.new_page()  # a tab that opens under the pointer
    page.set_viewport_size({"width": 1280, "height": 3000})
    page.clock.install()
    page.goto("/inbox")

    shop.post(f"/approvals/{gone['resume_token']}/reject")
    expect(card(page, gone["run_id"])).to_contain_class("gone", timeout=20_000)
    effect = shop.listed("/effects", shop.send("charge", "slid-above"))
    refresh(page)
    expect(button(card(page, effect["run_id"]), "It happened")).to_be_enabled()
    page.evaluate("refresh()")
    assert gone["resume_token"] in page.evaluate(UNDER, point)

    shop.post(f"/effects/{effect['resume_token']}/happened", json=1)
    page.clock.fast_forward("20:00")  # a wall monitor tidies up
    wait_until(lambda: kept["resume_token"] in (page.evaluate(UNDER, point) or ""))
    page.mouse.move(x + 1, y), page.mouse.move(x + 2, y)
    click_in_place(page)

    expect(page.locator("#outcome")).to_contain_text("Nothing was done")
    assert shop.listed("/approvals", kept["run_id"]) == kept
    click_in_place(page)
    expect(page.locator("#outcome")).to_have_text("Approved.")


def test_a_touch_screen_drops_a_settled_card_and_takes_a_tap(shop, browser):
    gone, kept = approval(shop, "tap-1"), approval(shop, "tap-2")
    phone = {"has_touch": True, "is_mobile": True, "viewport": {"width": 390, "height": 3000}}
    with browser.new_context(base_url=shop.url, **phone) as context:
        page = context.new_page()
        page.goto(f"/login?token={shop.system.token}")
        page.goto("/api/docs")
        badge = page.locator("#pages .count").bounding_box(timeout=5000)
        assert badge["x"] + badge["width"] < page.locator("[href='/runs']").bounding_box()["x"]
        page.goto("/inbox")
        shop.post(f"/approvals/{gone['resume_token']}/reject")
        refresh(page)
        expect(card(page, gone["run_id"])).to_have_count(0)
        button(card(page, kept["run_id"]), "Approve").tap()
        expect(page.locator("#outcome")).to_have_text("Approved.")


@pytest.mark.parametrize("by", ["pointer", "keyboard"])
def test_pause_does_not_turn_into_resume(shop, page, by):
    row = page.locator("#agent-label")
    pause = button(row, "Pause")
    rest_on(pause) if by == "pointer" else (page.keyboard.press("Tab"), pause.focus())
    box = pause.bounding_box()

    shop.post("/agents/label/pause")
    refresh(page)
    expect(row.locator("button:enabled", has_text="Pause")).to_have_count(0)
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    if by == "pointer":
        assert pause.bounding_box() == box
        click_in_place(page)
    else:
        page.keyboard.press("Enter")

    look_away(page)
    press(row, "Resume")
    expect(button(row, "Pause")).to_be_enabled()
    assert [request.url.rpartition("/")[2] for request in sent] == ["resume"]


def drawn(chance):
    """A page's content, in which anything may differ from the last."""

    def lines():
        return "<p>A line</p>" * chance.choice([1, 1, 1, 3])

    def act(name):
        return f"<button data-address='/{name}/{chance.choice('aaab')}'>Act</button>"

    def some(count):
        names = [n for n in range(count) if chance.random() < 0.7]
        return names[::-1] if chance.random() < 0.2 else names

    cards = [
        f"<article class=card id=card-{n} data-keep><header><b>{n}</b><span class=end>now</span>"
        f"</header>{lines()} <div class=actions>{act(n)} {act(f'other-{n}')}</div></article>"
        for n in some(7)
    ]
    rows = [
        f"<tr id=row-{n} data-keep><td><a href='/{chance.choice('aab')}'>"
        f"{'run ' * chance.choice([1, 1, 9])}</a></td><td>{act(f'row-{n}')}</td></tr>"
        for n in some(chance.choice([0, 4, 4]))
    ]
    return " ".join(
        [
            f"<h1>{'A heading ' * chance.choice([1, 1, 30])}</h1>",
            chance.choice(["", "", f"<section id=warning>{lines()}</section>"]),
            f"<div class=actions>{act('all')}</div>",
            f"<section id=cards class=cards>{' '.join(cards)}</section>",
            f"<table><tbody>{''.join(rows)}</tbody></table>" if rows else "<p class=empty>No</p>",
        ]
    )


POINTED = """([x, y]) => {
    const at = document.elementsFromPoint(x, y).find(it => !it.closest("#notices"));
    const seen = it => it && [it.id, it.dataset.address, it.href,
        it.getBoundingClientRect().x, it.getBoundingClientRect().y];
    return {item: seen(at.closest("[data-keep]")), control: seen(at.closest("a, button"))};
}"""


@pytest.mark.parametrize("seed", range(2))
def test_no_change_to_a_page_moves_what_is_pointed_at(shop, page, seed):
    chance, frame = random.Random(seed), shop.api.get("/deployments").text
    content = drawn(chance)

    def serve(route):
        whole = re.sub("(?s)(<main.*?>).*</main>", rf"\1{content}</main>", frame)
        route.fulfill(body=whole, content_type="text/html")

    page.add_init_script("window.setInterval = () => {}")
    page.route("**/drawn", serve)
    page.goto("/drawn")
    update, held = "refresh()", 0
    for _ in range(8):
        targets = page.locator("main :is(button, a, header)")
        point = rest_on(targets.nth(chance.randrange(targets.count())))
        page.evaluate("by => scrollBy(0, by)", chance.choice([0, 0, -90, 2000]))
        for _ in range(3):
            before, content = page.evaluate(POINTED, point), drawn(chance)
            page.evaluate(update)
            after = page.evaluate(POINTED, point)
            assert after["control"] in (before["control"], None)
            assert after["item"] == before["item"] or not before["item"]
            live = page.locator("main button:enabled")
            for address in live.evaluate_all("all => all.map(it => it.dataset.address)"):
                assert f"'{address}'" in content
            held += page.locator("#held").is_visible()
        look_away(page)
        page.evaluate(update)
        assert page.locator("main").text_content() == re.sub("<.*?>", "", content)
        assert page.locator(".gone, :disabled").count() == 0
    assert held


def test_of_two_answers_to_a_signal_the_second_is_refused(shop, page):
    first = shop.listed("/signals", run_id := shop.send("parcel", "twice"))
    page.goto("/inbox")
    freeze(page)
    command = "signal", run_id, "delivered", '"at the door"', "--token"
    shop.system.json(*command, first["resume_token"])
    second = following(shop, "/signals", first)

    card(page, run_id).get_by_label("Value").fill('"by the gate"')
    press(card(page, run_id), "Send signal")

    expect(page.locator("#outcome")).to_contain_text("already decided: signalled")
    assert shop.listed("/signals", run_id) == second
    page.unroute_all()
    page.goto(f"/runs?agent=parcel&key=…{run_id[-10:]}")
    assert page.url.endswith(f"/runs/{run_id}")
    assert not re.search("bare|counts", page.locator("#history").inner_text())
    press(page.locator("#waits"), "Send signal")
    assert shop.run(run_id, "completed")["output"] == ["at the door", None]


def test_an_answer_to_a_wait_that_timed_out_is_not_kept_for_the_next(shop):
    run_id = shop.send("parcel", "late", **{"for": 0.2})
    waits = wait_until(lambda: (it := shop.run(run_id, "waiting")["waits"])[1:] and it)
    late, waiting = (wait["resume_token"] for wait in waits)

    def answer(token, client=shop.api, name="delivered"):
        return client.post(f"/api/v1/runs/{run_id}/signals/{name}?resume_token={token}", json=1)

    assert (answer(late).status_code, "expired" in answer(late).text) == (409, True)
    assert answer("").status_code == answer(waiting, name="other").status_code == 404
    assert answer(waiting, shop.client(OWNERS["on_call"])).status_code == 404
    assert answer(waiting, shop.client(OWNERS["ana"])).status_code == 200
    assert shop.run(run_id, "completed")["output"] == ["late", 1]


@pytest.mark.parametrize("path", ["/inbox", "/runs/{}"])
def test_an_old_card_does_not_cause_a_third_charge(shop, page, path):
    first = shop.listed("/effects", run_id := shop.send("charge", f"thrice{path}"))
    page.goto(path.format(run_id))
    freeze(page)
    shop.post(f"/effects/{first['resume_token']}/not-happened")
    second = following(shop, "/effects", first)

    press(page.locator(f"[id='decide-{first['resume_token']}']"), "It did not happen")

    expect(page.locator("#outcome")).to_contain_text("already decided: not happened")
    late = shop.post(f"/effects/{first['operation_id']}/not-happened")
    assert late.status_code == 409 and second["resume_token"] in late.text
    assert shop.listed("/effects", run_id) == second
    told = [(it["attempt"], it["not_happened_by"]) for it in (first, second)]
    assert told == [(1, None), (2, "operator")]
    old = page.locator(f"[id='decide-{first['resume_token']}']")
    rest_on(button(old, "It did not happen"))
    page.unroute_all()
    expect(page.locator(".gone", has=old)).to_contain_text("Attempt 1.")
    if path != "/inbox":
        assert "No longer open" in old.evaluate("it => getComputedStyle(it, '::after').content")
    expect(page.locator(f"[id='ask-{second['resume_token']}']")).to_contain_text(
        "Attempt 2. operator said that an earlier one did not happen."
    )
    shop.post(f"/effects/{second['operation_id']}/happened", json=1)
    assert shop.run(run_id, "completed")["effects"][0]["attempts"] == 2


def test_an_effects_token_holds_in_a_linked_run_until_the_call_is_made_again(shop):
    failed = shop.run(shop.send("wire", "linked"), "failed")["run_id"]
    first = shop.listed("/effects", failed)
    assert first["takes_result"]
    linked = shop.post(f"/runs/{failed}/retry").json()["run_id"]
    shop.run(linked, "waiting")

    assert shop.post(f"/effects/{first['resume_token']}/not-happened").status_code == 200
    second = following(shop, "/effects", first)
    again = shop.system.cli("effects", "resolve", first["resume_token"], "--not-happened")

    assert again.returncode and "already decided" in again.stderr
    assert second["operation_id"] == first["operation_id"]
    assert shop.listed("/effects", failed)["resume_token"] == second["resume_token"]


def test_an_empty_result_is_warned_of_where_a_step_would_get_it(shop, page):
    waiting, cancelled, given = (shop.send("charge", f"empty-{n}") for n in range(3))
    token = shop.listed("/effects", waiting)["resume_token"]
    shop.listed("/effects", given), shop.listed("/effects", cancelled)
    shop.post(f"/runs/{cancelled}/cancel", json={"force": True})
    shop.run(cancelled, "cancelled")
    page, asked = page.context.new_page(), []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    page.goto("/inbox")

    card(page, given).get_by_label("Its result").fill("null")
    for run_id in (cancelled, given):
        press(card(page, run_id), "It happened")
        expect(card(page, run_id).locator("button:enabled")).to_have_count(0)
    assert not asked
    press(card(page, waiting), "It happened")
    assert "the step gets null, for good" in asked.pop()

    terminal, its_end = pty.openpty()
    os.write(terminal, b"n\n")
    command = [*shop.system.command, "effects", "resolve", token, "--happened"]
    where = {"cwd": shop.system.directory, "env": environ(shop.system.env)}
    assert subprocess.run(command, stdin=its_end, stderr=its_end, timeout=90, **where).returncode
    assert b"the step gets null, for good" in os.read(terminal, 4000)
    os.close(terminal), os.close(its_end)
    assert "gets null, for good" in shop.post(f"/effects/{token}/happened").json()["warning"]


def test_a_card_shows_its_key_its_run_and_the_defaults(shop, page):
    run_id = shop.send("payout", "order-77")
    listed, defaults = shop.listed("/approvals", run_id), {"currency": "EUR", "pin": "**********"}
    signalled = shop.listed("/signals", shop.send("parcel", "order-78"))["run_id"]
    unknown = shop.listed("/effects", shop.send("charge", "order-79"))["run_id"]
    assert (listed["key"], listed["defaults"]) == ("order-77", defaults)
    assert '"currency":"EUR"' in shop.system.cli("approvals", "list", "--agent", "payout").stdout
    page.goto("/runs?agent=payout")
    page.get_by_label("Key or run id").fill("no-such-order")
    press(page, "Cancel all…")
    expect(page.locator("#list")).to_contain_text("agent payout, key no-such-order.", timeout=9000)
    assert page.locator("h1").inner_text() == "Cancel 0 runs"
    page.goto(f"/runs/{run_id}")
    expect(page.locator(".defaults")).to_contain_text('"currency": "EUR"')
    page.goto("/inbox")
    for each, key in ((run_id, "order-77"), (signalled, "order-78"), (unknown, "order-79")):
        expect(card(page, each).locator("header .key")).to_have_text(key)

    page.goto(f"/login?token={OWNERS['ana']}")
    own = page.locator("article", has_text="order-77")
    expect(own.locator("header")).to_contain_text(run_id[-10:])
    expect(own.locator(".defaults")).to_contain_text('"currency": "EUR"')
    assert own.locator("a").count() == 0
    assert "pin-7719" not in page.content()


def test_the_inbox_counts_and_pages_each_of_its_lists(shop, page):
    for n in range(21):
        shop.send("refund", f"page-{n}"), shop.send("parcel", f"page-{n}")
    shop.system.produce("events", [b"no event"] * 21)
    for path in ("/approvals", "/signals"):
        wait_until(lambda p=path: sum("page-" in it["key"] for it in shop.get(p)["items"]) == 21)
    wait_until(lambda: shop.get("/dead-letters")["total"] == 21)
    totals = {it: len(shop.get(f"/{it}")["items"]) for it in ("approvals", "signals", "effects")}
    assert {it: shop.get(f"/{it}", limit=1)["total"] for it in totals} == totals
    assert shop.get("/approvals", agent="parcel")["total"] == 0
    assert shop.api.get("/api/v1/signals?cursor=x").status_code == 400
    for path in ("/runs", "/inbox"):
        page.goto(path)
        expect(page.locator("#pages .count")).to_have_text(str(sum(totals.values()) + 21))

    for name in ("approvals", "dead-letters", "signals"):
        page.locator(f"#{name}").get_by_role("link", name="Next page").click()
    for name in ("approvals", "dead-letters", "signals"):
        total = totals.get(name, 21)
        expect(page.locator(f"#{name} .total")).to_have_text(str(total))
        expect(page.locator(f"#{name} article")).to_have_count(total - 20)
    approvals = shop.get("/approvals")["items"]
    with connect(shop.system.settings) as db:  # as retention does with an ended run's
        db.execute("delete from waits where token = %s", [approvals[19]["resume_token"]])
    page.reload()
    expect(page.locator("#approvals article")).to_have_count(len(approvals) - 20)
    look_away(page)
    for each in approvals[20:]:
        shop.post(f"/approvals/{each['resume_token']}/reject")
    expect(page.locator("#approvals .empty")).to_contain_text("The list still has 19.")
    page.locator("#approvals").get_by_role("link", name="Previous page").click()
    expect(page.locator("#approvals article")).to_have_count(19)
    expect(page.locator("#signals article")).to_have_count(totals["signals"] - 20)

    page.goto(f"/login?token={OWNERS['ana']}")
    expect(page.locator("#pages .count")).to_have_text(str(19 + totals["signals"]))


def test_no_two_buttons_of_a_page_have_the_same_name(shop, page):
    runs = []
    for key in ("one", "two"):
        runs += [shop.send(it, key) for it in ("refund", "track", "support", "charge", "sync")]
        runs += [shop.send("ship", key, lost=key), shop.send("ship", f"no-{key}", refused=True)]
        runs += [shop.send("wire", key), shop.quarantine(key)]
        shop.system.produce("events", [b"no event"])
    verdicts = {"uncertain_effect": 3, "stuck": 4, "false_success": 5, "failed": 6}
    for name, place in verdicts.items():
        shop.verdict(runs[place], name), shop.verdict(runs[place + 9], name)
    paths = [link.get_attribute("href") for link in page.locator("#pages a").all()]
    paths += [f"/verdicts?verdict={name}" for name in verdicts]
    paths += ["/runs?status=failed", "/dead-letters", "/search?q=one", "/erase?key=one"]
    seen = Counter()

    for path in paths + [f"/runs/{run_id}" for run_id in runs[:9]]:
        assert page.goto(path).ok, path
        names = re.findall(r'- .?button "(.*)"', page.locator("body").aria_snapshot())
        assert [name for name, count in Counter(names).items() if count > 1] == [], path
        assert not re.search(r"ago\.\w|from anyone", page.locator("main").inner_text()), path
        seen |= Counter(name.partition(":")[0] for name in names)

    for text in ("Approve", "Send signal", "It happened", "Migrate", "Replay", "Acknowledge"):
        assert seen[text] > 1, text
    for text in ("Reopen", "Recover once", "Pause", "Delete"):
        assert seen[text] > 1, text
