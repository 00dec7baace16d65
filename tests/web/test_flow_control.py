"""What the API, the pages, the commands and the metrics say of bursts, limits and tenants."""

import json
import re
from datetime import UTC, datetime

import pytest
from support.waiting import wait_until

from keylane.operations.standing.backlogs import NOT_RELEASED, NOT_TAKEN
from keylane.store.database import connect

HOUR = 3600
ONE_EACH = {"key": "org", "max_concurrent_runs": 1}
TENANT = "<b>o'hara & co</b>"


def agent(name, tool="flow.echo", **fields):
    common = {"description": name, "type": "tool", "tool_name": tool, "max_concurrent_runs": 9}
    common |= {"concurrency": {"key": "order"}, "health": {"stuck_after": 0.5}}
    return {f"agents/{name}.yaml": json.dumps({"name": name} | common | fields)}


FILES = {
    **agent("bursts", concurrency={"key": "order", "on_conflict": "collect", "debounce": HOUR}),
    **agent("hourly", rate_limit="1/hour", priority="tier"),
    **agent("metered", tenant={"key": "org", "rate_limit": "1/hour"}),
    **agent("capped", "shop.index", tenant=ONE_EACH, health={}),
    **agent("wakes", None, type="workflow", workflow="flow.wakes", tenant=ONE_EACH, health={}),
    **agent("calls", "flow.scarce"),
    **agent("locked", rate_limit="9/hour"),
    **agent(
        "eager",
        "shop.index",
        concurrency={"key": "order", "on_conflict": "coalesce", "restart": True},
        health={},
    ),
    **agent(
        "chat", None, type="llm", model="scripted/support", tenant={"key": "org"}, subject="org"
    ),
    "workflows/flow.py": """
        from tools.shop import index

        async def wakes(run, payload):
            if "busy" in payload:
                await run.call(index, payload={})
            await run.signal("go", timeout=200)  # a verdict names the wait that ends last
    """,
    "tools/flow.py": """
        from keylane import tool

        @tool(read_only=True)
        def echo(payload: dict) -> None: ...

        @tool(read_only=True, rate_limit="1/hour")
        def scarce(payload: dict) -> None: ...
    """,
}


def waiting(shop, run_id, cause):
    def found():
        run = shop.api.get(f"/api/v1/runs/{run_id}").json()
        return run.get("waits_for") == [cause] and run

    return wait_until(found, what=f"{run_id} to wait for {cause}")


def gauges(shop, name):
    lines = re.findall(rf"^keylane_{name}{{(.*)}} (\S+)", shop.api.get("/metrics").text, re.M)
    return {" ".join(re.findall('"(.*?)"', labels)): float(value) for labels, value in lines}


@pytest.fixture(scope="module")
def held(shop):
    """For each cause, an agent and its run that waits for it."""
    runs = {}
    for cause, name, status in [
        ("rate_limit", "hourly", "completed"),
        ("tenant_rate_limit", "metered", "completed"),
        ("tenant_cap", "capped", "running"),
        ("call_limit", "calls", "completed"),
    ]:
        shop.run(shop.send(name, "first", org=TENANT), status)
        runs[cause] = name, shop.send(name, "second", org=TENANT)
    return runs | {"debounce": ("bursts", shop.send("bursts", "second", quiet_at=1))}


@pytest.mark.parametrize(
    ("cause", "words", "timed"),
    [
        ("debounce", "its key is not quiet yet", True),
        ("rate_limit", "its agent has reached its rate limit of 1/hour", True),
        ("tenant_rate_limit", "its tenant has reached its rate limit of 1/hour", True),
        ("tenant_cap", "its tenant has reached its cap of 1 executing", False),
        ("call_limit", "a call waits for the rate limit of the tool flow.scarce (1/hour)", False),
    ],
)
def test_a_run_and_its_lane_say_what_it_waits_for(shop, held, cause, words, timed):
    name, run_id = held[cause]
    run = waiting(shop, run_id, cause)
    [lane] = [it for it in shop.get("/lanes", agent=name)["items"] if it["run_id"] == run_id]
    for each in (run, lane):
        assert (each["waits_for"], each["why_waiting"]) == ([cause], words)
        assert (each["not_before"] is not None) == timed
    if timed:
        ahead = datetime.fromisoformat(run["not_before"]) - datetime.now(UTC)
        assert HOUR / 2 < ahead.total_seconds() <= HOUR
    page = shop.api.get(f"/runs/{run_id}").text
    assert (words in page, "Earliest start" in page) == (True, timed)
    assert words in shop.api.get("/lanes").text


