"""Signing in and out in Chromium, behind a proxy that terminates TLS."""

import ssl
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import trustme
from playwright.sync_api import expect
from support.chromium import card, press
from support.shop import OWNERS


@pytest.fixture(scope="module", params=["keeps the host", "rewrites the host"])
def origin(request, shop):
    class Forwarding(BaseHTTPRequestHandler):
        def forward(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            headers["x-forwarded-proto"] = "https"
            if request.param == "rewrites the host":
                headers["x-forwarded-host"] = headers.pop("host")
            body = self.rfile.read(int(headers.get("content-length", 0)))
            upstream = HTTPConnection(urlsplit(shop.url).netloc)
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.read())
            upstream.close()

        do_GET = do_POST = forward

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarding) as server:
        server.handle_error = lambda *_: None  # a browser drops the connections that it opens ahead
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def visit(browser, origin):
    """Opens a browser of its own."""
    contexts = []

    def open_page():
        contexts.append(browser.new_context(base_url=origin, ignore_https_errors=True))
        return contexts[-1].new_page()

    yield open_page
    for context in contexts:
        context.close()


def sign_in(page, path, token):
    page.goto(path)
    page.get_by_label("Token").fill(token)
    press(page, "Sign in")
    expect(page.locator("#pages")).to_be_visible()


def test_the_operator_signs_in_acts_and_signs_out_for_good(shop, origin, visit):
    run_id = shop.listed("/approvals", shop.send("refund", origin))["run_id"]
    page, copy, other = visit(), visit(), visit()
    sign_in(other, "/", shop.system.token)
    sign_in(page, "/inbox", shop.system.token)

    expect(page).to_have_url(f"{origin}/inbox")
    press(card(page, run_id), "Approve")
    shop.run(run_id, "completed")
    page.goto("/api/docs")
    expect(page.locator("#list_runs pre")).to_contain_text(f'curl "{origin}/api/v1/runs')
    [cookie] = page.context.cookies()
    assert cookie["secure"] and cookie["httpOnly"]
    copy.context.add_cookies([cookie])
    assert copy.goto("/runs").status == 200

    press(page, "Sign out")

    expect(page.get_by_label("Token")).to_be_visible()
    expect(copy.locator("#trouble")).to_contain_text("You are signed out")
    assert [copy.goto(path).status for path in ("/runs", "/api/v1/runs")] == [401, 401]
    assert other.goto("/runs").status == 200


def test_a_named_token_that_opens_the_root_lands_in_its_inbox(origin, visit):
    page = visit()
    sign_in(page, "/", OWNERS["ana"])

    assert page.goto("/").status == 200
    expect(page).to_have_url(f"{origin}/inbox")
    expect(page.get_by_role("heading", level=1)).to_have_text("Inbox")

    page.evaluate("localStorage.clear()")  # and with it the proof
    [cookie] = page.context.cookies()
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies([cookie])
    assert page.goto("/inbox").status == 401
