"""The search box, its routes and its command, on events that came through a connector."""

import json

import pytest
from playwright.sync_api import expect
from support.chromium import press
from support.waiting import wait_until

from keylane.operations.events import Sender
from keylane.receipts import Receipts

LONG = "k" * 300
EVENTS = {
    "first": {"id": "e-1", "order": "50%_off", "to": {"lines": ["Zoë Müller", "12 Elm"]}},
    "second": {"id": 7002, "order": "50%_off", "total": 19.95},
    "other": {"id": "e-3", "order": "50x_off", "note": "<b>zoe</b>, Straße, İzmir"},
    "number": {"id": "e-4", "order": 42},
    "long": {"id": "e-5", "order": LONG + "a"},
    "longer": {"id": "e-6", "order": LONG + "b"},
}
FILES = {
    "connectors/orders.yaml": """
        type: kafka
        mode: inbound
        config: {topic: "orders-${KEYLANE_ENVIRONMENT}", auto_offset_reset: earliest}
        agents: [support]
        event_id: id
    """
}


@pytest.fixture(scope="module")
def runs(shop):
    """By the names of EVENTS. One more event is cut short, and becomes a dead letter."""
    topic = shop.system.topic("orders")
    shop.system.produce(topic, list(EVENTS.values()), key="all")
    shop.system.produce(topic, [rb'{"to": "Zo\u00eb M\u00fcller",'], key="50%_off")
    shop.system.results(len(EVENTS))
    wait_until(lambda: shop.get("/dead-letters")["items"], what="the letter")
    ids = sorted(run["run_id"] for run in shop.get("/runs", agent="support")["items"])
    return dict(zip(EVENTS, (shop.run(each, "completed")["run_id"] for each in ids), strict=True))


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def listed(page):
    return page.locator("#runs a.id").evaluate_all("all => all.map(link => link.title)")


def test_one_box_finds_runs_sessions_and_letters_by_key_and_by_id(shop, page, runs):
    search(page, "  50%_off\t")
    assert listed(page) == [runs["second"], runs["first"]]
    expect(page.locator("#found-runs h2")).to_have_text("Runs 2")
    expect(page.locator("#found-sessions tbody")).to_contain_text("50%_off")
    expect(page.locator("#found-letters article")).to_contain_text("not JSON")

    short = page.locator("#runs a.id").last.inner_text()
    first = runs["first"]
    for text in (f" {first} ", first.upper(), short, first[-10:], " e-1"):
        search(page, text)
        assert listed(page) == [first], text
        expect(page.locator("#found-sessions tbody tr")).to_have_count(1)
    for text, name in [("7002", "second"), ("42", "number"), (LONG + "a", "long")]:
        search(page, text)
        assert listed(page) == [runs[name]]
        expect(page.locator("#found-sessions tbody tr")).to_have_count(1)

    search(page, "<i>50%</i>")
    expect(page.locator("h1")).to_have_text("Search for <i>50%</i>")
    expect(page.locator(".empty")).to_contain_text("No run, session or dead letter")


def test_a_value_is_found_in_the_payloads_of_a_time(page, runs):
    search(page, "zoë müller")
    press(page, "Search payloads")

    expect(page.locator("#runs tbody")).to_contain_text("to.lines.0")
    assert listed(page) == [runs["first"]]
    expect(page.locator("#found-letters article")).to_contain_text("u00fcller")

    page.get_by_label("Until").fill("1h")
    press(page, "Search payloads")
    expect(page.locator(".empty")).to_have_text("No run of that time has this value.")
    expect(page.locator("#found-letters")).to_have_count(0)
    page.get_by_label("Since").fill("yesterday")
    press(page, "Search payloads")
    expect(page.locator(".warning")).to_contain_text("since yesterday is neither a time")
    expect(page.get_by_label("Value")).to_have_value("zoë müller")


def test_both_searches_are_paged_without_gap_or_repeat(shop, runs):
    def pages(path, page_of, **query):
        found = page_of(shop.get(path, limit=1, **query))
        yield from (run["run_id"] for run in found[0])
        if found[1]:
            yield from pages(path, page_of, **query | {"cursor": found[1]})

    by_key = pages("/search", lambda a: (a["runs"]["items"], a["runs"]["next"]), text="50%_off")
    by_value = pages("/search/payloads", lambda a: (a["runs"], a["next"]), text="_OFF", since="1h")

    assert list(by_key) == [runs["second"], runs["first"]]
    assert list(by_value) == [runs["other"], runs["second"], runs["first"]]
    assert shop.get("/search", text="50%_off", limit=1)["runs"]["total"] == 2
    for text in ("STRASSE", "izmir"):
        assert len(shop.get("/search/payloads", text=text, since="1h")["runs"]) == 1
    assert shop.get("/search", text="\0")["runs"]["total"] == 0
    assert shop.get("/search/payloads", text="\0", since="1h")["runs"] == []


def test_a_run_that_has_not_ended_a_duplicate_and_another_systems_run_are_found(shop):
    sender = Sender(shop.system.settings)
    sent, duplicate = (sender.send("track", b'{"order": "t"}', "t-1") for _ in range(2))
    shop.run(duplicate, "waiting")
    with Receipts(shop.system.settings) as receipts:
        receipts.run("invoices", "january").running()
    shop.verdict("january", "working")

    for text in ("t-1", sent[-10:], duplicate):
        found = shop.get("/search", text=text)
        assert ([run["run_id"] for run in found["runs"]["items"]], found["verdicts"]) == (
            [sent],
            [],
        )
    assert shop.get("/search", text="january")["verdicts"][0]["workflow_id"] == "invoices"


def test_the_command_finds_the_same(shop, runs):
    def found(*arguments):
        done = shop.system.cli("search", *arguments, "--json")
        return [json.loads(line) for line in done.stdout.splitlines()]

    assert [each["kind"] for each in found(" 50%_off")] == ["run", "run", "session", "dead_letter"]
    [hit] = found("19.95", "--since", "1h")
    assert (hit["run_id"], hit["path"]) == (runs["second"], "total")
    assert runs["first"] in shop.system.cli("search", "e-1").stdout
    nothing = shop.system.cli("search", "nobody")
    assert (nothing.returncode, nothing.stderr) == (1, "Nothing was found.\n")