def test_a_further_event_puts_the_start_off_and_is_no_cancel(shop, held):
    _, run_id = held["debounce"]
    before = waiting(shop, run_id, "debounce")["not_before"]
    further = shop.post(
        "/agents/bursts/events", json={"order": "second"}, headers={"Idempotency-Key": "2"}
    ).json()["run_id"]
    assert shop.verdict(further, "continued")["continued_in"] == run_id
    wait_until(lambda: waiting(shop, run_id, "debounce")["not_before"] > before)

    shop.run(stale := shop.send("eager", "a"), "running")
    fresh = shop.send("eager", "a")
    assert shop.verdict(stale, "continued")["continued_in"] == fresh
    counts = shop.get("/verdicts/counts")
    assert (counts["continued"], counts["cancelled"], counts["failed"]) == (2, 0, 0)
    wait_until(lambda: gauges(shop, "verdicts").get("continued") == 2)
    assert not gauges(shop, "verdicts").get("cancelled")
    assert further[-10:] in shop.api.get("/verdicts?verdict=continued").text


def test_only_a_run_that_waits_for_nothing_becomes_stuck_or_an_old_backlog(shop, held):
    for cause, (_, run_id) in held.items():
        waiting(shop, run_id, cause)
    shop.post("/agents/locked/pause")
    waiting(shop, forgotten := shop.send("locked", "a"), "pause")
    with connect(shop.system.settings) as db, db.transaction():
        db.execute("set local idle_in_transaction_session_timeout = 0")
        db.execute("select from live where run_id = %s for share", [forgotten])  # claims skip it
        shop.post("/agents/locked/resume")
        assert shop.verdict(forgotten, "stuck")["reason"] == NOT_TAKEN
        assert shop.get("/verdicts/counts")["stuck"] == 1
        waits = gauges(shop, "oldest_wait_seconds")
        assert [name for name, seconds in waits.items() if seconds] == ["locked"]
    shop.verdict(forgotten, "unverified")

    limited = shop.verdict(held["call_limit"][1], "waiting")
    assert limited["reason"] == "a call waits for the rate limit of the tool flow.scarce (1/hour)"
    queued = {f"{name} {cause}": 1 for cause, (name, _) in held.items() if cause != "call_limit"}
    assert {it: runs for it, runs in gauges(shop, "limited_runs").items() if runs} == queued
    assert "hara" not in shop.api.get("/metrics").text


def test_a_run_that_is_still_held_after_its_debounce_is_stuck(shop, held):
    _, run_id = held["debounce"]
    waiting(shop, run_id, "debounce")
    with connect(shop.system.settings) as db:
        query = "select n, body from journal where run_id = %s"
        rows = db.execute(query, [run_id]).fetchall()
        store = "update journal set body = %s where run_id = %s and n = %s"
        for n, body in rows:  # as if the hour had passed, and the scheduler had not noticed
            db.execute(store, [re.sub(r'"quiet_at":\d{10,}', '"quiet_at":1', body), run_id, n])
        assert shop.verdict(run_id, "stuck")["reason"] == NOT_RELEASED
        waiting(shop, run_id, "scheduler")
        for n, body in rows:
            db.execute(store, [body, run_id, n])
    shop.verdict(run_id, "queued")


def test_a_run_that_wakes_at_its_tenant_s_cap_is_waiting(shop):
    shop.run(woken := shop.send("wakes", "a", org="acme"), "waiting")
    shop.run(shop.send("wakes", "b", org="acme", busy=True), "running")
    assert shop.post(f"/runs/{woken}/signals/go").status_code == 200
    waiting(shop, woken, "tenant_cap")
    wait_until(lambda: shop.verdict(woken, "waiting")["reason"].startswith("wait slot is with"))


def test_an_agent_s_flow_control_is_shown(shop, held):
    agents = {each["agent_name"]: each for each in shop.get("/agents")["items"]}
    assert (agents["hourly"]["rate_limit"], agents["hourly"]["priority"]) == ("1/hour", "tier")
    assert agents["capped"]["tenant"] == {"key": "org", "max_concurrent_runs": 1}
    for shown in (shop.api.get("/").text, shop.system.cli("agents", "list").stdout):
        for setting in ("debounce: 3600", "restart: true", "tenant.rate_limit: 1/hour"):
            assert setting in shown


def test_a_tenant_is_in_results_filters_and_costs_until_its_run_is_erased(shop):
    def costs():
        return shop.get("/costs", tenant=TENANT)["items"]

    event = {"org": TENANT, "text": "hi"}
    result = shop.post("/agents/chat/events?wait=30", json=event).json()
    assert (result["tenant"], result["context"]["tenant"]) == (TENANT, TENANT)
    [run] = shop.get("/runs", agent="chat", tenant=TENANT)["items"]
    assert (run["run_id"], run["tenant"]) == (result["run_id"], TENANT)
    [cost] = costs()
    assert (cost["runs"], cost["input_tokens"]) == (1, result["token_usage"]["input_tokens"])
    assert shop.system.json("runs", "costs", "--tenant", TENANT) == [cost]
    for path in ("/runs", f"/runs/{run['run_id']}", "/costs"):
        page = shop.api.get(path).text
        assert ("hara &amp; co&lt;/b&gt;" in page, "<b>o" in page) == (True, False)

    assert shop.post("/erasures", json={"key": TENANT, "agents": ["chat"]}).is_success
    wait_until(lambda: not costs())
    assert shop.get("/runs", agent="chat", tenant=TENANT)["items"] == []
