"""Filtered lists, failures by cause, and acting on many runs: in pages, the API and commands."""

import json
import secrets
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from confluent_kafka.admin import NewTopic
from playwright.sync_api import expect
from support.chromium import button, press
from support.waiting import wait_until

from keylane.operations.bulk import applying
from keylane.store.database import connect
from keylane.store.sql import SQL
from keylane.streams import clients

TOPIC = f"parcels-{secrets.token_hex(8)}"


def _agent(name, tool, slots=20):
    return f"""
        name: {name}
        description: Handles a parcel.
        type: tool
        tool_name: depot.{tool}
        max_concurrent_runs: {slots}
        concurrency: {{key: order}}
        retry_options: {{attempts: 1}}
    """


FILES = {
    "agents/post.yaml": _agent("post", "post"),
    "agents/pack.yaml": _agent("pack", "post"),
    "agents/hold.yaml": _agent("hold", "hold", slots=1),
    "agents/pay.yaml": _agent("pay", "pay"),
    "agents/stamp.yaml": _agent("stamp", "stamp"),
    "connectors/parcels.yaml": f"""
        type: kafka
        mode: inbound
        config: {{topic: {TOPIC}}}
        agents: [post]
    """,
    "tools/depot.py": """
        import asyncio, pathlib
        from keylane import PermanentError, tool

        async def post(payload: dict) -> None:
            if not pathlib.Path(payload.get("cure", "never")).exists():
                refusal = f"the carrier refused {payload['order']}"
                raise PermanentError(payload.get("error", refusal))
            with open(payload["cure"], "a") as file:
                print(payload["order"], payload.get("n"), file=file)

        @tool(read_only=True)
        async def hold(payload: dict) -> None:
            await asyncio.Event().wait()

        def pay(payload: dict) -> None:
            raise KeyError("midway")

        @tool(idempotent=True)
        def stamp(payload: dict) -> None:
            raise KeyError("midway")
    """,
}


def listed(shop, total, **filters):
    def complete():
        found = shop.get("/runs", limit=1000, **filters)
        return found["total"] == total and found

    return wait_until(complete, what=f"{total} runs of {filters}")["items"]


def failing(shop, order, **payload):
    run_id = shop.send("pack", order, **payload)
    shop.run(run_id, "failed")
    return run_id


def preview(shop, action, **filters):
    response = shop.post("/bulk", json={"action": action, **filters})
    assert response.status_code == 200, response.text
    return response.json()


def apply(shop, counted):
    return shop.post(f"/bulk/{counted['id']}/apply")


def test_a_flood_of_failures_is_one_row_that_leads_to_its_retry(shop, page):
    shop.system.admin.create_topics([NewTopic(TOPIC, 1)])[TOPIC].result()
    producer = clients.producer(shop.system.settings)
    for n in range(120):
        producer.produce(TOPIC, json.dumps({"order": f"order-{n % 8}", "n": n, "cure": "open"}))
    assert producer.flush(60) == 0
    other = shop.send("post", "odd", error="no <b>label</b>")
    listed(shop, 121, agent="post", status="failed")

    groups = shop.get("/failures", agent="post")
    assert ([group["runs"] for group in groups["items"]], groups["total"]) == ([120, 1], 2)
    assert shop.system.json("runs", "failures", "--agent=post") == groups["items"]
    assert groups["items"][0]["cause"].endswith("the carrier refused *")
    page.goto("/")
    expect(page.locator("h1")).to_have_text("121 failures are unresolved")
    expect(page.locator("#failures")).to_contain_text("no <b>label</b>")
    page.locator("#failures tr", has_text="post").get_by_role("link", name="refused *").click()
    expect(page.locator("h1")).to_have_text("Runs 120")
    expect(page.locator("#filter-cause")).to_contain_text("the carrier refused *")
    first = page.locator("#runs tbody tr").first.get_attribute("id")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("h1")).to_have_text("Runs 120")
    expect(page.locator(f"#{first}")).to_have_count(0)
    page.get_by_role("link", name="Previous page").click()
    expect(page.locator(f"#{first}")).to_be_visible()

    press(page, "Retry all…")
    expect(page.locator("h1")).to_have_text("Retry 120 runs")
    late = shop.send("post", "order-99")
    shop.run(late, "failed")
    shop.system.write({"open": ""})
    press(page, "Retry 120 runs")
    expect(page.locator("#progress")).to_have_text("120 of 120 retried.")
    expect(button(page, "Retry 120 runs")).to_have_count(0)

    left = listed(shop, 2, agent="post", unresolved=True)
    assert [(run["run_id"], run["retried_as"]) for run in left] == [(late, None), (other, None)]
    done = [line.split() for line in (shop.system.directory / "open").read_text().splitlines()]
    for key in range(8):
        assert [int(n) for order, n in done if order == f"order-{key}"] == [*range(key, 120, 8)]
    page.goto("/runs?agent=post&status=failed&key=order-1")
    expect(page.locator("#runs tbody tr", has_text="failed, resolved by")).to_have_count(15)


