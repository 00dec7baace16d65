"""Dead letters in the pages, the API and the commands. Their events come through a connector."""

import json
import re
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect
from support.chromium import button, press
from support.shop import Shop
from support.system import LONG_LEASE, System
from support.waiting import wait_until
from typer.testing import CliRunner

from keylane.cli.main import app
from keylane.errors import Conflict, NotFound
from keylane.operations.events import Sender
from keylane.operations.letters import index, settling
from keylane.operations.letters.settling import Choice
from keylane.operations.letters.topic import stored_letters
from keylane.store.database import connect

AGENTS = "mended", "read", "paged", "bulk", "raced", "erased", "found"
BINARY = bytes(range(256)) * 3
NO_DATABASE = {"KEYLANE_DATABASE_URL": ""}


def project(system, when):
    files = {"tools/echo.py": "def echo(payload: dict) -> dict:\n    return payload"}
    for name in AGENTS:
        condition = when if name == "mended" else "input.n > 0"
        files[f"agents/{name}.yaml"] = (
            f"{{name: {name}, description: Echoes., type: tool, tool_name: echo.echo, "
            "concurrency: {key: order}}"
        )
        files[f"connectors/{name}.yaml"] = (
            f"{{type: kafka, mode: inbound, config: {{topic: {name}-{system.environment}}}, "
            f"agents: [{name}], event_id: id, when: '{condition}'}}"
        )
    return files


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    """Its router can be replaced alone, to mend a connector."""
    with System(services, tmp_path_factory.mktemp("letters"), LONG_LEASE) as system:
        for name in AGENTS:
            system.topic(name, partitions=1)
        system.write(project(system, "input.n > 0"))
        router = system.start("router", wait=False)
        shop = Shop(system, system.start("scheduler", "worker", "health", "api"))
        shop.router = router.wait_ready()
        yield shop
        assert not shop.node.own_tracebacks


def set_aside(shop, agent, values, key=None, headers=None):
    """The agent's open letters, once these events are among them."""
    total = shop.get("/dead-letters", agent=agent)["total"] + len(values)
    shop.system.produce(f"{agent}-{shop.system.environment}", values, key, headers)
    wait_until(lambda: shop.get("/dead-letters", agent=agent)["total"] == total, what="letters")
    return [each["letter_id"] for each in shop.get("/dead-letters", agent=agent)["items"]]


def command(shop, *arguments, env=None):
    """In this process, which saves a second each."""
    return CliRunner().invoke(app, ["dead-letters", *arguments], env=shop.system.env | (env or {}))


def lines(done):
    assert done.exit_code == 0, (done.output, done.exception)
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_letter_is_read_whole_and_dismissed(shop, page, tmp_path):
    text = "<b>not JSON</b> " + "x" * 5000 + " the end"
    headers = [("trace", b"\xff\x00"), ("trace", b"<i>again</i>"), ("empty", None)]
    wordy, binary = set_aside(shop, "read", [text.encode(), BINARY], b"\xfe\x01", headers)

    whole = shop.get(f"/dead-letters/{binary}")
    assert b64decode(whole["value"]["data"]) == BINARY
    assert whole["whole_key"] == {"encoding": "base64", "data": "/gE="}
    assert whole["headers"][:3] == [
        {"name": "trace", "value": {"encoding": "base64", "data": "/wA="}},
        {"name": "trace", "value": {"encoding": "utf-8", "data": "<i>again</i>"}},
        {"name": "empty", "value": None},
    ]
    at, expires_at = map(datetime.fromisoformat, (whole["at"], whole["expires_at"]))
    assert expires_at - at == timedelta(days=30)
    for env in ({}, NO_DATABASE):
        assert lines(command(shop, "show", f" {binary} ", "--json", env=env)) == [whole]
    assert text in command(shop, "show", wordy).stdout
    command(shop, "show", binary, "--output", str(tmp_path / "bytes"))
    assert (tmp_path / "bytes").read_bytes() == BINARY

    page.goto(f"/dead-letters/{binary}")
    expect(page.locator("#value")).to_have_text(BINARY.hex(" "))
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == BINARY
    page.goto("/inbox")
    page.get_by_role("link", name=f"Read {wordy} whole").click()
    expect(page.locator("#value")).to_have_text(text)
    expect(page.locator("#headers")).to_contain_text("<i>again</i>")
    press(page, "Dismiss")
    expect(page.locator("#outcome")).to_have_text("Dismissed.")
    page.reload()
    expect(page.locator("#letter")).to_contain_text("by operator")
    expect(page.locator("#letter").get_by_role("button")).to_have_count(0)

    for action in ("replay", "dismiss"):
        refused = shop.post(f"/dead-letters/{wordy}/{action}")
        assert (refused.status_code, "dismissed, by operator" in refused.text) == (409, True)
        for absent in ("0-999999", "99-0", "x", "0-" + "9" * 30):
            assert shop.post(f"/dead-letters/{absent}/{action}").status_code == 404
    assert shop.get("/dead-letters", agent="read")["total"] == 1
    listed = shop.get("/dead-letters", agent="read", include_replayed=True)["items"]
    assert [each["state"] for each in listed] == ["dismissed", "open"]


