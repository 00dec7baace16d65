"""The OpenAPI document describes what a real node answers."""

import pytest
from jsonschema import Draft202012Validator
from support.waiting import wait_until

DOWNLOAD = "download_artifact"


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
            if (name, status) == (DOWNLOAD, "200"):
                continue
            schema = schema_of(response)
            if reference := schema.get("$ref"):
                schema = document["components"]["schemas"][reference.rpartition("/")[2]]
            assert schema.get("properties") or schema.get("additionalProperties"), (name, status)


def test_real_answers_of_every_route_fit_their_schemas(shop, document, routes):
    checked = set()

    def call(name, status=200, /, body=None, query=None, **segments):
        method, path, responses = routes[name]
        response = shop.api.request(method, path.format(**segments), json=body, params=query)
        assert response.status_code == status, response.text
        schema = schema_of(responses.get(str(status)) or responses["4XX"])
        validator = Draft202012Validator(schema | {"components": document["components"]})
        validator.validate(answer := response.json())
        assert answer.get("items", True), f"{name} has no item to check"
        checked.add(name)
        return answer

    def reaching(status, agent, order, **payload):
        return shop.run(shop.send(agent, order, **payload), status)["run_id"]

    call("submit_event", 202, {"order": "a"}, agent="ship")
    label = call("submit_event", 200, {"order": "a"}, {"wait": 50}, agent="label")["run_id"]
    chat = reaching("completed", "support", "a")
    lost = reaching("completed", "ship", "lost", lost="nowhere")
    failed = [reaching("failed", "ship", order, refused=True) for order in "ab"]
    quarantined = [shop.quarantine(order) for order in "abcd"]
    approvals = [shop.listed("/approvals", shop.send("refund", order)) for order in "ab"]
    effects = [shop.listed("/effects", shop.send("charge", order)) for order in "ab"]
    tracked = shop.listed("/signals", shop.send("track", "a"))["run_id"]
    stuck = reaching("running", "sync", "a")
    shop.verdict(lost, "false_success")
    shop.system.produce("health", [b"no receipt", b"nor this"])
    wait_until(lambda: len(shop.get("/dead-letters")["items"]) == 2, what="the letters")

    lists = {name: call(name)["items"] for name in routes if name.startswith("list_")}
    for run in lists["list_runs"]:
        call("show_run", run_id=run["run_id"])
    call("show_run_log", run_id=failed[0])
    call("show_run", 404, run_id="none")
    call("list_runs", 422, query={"limit": 0})
    call("count_verdicts")

    seen = {"workflow_id": "ship", "run_id": lost, "verdict": "false_success"}
    call("acknowledge_verdict", body=seen)
    call("recheck_run", run_id=lost)
    call("reopen_run", run_id=label)
    call("recover_run", run_id=stuck)
    call("cancel_run", run_id=stuck)
    call("retry_run", run_id=failed[0])
    call("retry_failed", body={"since": "2020-01-01T00:00:00Z"}, agent="ship")
    for name, run_id in zip(("migrate_run", "replan_run", "abort_run"), quarantined, strict=False):
        call(name, run_id=run_id)
    call("decide_quarantined", agent="archive", choice="abort")
    for name, approval in zip(("approve", "reject"), approvals, strict=True):
        call(name, token=approval["resume_token"])
    for name, effect in zip(("effect_happened", "effect_did_not_happen"), effects, strict=True):
        call(name, operation_id=effect["operation_id"])
    call("send_signal", run_id=tracked, name="scanned")
    call("pause_agent", agent="ship")
    call("resume_agent", agent="ship")
    session_id = lists["list_sessions"][0]["session_id"]
    assert call("show_session", session_id=session_id)["messages"][0]["run_id"] == chat
    call("delete_session", session_id=session_id)
    call("replay_dead_letter", letter_id=lists["list_dead_letters"][0]["letter_id"])
    call("replay_dead_letters")

    assert checked == routes.keys() - {DOWNLOAD}