def test_the_form_the_api_and_the_command_filter_alike(shop, page):
    early = failing(shop, "disk", error="disk 100% full")
    wanted = failing(shop, "disk", error="disk 100% full")
    failing(shop, "disk", error="disk 1000 full")
    late = failing(shop, "disk", error="disk 100% full")
    runs = {run["run_id"]: run for run in listed(shop, 4, key=" disk ")}
    filters = {
        "error": " 100% FULL ",
        "deployment": runs[early]["deployment"],
        "since": runs[wanted]["created_at"],
        "until": runs[late]["created_at"],
    }
    assert filters["deployment"] == shop.get("/deployments")["items"][0]["deployment"]
    assert listed(shop, 1, **filters, unresolved=True) == [runs[wanted]]
    options = [f"--{name}={value}" for name, value in filters.items()]
    assert shop.system.json("runs", "list", *options, "--unresolved") == [runs[wanted]]

    page.goto("/runs")
    for name, value in filters.items():
        page.locator(f"#filters [name={name}]").fill(value)
    page.get_by_label("Not yet resolved").check()
    press(page, "Filter")
    expect(page.locator("h1")).to_have_text("Runs 1")
    expect(page.locator(f"#run-{wanted}")).to_be_visible()
    expect(page.get_by_label("Not yet resolved")).to_be_checked()
    expect(page.get_by_label("Error contains")).to_have_value(filters["error"])

    with connect(shop.system.settings) as db:  # as an earlier release left it
        db.execute(
            "update ended set deployment = default, cause = null where run_id = %s", [wanted]
        )
    assert listed(shop, 1, **filters) == [runs[wanted]]


@pytest.mark.parametrize(
    ("filters", "status", "words"),
    [
        ({"agent": "pakc"}, 404, "did you mean 'pack'?"),
        ({"deployment": "zzz"}, 404, "No deployment has the id zzz"),
        ({"since": "today"}, 400, "neither a time"),
    ],
)
def test_a_filter_that_names_nothing_gets_a_message(shop, page, filters, status, words):
    for response in (
        shop.api.get("/api/v1/runs", params=filters),
        shop.post("/bulk", json={"action": "cancel", **filters}),
    ):
        assert (response.status_code, words in response.json()["error"]) == (status, True)
    page.goto(f"/runs?{urlencode(filters)}")
    expect(page.locator("#cause")).to_contain_text(words)
    [(name, value)] = filters.items()
    expect(page.locator(f"#filters [name={name}]")).to_have_value(value)
    expect(button(page, "Cancel all…")).to_have_count(0)


def test_nothing_is_done_without_a_filter(shop):
    for filters in ({}, {"unresolved": False}, {"agent": "pack", "error": " "}):
        assert shop.post("/bulk", json={"action": "cancel", **filters}).status_code == 400
    for command in (["cancel"], ["retry", "--error="], ["acknowledge", "an-id", "--agent=pack"]):
        assert shop.system.cli("runs", *command).returncode == 2
    assert shop.post("/agents/pakc/quarantined/abort").status_code == 404
    assert (
        shop.post("/agents/pakc/retry", json={"since": "2020-01-01T00:00:00Z"}).status_code == 404
    )


def test_cancelling_lanes_starts_none_of_their_queued_runs(shop, page):
    active = shop.send("hold", "busy")
    shop.run(active, "running")
    queued = [shop.send("hold", key) for key in ("busy", "next", "last") for _ in range(5)]
    listed(shop, 16, agent="hold")
    [counted] = shop.system.json("runs", "cancel", "--agent=hold", "--dry-run")
    assert (counted["matched"], counted["applies"]) == (16, 16)
    page.goto("/runs?agent=hold")
    press(page, "Cancel all…")
    expect(page.locator("h1")).to_have_text("Cancel 16 runs")
    assert shop.post(f"/runs/{queued[2]}/cancel").status_code == 200
    press(page, "Cancel 16 runs")
    expect(page.locator("#progress")).to_contain_text("15 of 16 cancelled")
    expect(page.locator(f"#refused-{queued[2]}")).to_contain_text("is cancelled")
    ended = listed(shop, 16, agent="hold", status="cancelled")
    assert [run["run_id"] for run in ended if run["started_at"]] == [active]

    ahead, behind = shop.send("hold", "again"), shop.send("hold", "again")
    shop.run(ahead, "running")
    listed(shop, 1, agent="hold", status="queued")
    counted = preview(shop, "cancel", agent="hold", status="queued")
    shop.post(f"/runs/{ahead}/cancel")
    shop.run(behind, "running")
    [refusal] = apply(shop, counted).json()["refusals"]
    assert "has started since the preview" in refusal["error"]
    assert shop.get(f"/bulk/{counted['id']}/refusals")["items"] == [refusal]
    assert shop.system.json("runs", "cancel", "--key=again", "--force")[0]["run_id"] == behind