def test_a_replay_says_what_became_of_it(shop, page):
    events = [{"id": "a", "n": "yes"}, {"id": "a", "n": "yes"}, {"n": "no"}, b"{"]
    first, repeat, unwanted, broken = set_aside(shop, "mended", events)
    shop.router.stop()
    shop.system.write(project(shop.system, 'input.n == "yes"'))
    shop.router = shop.system.start("router")

    answer = shop.post(f"/dead-letters/{first}/replay").json()
    [run_id] = answer["run_ids"]
    assert [(o["became"], o["run_id"]) for o in answer["outcomes"]] == [("run", run_id)]
    assert shop.run(run_id, "completed")
    said = command(shop, "replay", repeat).stdout
    assert f"duplicate of the run {run_id}" in said
    assert {*re.findall("[0-9a-f]{32}", said)} == {run_id}

    for letter, said in (unwanted, "filtered it out"), (broken, "set aside again"):
        page.goto("/dead-letters?agent=mended")
        press(page.locator(f"#letter-{letter}"), "Replay")
        expect(page.locator("#outcome")).to_contain_text(said)
    [again] = shop.get("/dead-letters", agent="mended")["items"]
    expect(page.locator("#outcome")).to_contain_text(f"as {again['letter_id']}: {again['reason']}")

    [[third]] = [
        each["outcomes"] for each in lines(command(shop, "replay", again["letter_id"], "--json"))
    ]
    assert third["letter_id"] not in (None, broken, again["letter_id"])
    for letter, said in [
        (first, f"became the run …{run_id[-10:]}"),
        (unwanted, "filtered it out"),
        (broken, f"as {again['letter_id']}:"),
    ]:
        page.goto(f"/dead-letters/{letter}")
        expect(page.locator(".became")).to_contain_text(said)


def test_a_replayed_receipt_is_followed_too(shop):
    def set_aside_receipt(write):
        known = shop.get("/dead-letters", limit=1000)["items"]
        write()
        return wait_until(
            lambda: [e for e in shop.get("/dead-letters", limit=1000)["items"] if e not in known]
        )[0]["letter_id"]

    bad = set_aside_receipt(lambda: shop.system.produce("health", [b"no receipt"]))
    [outcome] = shop.post(f"/dead-letters/{bad}/replay").json()["outcomes"]
    assert shop.get(f"/dead-letters/{outcome['letter_id']}")["value"]["data"] == "no receipt"

    receipt = {"v": 1, "kind": "heartbeat", "workflow_id": "w", "run_id": "r"}
    receipt["at"] = datetime.now(UTC).isoformat()
    origin = {"keylane-topic": shop.system.settings.topic("health"), "keylane-role": "aggregator"}
    good = set_aside_receipt(lambda: shop.system.produce("dead-letters", [receipt], None, origin))
    assert shop.post(f"/dead-letters/{good}/replay").json()["message"] == "It was delivered."


