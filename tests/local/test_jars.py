"""Downloads come from a repository that the test serves on loopback."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from keylane.errors import KeylaneError, Unreachable
from keylane.local.jars import MIRROR_VARIABLE, Jar, fetch

CONTENT = b"the bytes of a jar"
JAR = Jar(hashlib.sha256(CONTENT).hexdigest(), "org.example:thing:1.2")
PATH = "/mirror/org/example/thing/1.2/thing-1.2.jar"


@pytest.fixture
def mirror(monkeypatch):
    class Repository(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(200 if self.path in server.files else 404)
            self.end_headers()
            self.wfile.write(server.files.get(self.path, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.files, server.requests = {PATH: CONTENT}, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://ana:hunter2@127.0.0.1:{server.server_port}/mirror/"
        monkeypatch.setenv(MIRROR_VARIABLE, url)
        yield server
        server.shutdown()


def test_those_who_fetch_at_once_share_one_download(mirror, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        contents = pool.map(lambda _: fetch([JAR], tmp_path)[0].read_bytes(), range(4))

    assert list(contents) == [CONTENT] * 4
    assert mirror.requests == [PATH]


def test_a_damaged_jar_in_the_cache_is_replaced(mirror, tmp_path):
    (tmp_path / JAR.name).write_bytes(CONTENT[:5])

    assert fetch([JAR], tmp_path)[0].read_bytes() == CONTENT


def test_a_download_with_another_sum_is_not_kept(mirror, tmp_path):
    mirror.files[PATH] = b"something else"

    with pytest.raises(KeylaneError, match=r"org\.example:thing:1\.2 .* pinned SHA-256"):
        fetch([JAR], tmp_path)
    assert not list(tmp_path.glob("*.jar"))


def test_a_failed_download_names_the_cause_but_not_the_password(mirror, tmp_path):
    mirror.files.clear()

    with pytest.raises(Unreachable, match=f"HTTP 404.*{MIRROR_VARIABLE}") as failure:
        fetch([JAR], tmp_path)
    assert "hunter2" not in str(failure.value)


def test_a_cache_that_cannot_be_written_is_named(mirror, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(KeylaneError, match="Cannot write to the cache"):
        fetch([JAR], tmp_path / "file" / "jars")
