"""The OpenAPI document and the API's page describe what a real node answers."""

import json
import os
import subprocess

import pytest
from jsonschema import Draft202012Validator
from support.provider import calls, says
from support.waiting import wait_until

FILES = {
    "connectors/orders.yaml": """
        mode: inbound
        config: {topic: "orders-${KEYLANE_ENVIRONMENT}"}
        agents: [ship]
    """,
    "connectors/rarely.yaml": """
        type: cron
        config: {schedule: "0 0 * 2 MON#5"}
        agents: [ship]
    """,
    "agents/tally.yaml": """
        name: tally
        description: Counts.
        type: tool
        tool_name: tally.count
        concurrency: {key: order}
        state: true
    """,
    "tools/tally.py": "def count(payload, context):\n    context['state']['orders'] = 1",
}
DOWNLOADS = {"download_artifact", "read_dead_letter_value"}
SHOWN = """all => Object.fromEntries(all.map(route => [route.id, {
    example: route.querySelector(".example").textContent,
    fields: [...route.querySelectorAll(".answer code")].map(each => each.textContent),
}]))"""


@pytest.fixture(scope="module")
def document(shop):
    return shop.api.get("/api/openapi.json").json()


@pytest.fixture(scope="module")
def routes(document):
    return {
        route["operationId"]: (method, path, route["responses"])
        for path, methods in document["paths"].items()
        for method, route in methods.items()
    }


def schema_of(response):
    return response["content"]["application/json"]["schema"]


def test_every_json_route_has_a_response_schema(document, routes):
    for name, (_, _, responses) in routes.items():
        for status, response in responses.items():
            if name in DOWNLOADS and status == "200":
                continue
            schema = schema_of(response)
            if reference := schema.get("$ref"):
                schema = document["components"]["schemas"][reference.rpartition("/")[2]]
            assert schema.get("properties") or schema.get("additionalProperties"), (name, status)