def test_the_list_is_paged_with_its_total_and_its_filter(shop, page):
    ids = set_aside(shop, "paged", [b"bad %d" % n for n in range(21)])
    page.goto("/dead-letters")
    page.get_by_label("Agent", exact=True).fill(" paged ")
    press(page, "Filter")
    expect(page.locator("h1 .total")).to_have_text("21")
    expect(page.locator("#filter-agent")).to_contain_text("paged")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("article pre")).to_have_text(["bad 20"])

    for env in ({}, NO_DATABASE):
        listed = lines(command(shop, "list", "--agent=paged", "--json", env=env))
        assert [each["letter_id"] for each in listed] == ids
        table = command(shop, "list", "--agent=paged", "--limit=20", env=env)
        [cursor] = re.findall(r"The list has 21\. .* --after (\S+)", table.stderr)
        rest = command(shop, "list", "--agent=paged", f"--after={cursor}", "--json", env=env)
        assert (lines(rest), rest.stderr) == (listed[20:], "")
    assert shop.get("/dead-letters", agent="paged", cursor=cursor)["items"] == listed[20:]

    assert command(shop, "dismiss", ids[20], env=NO_DATABASE).exit_code == 0
    expect(page.locator(".empty")).to_contain_text("The list still has 20")
    page.get_by_role("link", name="Previous page").click()
    expect(page.locator("article")).to_have_count(20)
    gauge = f"keylane_open_dead_letters {shop.get('/dead-letters')['total']}.0"
    wait_until(lambda: gauge in shop.api.get("/metrics").text, what=gauge)
    page.goto("/dead-letters?agent=nobody")
    expect(page.locator(".empty")).to_have_text("No open dead letter concerns this agent.")


def test_a_filtered_list_is_replayed_or_dismissed_after_a_preview(shop, page):
    def others():
        return shop.get("/dead-letters")["total"] - shop.get("/dead-letters", agent="bulk")["total"]

    Sender(shop.system.settings).send("other", b"{}")
    wait_until(lambda: shop.get("/dead-letters", agent="other")["total"])
    ids, spared = set_aside(shop, "bulk", [b"1st", b"2nd", b"3rd"]), others()
    for action in ("replay", "dismiss"):
        [preview] = lines(command(shop, action, "--agent=bulk", "--dry-run", "--json"))
        assert (preview["count"], preview["dry_run"]) == (3, True)
    for arguments in (["dismiss", "--yes"], ["dismiss", "--dry-run"], ["replay", "--yes"]):
        assert "No agent is named 'bukl'" in str(
            command(shop, *arguments, "--agent=bukl").exception
        )
    unasked = command(shop, "dismiss", "--agent=bulk").exception
    assert "3 dead letters would be dismissed" in str(unasked)

    preview = shop.post("/dead-letters/replay", json={"agent": "bulk", "dry_run": True}).json()
    *_, late = set_aside(shop, "bulk", [b"4th"])
    chosen = {"agent": "bulk", "through": preview["through"]}
    done = shop.post("/dead-letters/replay", json=chosen).json()
    assert [each["letter_id"] for each in done["items"]] == ids
    assert (done["outcomes"], done["ok"]) == ({"dead_letter": 3}, False)
    left = shop.get("/dead-letters", agent="bulk")["items"]
    assert [each["preview"] for each in left] == ["4th", "1st", "2nd", "3rd"]
    assert left[0]["letter_id"] == late

    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    page.goto("/dead-letters?agent=bulk")
    page.locator("#filters").get_by_label("Agent").fill("another")
    press(page, "Dismiss 4 dead letters")
    expect(page.locator("#outcome")).to_contain_text("Nothing was done")
    for action, said in ("Replay", "4 set aside again"), ("Dismiss", "Dismissed 4 dead letters"):
        page.goto("/dead-letters?agent=bulk")
        press(page, f"{action} 4 dead letters")
        expect(page.locator("#outcome")).to_contain_text(said)
        assert asked.pop().startswith(f"{action} 4 dead letters of bulk?")
    page.reload()
    expect(button(page, "Dismiss 4 dead letters")).to_have_count(0)
    assert (shop.get("/dead-letters", agent="bulk")["total"], others()) == (0, spared)


