"""Web sites on loopback. `localhost` is the allowed name; 127.0.0.1 stands for a private host."""

import secrets
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

LOGIN = """<title>Shop</title><form method=post action=/login>
<label>User <input name=user></label><button>Sign in</button></form>"""
WELCOME = "<title>Welcome</title><script>localStorage.basket = 'three-ripe-pears'</script>"
ACCOUNT = """<p>user: {user}</p><p id=b></p><p>token: {token}</p>
<script>b.innerText = 'basket: ' + (localStorage.basket ? 'full' : 'empty')</script>"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        token = self.headers.get("Cookie", "").removeprefix("token=")
        if self.path == "/account":
            self.answer(ACCOUNT.format(user=self.server.users.get(token, "nobody"), token=token))
        elif target := self.server.redirects.get(self.path):
            self.answer("", 302, Location=target)
        else:
            self.answer(self.server.pages.get(self.path, ""))

    def do_POST(self):
        self.server.requests.append(f"POST {self.path}")
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        token = secrets.token_hex(16)
        self.server.users[token] = form.removeprefix("user=")
        self.answer(WELCOME, **{"Set-Cookie": f"token={token}; HttpOnly"})

    def answer(self, body, status=200, **headers):
        kind = "text/javascript" if self.path.endswith(".js") else "text/html; charset=utf-8"
        self.send_response(status)
        for name, value in {"Content-Type": kind, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self, address, port):
        super().__init__((address, port), Handler)
        self.port = self.server_address[1]
        self.url = f"http://localhost:{self.port}"
        self.pages, self.redirects, self.users = {"/login": LOGIN}, {}, {}
        self.requests, self.connections = [], 0

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # without looking up its own name

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        """A browser hangs up when it likes."""


@contextmanager
def serving(address="127.0.0.1", port=0):
    with Site(address, port) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()


@pytest.fixture
def serve():
    return serving


@pytest.fixture
def site():
    with serving() as site:
        yield site