def test_every_example_on_the_page_works_and_its_answer_fits_what_is_said_of_it(
    shop, page, document, routes, tmp_path
):
    page.goto("/api/docs")
    shown, checked = page.locator(".route").evaluate_all(SHOWN), set()

    def fits(name, status, answer):
        responses = routes[name][2]
        schema = schema_of(responses.get(str(status)) or responses["4XX"])
        Draft202012Validator(schema | {"components": document["components"]}).validate(answer)

    def call(name, /, **variables):
        """Runs the route's example in a shell."""
        env = {each.upper(): value for each, value in variables.items()}
        env |= {"PATH": os.environ["PATH"], "KEYLANE_API_TOKEN": shop.system.token}
        command = shown[name]["example"] + " --silent --fail-with-body"
        done = subprocess.run(["sh", "-uc", command], env=env, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, (name, done)
        checked.add(name)
        if name in DOWNLOADS:
            return done.stdout
        fits(name, 200, answer := json.loads(done.stdout))
        fields, items = set(shown[name]["fields"]), answer.get("items", [])
        if fields == {"*"}:  # msgspec 0.21 does not list a mapping's keys
            return answer
        assert {*answer, *(f"items[].{each}" for item in items for each in item)} <= fields, name
        assert answer.get("total", 0) >= len(items) * ("next" in answer), name
        return answer

    def call_with(name, status, body=None, query=None, **segments):
        method, path, _ = routes[name]
        response = shop.api.request(method, path.format(**segments), json=body, params=query)
        assert response.status_code == status, response.text
        fits(name, status, response.json())

    def reaching(status, agent, order, **payload):
        return shop.run(shop.send(agent, order, **payload), status)["run_id"]

    call_with("submit_event", 202, {"order": "a"}, agent="ship")
    label = call("submit_event", agent="label")["run_id"]
    [artifact] = call("show_run", run_id=label)["artifacts"]
    call("show_result", run_id=label)
    call("download_artifact", run_id=label, sha256=artifact["sha256"])
    assert (tmp_path / "artifact").read_text() == "<script>alert(1)</script>"
    chat = reaching("completed", "support", "a")
    lost = reaching("completed", "ship", "lost", lost="nowhere")
    failed = [reaching("failed", "ship", order, refused=True) for order in "ab"]
    reaching("completed", "tally", "a")
    erased = reaching("completed", "ship", "gone")
    quarantined = [shop.quarantine(order) for order in "abcd"]
    approvals = [shop.listed("/approvals", shop.send("refund", order)) for order in "ab"]
    effects = [shop.listed("/effects", shop.send("charge", order)) for order in "ab"]
    tracked = shop.listed("/signals", shop.send("track", "a"))
    stuck = reaching("running", "sync", "a")
    shop.verdict(lost, "false_success")
    shop.system.produce("health", [b"no receipt", b"nor this", b"or this"])
    wait_until(lambda: len(shop.get("/dead-letters")["items"]) == 3, what="the letters")

    call("preview_erasure", key="gone")
    call("erase", key="gone", agent="ship")
    assert call("signal_key", agent="tally", name="paid")["key"] == "A-1042"
    wait_until(lambda: shop.get("/kept-signals")["items"], what="the signal")
    call_with("show_run", 404, run_id=erased)
    lists = {name: call(name)["items"] for name in routes if name.startswith("list_")}
    assert all(lists.values()), lists
    for run in shop.get("/runs")["items"]:
        call("show_run", run_id=run["run_id"])
    assert call("show_run_log", run_id=failed[0])["items"]
    assert call("show_children", run_id=failed[0])["total"] == 0
    call_with("list_runs", 422, query={"limit": 0})
    call("count_verdicts")
    reaching("completed", "ship", "A-1042")
    assert call("search")["runs"]["items"] and call("search_payloads")["runs"]

    call("acknowledge_verdict", agent="ship", run_id=lost)
    call("acknowledge_verdicts")
    call("recheck_run", run_id=lost)
    call("reopen_run", run_id=label)
    call("recover_run", run_id=stuck)
    call("cancel_run", run_id=stuck)
    counted = call("preview_bulk_action", agent="ship")["id"]
    call("retry_run", run_id=failed[0])
    call("apply_bulk_action", bulk_id=counted)
    call("show_bulk_action", bulk_id=counted)
    assert call("show_bulk_refusals", bulk_id=counted)["items"]
    reaching("failed", "ship", "c", refused=True)
    assert call("retry_failed", agent="ship")["items"]
    for name, run_id in zip(("migrate_run", "replan_run", "abort_run"), quarantined, strict=False):
        call(name, run_id=run_id)
    assert call("decide_quarantined", agent="archive", choice="abort")["items"]
    for name, approval in zip(("approve", "reject"), approvals, strict=True):
        call(name, token=approval["resume_token"])
    asks = calls(("pay_back", {"order": "b", "cents": 1}))
    shop.provider.script("support", lambda it: says("Soon.") if "tool" in it.roles else asks)
    call("withdraw", token=shop.listed("/approvals", shop.send("support", "b"))["resume_token"])
    for name, effect in zip(("effect_happened", "effect_did_not_happen"), effects, strict=True):
        call(name, token=effect["resume_token"])
    call("send_signal", run_id=tracked["run_id"], name="scanned", token=tracked["resume_token"])
    call("pause_agent", agent="ship")
    call("resume_agent", agent="ship")
    session_id = lists["list_sessions"][0]["session_id"]
    assert call("show_session", session_id=session_id)["messages"][0]["run_id"] == chat
    call("delete_session", session_id=session_id)
    state_id = lists["list_states"][0]["state_id"]
    assert call("show_state", state_id=state_id)["value"] == {"orders": 1}
    call("clear_state", state_id=state_id)
    letters = [letter["letter_id"] for letter in lists["list_dead_letters"]]
    assert call("read_dead_letter_value", letter_id=letters[0]).startswith((b"no", b"or"))
    call("replay_dead_letter", letter_id=letters[0])
    call("show_dead_letter", letter_id=letters[0])
    call("dismiss_dead_letter", letter_id=letters[1])
    call("dismiss_dead_letters")
    call("replay_dead_letters")
    call_with("replay_dead_letters", 200)

    assert checked == routes.keys()