def test_a_dismissal_and_a_replay_in_two_processes_exclude_each_other(shop, monkeypatch):
    """This process has read the letter as open, and then the node settles it first."""
    settings, commit = shop.system.settings, settling.commit
    one, other = set_aside(shop, "raced", [b"one", b"other"])

    def overtaken_by(path):
        def late_commit(*arguments):
            assert shop.post(path).status_code == 200
            commit(*arguments)

        monkeypatch.setattr(settling, "commit", late_commit)

    overtaken_by(f"/dead-letters/{one}/dismiss")
    with pytest.raises(Conflict), settling.replay(settings, None, Choice([one]), "me"):
        pass
    overtaken_by(f"/dead-letters/{other}/replay")
    with pytest.raises(Conflict):
        settling.dismiss(settings, None, Choice([other]), "me")
    listed = shop.get("/dead-letters", agent="raced", include_replayed=True)["items"]
    states = [(each["preview"], each["state"]) for each in listed]
    assert states == [("one", "dismissed"), ("other", "replayed"), ("other", "open")]

    paths = [f"/dead-letters/{listed[2]['letter_id']}/{action}" for action in ("replay", "dismiss")]
    with ThreadPoolExecutor() as pool:
        assert sorted(each.status_code for each in pool.map(shop.post, paths)) == [200, 409]


def test_a_letter_is_found_by_its_keys_and_ids(shop):
    settings, key = shop.system.settings, "k" * 300
    event = {"order": 4200, "id": "invoice-9", "n": "text"}
    [sourced] = set_aside(shop, "found", [event], key)
    run_id = Sender(settings).send("absent", b"{}", "sent-1")
    [sent] = wait_until(lambda: shop.get("/dead-letters", agent="absent")["items"])

    with connect(settings) as db:

        def found(text):
            return [each.letter_id for each in index.find_letters(db, text)]

        for text in (" 4200 ", key, "invoice-9", sourced):
            assert found(text) == [sourced]
        for text in (run_id, run_id[-10:], "sent-1"):
            assert found(text) == [sent["letter_id"]]
        newer = set_aside(shop, "found", [event])[-1]
        assert (found("4200"), index.count_found(db, "4200")) == ([newer, sourced], 2)
        assert [each.letter_id for each in index.find_letters(db, "4200", 5, newer)] == [sourced]
        assert [found(text) for text in ("420", key[:200], "found", "", "\0")] == [[]] * 5
    assert sent["letter_id"] in shop.api.get(f"/api/v1/runs/{run_id}").json()["error"]
    assert sent["letter_id"] in shop.system.cli("runs", "show", run_id).stderr
    at = datetime.fromisoformat(sent["at"])
    assert [each.value for each in stored_letters(settings, at, at)] == [b"{}"]


def test_an_erased_letter_is_hidden_at_once_and_everywhere(shop, page):
    settings = shop.system.settings
    events = [{"order": "marker-7", "n": "text"}] * 2
    ids = set_aside(shop, "erased", events, "marker-7")
    assert shop.post(f"/dead-letters/{ids[1]}/dismiss").status_code == 200
    theirs = [each.letter for each in stored_letters(settings) if each.key == b"marker-7"]
    with connect(settings) as db:
        assert settling.hide_letters(settings, db, theirs) == 2
        assert not db.execute("select from letters l where l::text like '%marker-7%'").fetchall()
        assert index.find_letters(db, "marker-7") == index.find_letters(db, ids[0]) == []

    assert shop.get("/dead-letters", agent="erased", include_replayed=True)["total"] == 0
    assert not [each for each in stored_letters(settings) if each.key == b"marker-7"]
    for letter in ids:
        assert page.goto(f"/dead-letters/{letter}").status == 404
        assert shop.api.get(f"/api/v1/dead-letters/{letter}/value").status_code == 404
        assert shop.post(f"/dead-letters/{letter}/replay").status_code == 404
    for env in ({}, NO_DATABASE):
        assert "marker-7" not in str(lines(command(shop, "list", "--all", "--json", env=env)))
        assert lines(command(shop, "replay", "--agent=erased", "--json", env=env)) == []
        for action in ("show", "replay"):
            assert isinstance(command(shop, action, ids[0], env=env).exception, NotFound)
