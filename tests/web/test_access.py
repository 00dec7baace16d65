"""Who may call what, on a real api node."""

import re
from urllib.parse import urlsplit

import pytest
from chaos.proxy import Proxy
from support.shop import OWNERS, SENDERS, Shop
from support.waiting import wait_until

from keylane import clock
from keylane.errors import UsageError
from keylane.settings import settings_from
from keylane.web.app import API_PREFIX, API_ROUTERS, PAGE_ROUTERS
from keylane.web.tokens import SIGN_IN_SECONDS, Tokens

ROUTES = [
    (method, prefix + route.path)
    for prefix, routers in ((API_PREFIX, API_ROUTERS), ("", PAGE_ROUTERS))
    for router in routers
    for route in router.routes
    for method in route.methods
    if route.path != "/login"
] + [("GET", "/api/openapi.json")]

# All that a named token reaches, with its answer when the wait is not its owner's.
FOR_OWNERS = {
    ("GET", "/api/v1/approvals"): 200,
    ("GET", "/api/v1/signals"): 200,
    ("POST", "/api/v1/approvals/{token}/approve"): 404,
    ("POST", "/api/v1/approvals/{token}/reject"): 404,
    ("POST", "/api/v1/runs/{run_id}/signals/{name:path}"): 404,
    ("GET", "/"): 303,
    ("GET", "/inbox"): 200,
    ("GET", "/static/{name}"): 200,
    ("GET", "/api/openapi.json"): 200,
    ("POST", "/logout"): 204,
}


@pytest.fixture(scope="module")
def anas(shop):
    """An approval that is ana's to decide."""
    return shop.listed("/approvals", shop.send("refund", "secret-order"))


def answers(client, approval, routes=ROUTES, **options):
    values = {
        "token": approval["resume_token"],
        "run_id": approval["run_id"],
        "agent": "refund",
        "choice": "abort",
        "name": "dashboard.css",
    }
    return {
        (method, path): client.request(
            method, re.sub(r"{(\w+).*?}", lambda m: values.get(m[1], "x"), path), **options
        )
        for method, path in routes
    }


def statuses(responses):
    return {route: response.status_code for route, response in responses.items()}


def assert_untouched(shop, approval, responses):
    assert not [route for route, answer in responses.items() if "secret-order" in answer.text]
    assert shop.listed("/approvals", approval["run_id"]) == approval
    assert not any(agent["paused"] for agent in shop.get("/agents")["items"])


def test_the_routes_tested_are_all_that_openapi_describes(shop):
    paths = shop.api.get("/api/openapi.json").json()["paths"]

    assert {(method.upper(), path) for path in paths for method in paths[path]} == {
        (method, path.replace(":path", "")) for method, path in ROUTES if API_PREFIX in path
    }


@pytest.mark.parametrize("token", [None, "wrong", OWNERS["ana"][:-1]])
def test_every_route_refuses_a_missing_or_wrong_token(shop, anas, token):
    responses = answers(shop.client(token), anas)

    assert statuses(responses) == dict.fromkeys(ROUTES, 401)
    assert_untouched(shop, anas, responses)


def test_every_route_refuses_another_owner(shop, anas):
    responses = answers(shop.client(OWNERS["on_call"]), anas)

    assert statuses(responses) == dict.fromkeys(ROUTES, 403) | FOR_OWNERS
    assert_untouched(shop, anas, responses)
    asked = shop.client(OWNERS["on_call"]).get("/api/v1/approvals?owner=ana")
    assert asked.status_code == 403


def test_a_send_token_only_sends_and_cannot_sign_in(shop, anas):
    sender = shop.client(SENDERS["web"])
    responses = answers(sender, anas)

    assert statuses(responses) == dict.fromkeys(ROUTES, 403) | {
        ("POST", "/api/v1/agents/{agent}/events"): 400,  # it has no event
        ("GET", "/api/v1/runs/{run_id}"): 404,
        ("GET", "/api/v1/runs/{run_id}/result"): 404,
        ("GET", "/api/v1/runs/{run_id}/artifacts/{sha256}"): 404,
        ("POST", "/api/v1/runs/{run_id}/signals/{name:path}"): 404,
    }
    assert_untouched(shop, anas, responses)
    assert sender.post("/login", data={"token": SENDERS["web"]}).status_code == 401
    assert "set-cookie" not in sender.get("/login", params={"token": SENDERS["web"]}).headers


