"""The JSON API of a real node."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from support.shop import Shop
from support.waiting import wait_until


def test_an_idempotency_key_makes_one_run_and_wait_gives_its_result(shop):
    event = b'{"order": "once", "n": 123456789012345678901234567890}'

    def submit(**query):
        headers = {"Idempotency-Key": "order-1"}
        return shop.post("/agents/ship/events", content=event, headers=headers, params=query)

    with ThreadPoolExecutor() as pool:
        accepted = list(pool.map(lambda _: submit(), range(3)))
    result = submit(wait=50)

    assert [response.status_code for response in (*accepted, result)] == [202, 202, 202, 200]
    [run] = shop.get("/runs", key="once")["items"]
    assert {response.json()["run_id"] for response in (*accepted, result)} == {run["run_id"]}
    assert result.json()["output"]["n"] == 123456789012345678901234567890


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("POST /agents/ship/events", b'{"order": ', 400, "not JSON"),
        ("POST /agents/ship/events", b"[" * 5000, 400, "nested"),
        ("POST /agents/shop/events", b"{}", 404, "Did you mean 'ship'?"),
        ("POST /agents/ship/events?wait=nan", b"{}", 422, "wait:"),
        ("GET /runs?status=done", None, 422, "status:"),
        ("GET /runs?staus=failed", None, 422, "staus:"),
        ("GET /runs?limit=0", None, 422, "limit:"),
        ("GET /runs?agent=%00", None, 400, "agent holds a NUL"),
        ("GET /runs/%00", None, 404, "No run"),
        ("GET /lanes?cursor=99999999999999999999", None, 422, "cursor:"),
        ("GET /verdicts?cursor=x", None, 400, "cursor"),
        ("GET /dead-letters?cursor=x", None, 400, "cursor"),
        ("POST /approvals/x/approve", b'{"reason": 5}', 422, "reason:"),
        ("POST /approvals/x/approve", b'{"\\ud800": 5}', 422, "body:"),
        ("POST /approvals/x/approve", b"{", 422, "body:"),
        ("POST /approvals/x/approve", b"[" * 100_000, 400, "body"),
        ("POST /agents/ship/retry", b'{"since": "2026-01-01T00:00"}', 422, "since:"),
        ("POST /verdicts/acknowledge", b'{"workflow_id": "w", "verdict": "stuck"}', 422, "run_id:"),
        ("POST /runs/x/migrate", b'{"function": "a b"}', 400, "not a reference"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_is_told_why(shop, request_line, body, status, cause):
    method, path = request_line.split()
    headers = {"content-type": "application/json"}
    response = shop.api.request(method, f"/api/v1{path}", content=body, headers=headers)

    assert response.status_code == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize("path", ["/agents/ship/events", "/approvals/x/approve"])
def test_an_oversized_body_is_refused_unread(shop, path):
    address = urlsplit(shop.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(
            f"POST /api/v1{path} HTTP/1.1\r\nHost: keylane\r\nContent-Length: {10**10}\r\n"
            f"Authorization: Bearer {shop.system.token}\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 413"

    assert shop.post(path, content=iter([b" " * 100_000] * 12)).status_code == 413


def test_a_decision_made_by_several_at_once_takes_effect_once(shop):
    run_id = shop.send("refund", "contested")
    token = shop.listed("/approvals", run_id)["resume_token"]

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(shop.post, [f"/approvals/{token}/approve"] * 4))

    assert sorted(answer.status_code for answer in answers) == [200, 409, 409, 409]
    late = shop.post(f"/approvals/{token}/reject", json={"reason": "no"})
    assert "already decided: approved, by operator" in late.json()["error"]
    assert shop.run(run_id, "completed")["output"] == "paid back"


def test_lists_are_paged_without_gap_or_repeat(shop):
    sent = [shop.send("refund", f"page-{number}") for number in range(3)]
    for run_id in sent:
        shop.verdict(run_id, "waiting")

    for path, field, query in [
        ("/runs", "run_id", {"agent": "refund", "status": "waiting"}),
        ("/approvals", "run_id", {}),
        ("/verdicts", "run_id", {"verdict": "waiting"}),
        ("/lanes", "run_id", {"agent": "refund"}),
        ("/agents", "agent_name", {}),
    ]:
        whole, pages = shop.get(path, **query), [shop.get(path, limit=2, **query)]
        while cursor := pages[-1]["next"]:
            pages.append(shop.get(path, limit=2, cursor=cursor, **query))
        assert len(pages) > 1 and whole["next"] is None
        found = [item[field] for page in pages for item in page["items"]]
        assert found == [item[field] for item in whole["items"]]


def test_an_artifact_downloads_as_an_attachment(shop):
    run_id = shop.send("label", "printed")
    [artifact] = shop.run(run_id, "completed")["artifacts"]
    path = f"/api/v1/runs/{run_id}/artifacts/{artifact['sha256']}"

    download = shop.api.get(path)

    assert path in shop.api.get(f"/runs/{run_id}").text
    assert download.text == "<script>alert(1)</script>"
    assert download.headers["content-type"] == "application/octet-stream"
    name = "label%20%22%C3%A9%22.html"
    assert download.headers["content-disposition"] == f"attachment; filename*=UTF-8''{name}"


def test_a_request_that_waits_gets_its_run_id_when_the_node_stops(shop):
    second = Shop(shop.system, shop.system.start("api"))
    request = {"json": {"order": "cut short"}, "params": {"wait": 300}}
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(second.post, "/agents/track/events", **request)
        [run] = wait_until(lambda: shop.get("/runs", key="cut short")["items"], what="its run")
        assert second.node.stop() == 0

    assert (answer.result().status_code, answer.result().json()["run_id"]) == (202, run["run_id"])
    assert "Traceback" not in second.node.log


def test_a_paused_agent_starts_nothing_and_a_waiting_run_can_be_cancelled(shop):
    assert shop.post("/agents/label/pause").json()["paused"]
    cancelled, kept = shop.send("label", "paused"), shop.send("label", "paused")

    assert shop.run(kept, "queued")["behind"] == cancelled
    assert shop.post(f"/runs/{cancelled}/cancel").json()["status"] == "cancelled"
    assert shop.post(f"/runs/{cancelled}/cancel").status_code == 409
    assert not shop.post("/agents/label/resume").json()["paused"]
    shop.run(kept, "completed")


def test_failed_runs_are_retried_alone_or_together(shop):
    first, second = (shop.send("ship", order, refused=True) for order in ("f1", "f2"))
    since = min(shop.run(run_id, "failed")["created_at"] for run_id in (first, second))

    assert shop.post(f"/runs/{first}/retry").json()["retry_of"] == first
    assert shop.post(f"/runs/{first}/retry").status_code == 409
    together = shop.post("/agents/ship/retry", json={"since": since}).json()

    retried = [run["retry_of"] for run in together["items"]]
    assert second in retried and first not in retried and not together["more"]


def test_quarantined_runs_are_decided_alone_or_together(shop):
    aborted, replanned, left = (shop.quarantine(order) for order in ("q1", "q2", "q3"))

    assert shop.listed("/quarantined", left)["quarantine"] == ["the file invoice-q3.pdf changed"]
    assert shop.post(f"/runs/{aborted}/abort").json()["status"] == "cancelled"
    assert shop.post(f"/runs/{replanned}/replan").status_code == 200
    [migrated] = shop.post("/agents/archive/quarantined/migrate").json()["items"]

    assert migrated["run_id"] == left
    assert shop.run(left, "completed")["output"] == "archived"


def test_an_effect_that_did_not_happen_is_attempted_again(shop):
    run_id = shop.send("charge", "unpaid")
    effect = shop.listed("/effects", run_id)

    assert effect["request"] == {"order": "unpaid", "cents": 4200}
    assert shop.post(f"/effects/{effect['operation_id']}/not-happened").json()["state"] == "none"
    wait_until(lambda: shop.get(f"/runs/{run_id}")["effects"][0]["attempts"] == 2)


def test_a_verdict_is_acknowledged_once_and_only_as_it_was_seen(shop):
    run_id = shop.send("ship", "seen", lost="nowhere")
    shop.verdict(run_id, "false_success")

    def acknowledge(verdict):
        seen = {"workflow_id": "ship", "run_id": run_id, "verdict": verdict}
        return shop.post("/verdicts/acknowledge", json=seen)

    assert "is now false_success" in acknowledge("stuck").json()["error"]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(acknowledge, ["false_success"] * 3))

    assert sorted(answer.status_code for answer in answers) == [200, 409, 409]
    assert shop.verdict(run_id, "false_success", acknowledged=True)["acknowledged_by"] == "operator"
    assert shop.get("/verdicts/counts")["acknowledged"] == 1


def test_a_dead_letter_is_replayed_once(shop):
    shop.system.produce("health", [b"no receipt"])
    [letter] = wait_until(lambda: shop.get("/dead-letters")["items"], what="the letter")

    assert letter["preview"] == "no receipt"
    assert shop.post(f"/dead-letters/{letter['letter_id']}/replay").status_code == 200
    assert shop.post(f"/dead-letters/{letter['letter_id']}/replay").status_code == 409

    def set_aside_again():
        ids = [each["letter_id"] for each in shop.get("/dead-letters")["items"]]
        return ids and letter["letter_id"] not in ids

    wait_until(set_aside_again)
    assert len(shop.post("/dead-letters/replay").json()["items"]) == 1