def test_an_older_run_that_fails_after_the_preview_is_not_touched(shop):
    counted_run = failing(shop, "older", error="too heavy")
    shop.post("/agents/pack/pause")
    older = shop.send("pack", "older", error="too heavy")
    shop.run(older, "queued")
    counted = preview(shop, "retry", key="older")
    assert (counted["matched"], counted["applies"]) == (2, 1)
    assert counted["left"] == [{"reason": "not_failed", "runs": 1, "explanation": "not failed"}]
    between = datetime.now(UTC).isoformat()
    shop.post("/agents/pack/resume")
    shop.run(older, "failed")
    with connect(shop.system.settings) as db:
        db.execute(SQL["lock_bulk_action"], {"id": counted["id"]})
        assert "Someone else" in apply(shop, counted).json()["error"]
        db.execute(SQL["unlock_bulk_action"], {"id": counted["id"]})
    assert [each["retry_of"] for each in apply(shop, counted).json()["items"]] == [counted_run]
    assert apply(shop, counted).status_code == 409

    # It was created before that time, and failed after it.
    both = shop.system.cli("runs", "retry", "--dry-run", "--since=1s", "--until=1d")
    assert both.returncode == 0, both.stderr
    retried = shop.system.json("runs", "retry", "--agent=pack", f"--since={between}")
    assert older in [each["retry_of"] for each in retried]


def test_a_retry_leaves_an_unknown_effect_that_is_not_safe_to_repeat(shop, page):
    unsafe, safe = shop.send("pay", "doubt"), shop.send("stamp", "doubt")
    listed(shop, 2, key="doubt", status="failed")
    page.goto("/runs?key=doubt")
    press(page, "Retry all…")
    expect(page.locator("#left-in_doubt")).to_contain_text("not safe to repeat")
    released = shop.post("/agents/pay/retry", json={"since": "2020-01-01T00:00:00Z"}).json()
    assert (released["items"], released["left"][0]["reason"]) == ([], "in_doubt")
    done = shop.system.cli("runs", "retry", "--key=doubt", "--json")
    assert "2 runs match. 1 would be retried. Left: 1 with an unknown effect" in done.stderr
    assert json.loads(done.stdout)["retry_of"] == safe
    assert shop.get("/runs", agent="pay")["items"][0]["run_id"] == unsafe


def test_acknowledged_failures_leave_the_overview(shop, page):
    first, *_ = (failing(shop, "torn", error=f"box {n} is torn") for n in range(3))
    assert "1 would be" in shop.system.cli("runs", "acknowledge", first, "--dry-run").stdout
    assert len(shop.system.json("runs", "acknowledge", first)) == 1
    page.goto("/runs?error=is+torn")
    press(page, "Acknowledge all…")
    expect(page.locator("#left-acknowledged")).to_contain_text("1")
    press(page, "Acknowledge 2 runs")
    expect(page.locator("#progress")).to_have_text("2 of 2 acknowledged.")
    assert listed(shop, 0, error="is torn", unresolved=True) == []
    page.goto("/")
    expect(page.locator("main")).not_to_contain_text("is torn")


def test_an_alarm_that_came_after_the_preview_is_not_acknowledged(shop):
    stuck = shop.send("sync", "slow")
    shop.verdict(stuck, "stuck")
    counted = preview(shop, "acknowledge", key="slow")
    with connect(shop.system.settings) as db:  # as if it had been of an earlier verdict
        db.execute("update bulk_actions set created_at = created_at - 3600000000")
    assert "has a new verdict" in apply(shop, counted).json()["refusals"][0]["error"]
    assert apply(shop, preview(shop, "acknowledge", key="slow")).json()["done"] == 1
    shop.post(f"/runs/{stuck}/cancel")


def test_quarantined_runs_are_counted_and_a_dry_run_decides_none(shop):
    runs = [shop.quarantine("one"), shop.quarantine("two")]
    assert shop.get("/quarantined", limit=1)["total"] == 2
    for choice in ("migrate", "abort"):
        [counted] = shop.system.json("runs", choice, "--agent=archive", "--dry-run")
        assert (counted["action"], counted["applies"]) == (choice, 2)
    aborted = shop.system.json("runs", "abort", "--agent=archive")
    assert sorted(each["run_id"] for each in aborted) == runs


def test_the_page_carries_on_past_one_step(shop, page):
    """The runs are written straight into the table, which is all that acknowledging reads."""
    total = applying.STEP_RUNS + 50
    with connect(shop.system.settings) as db:
        db.execute(
            "insert into ended (run_id, agent, lane, status, created_at, ended_at, deployment) "
            "select md5(n::text), 'many', '', 'failed', now_us(), now_us(), '' "
            "from generate_series(1, %s) n",
            [total],
        )
    page.goto("/runs?agent=many")
    press(page, "Acknowledge all…")
    press(page, f"Acknowledge {total:,} runs")
    expect(page.locator("#progress")).to_have_text(f"{total:,} of {total:,} acknowledged.")
    assert listed(shop, 0, agent="many", unresolved=True) == []