def test_the_probes_and_metrics_need_no_token(shop):
    assert [shop.node.get(path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3


def test_a_named_token_decides_its_owners_waits_and_is_named_in_the_history(shop):
    ana, on_call = shop.client(OWNERS["ana"]), shop.client(OWNERS["on_call"])
    refund, track = shop.send("refund", "named"), shop.send("track", "named")
    token = shop.listed("/approvals", refund)["resume_token"]
    shop.listed("/signals", track)

    assert token in ana.get("/api/v1/approvals").text
    assert track in on_call.get("/api/v1/signals").text
    assert ana.get("/api/v1/signals").json()["items"] == []
    assert ana.post(f"/api/v1/runs/{track}/signals/scanned").status_code == 404
    assert ana.post(f"/api/v1/approvals/{token}/approve").status_code == 200
    assert on_call.post(f"/api/v1/runs/{track}/signals/scanned", json="depot").status_code == 200

    for run_id, owner in ((refund, "ana"), (track, "on_call")):
        history = shop.run(run_id, "completed")["history"]
        assert {line["detail"].get("by") for line in history} == {None, owner}


def test_a_cookie_reads_but_acts_only_with_its_proof(shop, anas):
    browser = shop.client()
    signed_in = browser.get("/login", params={"token": shop.system.token})
    target, _, proof = signed_in.headers["location"].partition("#proof=")
    cookie = signed_in.headers["set-cookie"]
    other_proof = shop.client().get(signed_in.url).headers["location"].partition("=")[2]

    assert (signed_in.status_code, target) == (303, "/")
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert shop.system.token not in cookie + proof + shop.node.log
    page = browser.get("/inbox")
    assert page.status_code == 200 and proof not in page.text
    assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
    acts = [route for route in ROUTES if route[0] != "GET"]
    for headers in ({"origin": shop.url}, {"keylane-proof": other_proof}):
        responses = answers(browser, anas, acts, headers=headers)
        assert statuses(responses) == dict.fromkeys(acts, 403)
    assert_untouched(shop, anas, responses)
    assert browser.post("/logout", headers={"keylane-proof": proof}).status_code == 204
    assert browser.get("/").status_code == 401


def test_every_route_refuses_a_query_parameter_that_it_would_ignore(shop, anas):
    routes = [route for route in ROUTES if route[1].startswith(API_PREFIX)]
    responses = answers(shop.api, anas, routes, params={"dry-run<": "1"})

    assert statuses(responses) == dict.fromkeys(routes, 422)
    assert {answer.json()["field"] for answer in responses.values()} == {"dry-run<"}
    assert_untouched(shop, anas, responses)
    assert "takes wait" in shop.post("/agents/ship/events?wiat=5", json={}).json()["error"]
    assert "given 2 times" in shop.api.get("/api/v1/runs?status=failed&status=queued").text


def test_signing_in_needs_a_token_and_leads_only_to_our_own_pages(shop):
    def sign_in(token, target):
        return shop.client().post("/login", data={"token": token, "target": target})

    link = shop.client().get("/login?token=wrong")

    assert link.headers["location"] == "/login#refused" and "set-cookie" not in link.headers
    assert sign_in("wrong", "/").status_code == sign_in("", "/").status_code == 401
    assert sign_in(OWNERS["ana"], "/").headers["location"].startswith("/inbox#")
    for target, reached in [("/runs?key=a", "/runs?key=a"), ("//a.invalid", "/"), ("/\\a", "/")]:
        assert sign_in(shop.system.token, target).headers["location"].startswith(f"{reached}#")


def test_a_sign_in_ends_with_time_or_with_its_token(tmp_path, monkeypatch):
    def tokens(token):
        return Tokens(settings_from({"KEYLANE_API_TOKEN": token}, tmp_path))

    cookie = tokens("one\n").by_token(b"one").new_cookie()

    assert tokens("one").by_cookie(cookie).name == "operator"
    assert tokens("two").by_cookie(cookie) is None
    assert tokens("one").by_cookie(f"9{cookie}") is None
    later = clock.now() + SIGN_IN_SECONDS * clock.SECOND
    monkeypatch.setattr(clock, "now", lambda: later)
    assert tokens("one").by_cookie(cookie) is None


@pytest.mark.parametrize(("name", "token"), [("ANA", "one"), ("ANA", " "), ("OPERATOR", "two")])
def test_an_ambiguous_named_token_is_refused(tmp_path, name, token):
    variables = {"KEYLANE_API_TOKEN": "one", f"KEYLANE_API_TOKEN_{name}": token}

    with pytest.raises(UsageError, match=f"KEYLANE_API_TOKEN_{name}"):
        Tokens(settings_from(variables, tmp_path))


def test_the_api_role_does_not_start_without_a_token(shop):
    done = shop.system.cli("run", "--role=api", env={"KEYLANE_API_TOKEN": None})

    assert done.returncode == 2
    assert done.stderr.startswith("keylane: KEYLANE_API_TOKEN is not set")


def test_a_second_process_shares_sign_outs_and_answers_503_while_postgresql_is_away(shop):
    database = shop.system.services.database
    port = urlsplit(database).port or 5432
    with Proxy(port) as proxy:
        env = {"KEYLANE_DATABASE_URL": database.replace(f":{port}/", f":{proxy.port}/")}
        second = Shop(shop.system, shop.system.start("api", env=env))
        second.get("/runs")
        ended, browser = second.client(), second.client()
        for each in (ended, browser):
            each.get("/login", params={"token": shop.system.token})
        copy = {"cookie": f"keylane_{urlsplit(shop.url).port}={next(iter(ended.cookies.values()))}"}
        assert shop.client().get("/", headers=copy).status_code == 200
        assert ended.post("/logout", headers={"keylane-proof": ""}).status_code == 204
        assert shop.client().get("/", headers=copy).status_code == 401  # on another process

        with proxy.cut():
            refused, page = second.api.get("/api/v1/runs"), browser.get("/")
            assert browser.get("/static/dashboard.js").status_code == 200
        wait_until(lambda: second.api.get("/api/v1/runs").is_success, what="the API's return")
        proxy.losing_answers = True
        silent = second.api.get("/api/v1/runs")
        second.node.kill()

    for response in (refused, page, silent):
        assert response.status_code == 503
        assert "PostgreSQL is not available" in response.text
