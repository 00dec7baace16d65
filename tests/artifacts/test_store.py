import hashlib
import os
import socket
import subprocess
import sys
import urllib.request

import msgspec
import pytest
from moto.server import ThreadedMotoServer
from obstore.store import LocalStore, S3Store

from keylane.artifacts import store as artifacts_module
from keylane.artifacts.folder import ArtifactError
from keylane.artifacts.store import Artifacts
from keylane.errors import Unreachable, UsageError
from keylane.journal.entries import Artifact
from keylane.settings import Settings

LARGE = os.urandom(1024) * 11_000  # three parts of an upload


@pytest.fixture(scope="module")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
    yield endpoint
    server.stop()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, s3_endpoint):
    """Explicit keys, and every address that the client could ask is the test's own server."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3_endpoint)


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def store(place):
    return Artifacts(Settings(artifacts=place, environment="one"))


@pytest.fixture
def behind_its_back(place):
    if place.startswith("s3:"):
        return S3Store.from_url(place, client_options={"allow_http": True})
    return LocalStore(place, mkdir=True)


def paths(objects):
    return [item["path"] for item in objects.list().collect()]


@pytest.mark.parametrize("data", [b"", b"\0caf\xc3\xa9", LARGE], ids=["empty", "small", "large"])
def test_bytes_and_files_come_back_unchanged(store, tmp_path, data):
    (tmp_path / "é.bin").write_bytes(data)
    value, file = store.put_bytes("a", data), store.put_file("b", tmp_path / "é.bin")

    assert (file.name, file.size) == ("é.bin", len(data))
    assert value.sha256 == file.sha256 == hashlib.sha256(data).hexdigest()
    assert store.read_bytes(value) == data
    store.copy_to(file, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == data


@pytest.mark.parametrize("content", [b"hellO", b"hell", b"hello!", b""])
def test_an_altered_artifact_gives_nothing(store, behind_its_back, tmp_path, content):
    artifact = store.put_bytes("run", b"hello")
    behind_its_back.put(f"one/v1/run/{artifact.sha256}", content)

    for read in (store.read_bytes, store.verify, lambda a: next(store.stream(a))):
        with pytest.raises(ArtifactError, match="was altered"):
            read(artifact)
    with pytest.raises(ArtifactError, match="was altered"):
        store.copy_to(artifact, tmp_path / "copy")
    assert not [path for path in tmp_path.iterdir() if path.is_file()]


def test_deleting_a_run_leaves_other_runs_and_environments(store, place):
    other = Artifacts(Settings(artifacts=place, environment="two"))
    gone, kept = store.put_bytes("run", b"x"), store.put_bytes("run2", b"x")
    elsewhere = other.put_bytes("run", b"x")

    store.delete_runs(["run"])
    store.delete_runs(["run"])

    with pytest.raises(ArtifactError, match="is missing"):
        store.verify(gone)
    assert store.read_bytes(kept) == other.read_bytes(elsewhere) == b"x"


def test_deleting_many_runs_leaves_those_before_between_and_after(store, behind_its_back):
    for run_id in ("a", "b", "b-1", "c", "d", "d1", "e"):
        store.put_bytes(run_id, b"x")
    store.put_bytes("d", b"y")
    store.delete_runs(["d", "b", "c1"])
    left = sorted(path.split("/")[2] for path in paths(behind_its_back))
    assert left == ["a", "b-1", "c", "d1", "e"]


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_a_file_that_changes_is_not_stored(store, behind_its_back, tmp_path, monkeypatch, data):
    path = tmp_path / "log"
    path.write_bytes(data)
    read_chunks = artifacts_module.read_chunks

    def read_then_change(source):
        yield from read_chunks(source)
        source.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    monkeypatch.setattr(artifacts_module, "read_chunks", read_then_change)
    with pytest.raises(ArtifactError, match="changed while it was being stored"):
        store.put_file("run", path)
    assert paths(behind_its_back) == []


def test_only_a_regular_file_is_stored(store, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ArtifactError, match="not a regular file"):
        store.put_file("run", tmp_path / "pipe")
    with pytest.raises(ArtifactError, match="No such file"):
        store.put_file("run", tmp_path / "absent")


def test_a_reference_is_recognised_in_json():
    artifact = Artifact(run_id="run", sha256="0" * 64, size=1)
    value = msgspec.json.decode(msgspec.json.encode(artifact))

    assert value["$artifact"] == 1
    assert Artifact.parse(value) == artifact
    for change in ({"run_id": ".."}, {"run_id": "a\n"}, {"sha256": "../x"}, {"$artifact": 2}):
        assert Artifact.parse(value | change) is None
    del value["$artifact"]
    assert Artifact.parse(value) is Artifact.parse("text") is None


def test_a_made_up_reference_stays_inside_the_store(store):
    with pytest.raises(ArtifactError, match="not a run id"):
        store.delete_runs([".."])
    with pytest.raises(ArtifactError, match="not a SHA-256"):
        store.verify(Artifact(run_id="run", sha256="../other", size=1))


def test_the_default_is_a_folder_in_the_project(tmp_path):
    artifact = Artifacts(Settings(directory=tmp_path, artifacts=None)).put_bytes("run", b"x")
    assert [path.name for path in tmp_path.glob(".keylane/artifacts/*/v1/run/*")] == [
        artifact.sha256
    ]


def test_an_outage_is_not_a_missing_artifact(tmp_path, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        with pytest.raises(Unreachable, match="cannot reach s3://bucket"):
            Artifacts(Settings(artifacts="s3://bucket")).verify(
                Artifact(run_id="run", sha256="0" * 64, size=1)
            )
    (tmp_path / "file").touch()
    with pytest.raises(Unreachable, match="cannot use the artifact folder"):
        Artifacts(Settings(artifacts=str(tmp_path / "file"))).put_bytes("run", b"x")
    with pytest.raises(UsageError, match="a folder or an s3:// URL"):
        Artifacts(Settings(artifacts="ftp://127.0.0.1/x"))


def test_a_file_is_streamed_not_loaded(place, tmp_path):
    path = tmp_path / "film"
    with path.open("wb") as file:
        file.truncate(64 << 20)
    script = """if True:
        import sys, pathlib, tracemalloc
        from keylane.artifacts.store import Artifacts
        from keylane.settings import Settings
        store = Artifacts(Settings(artifacts=sys.argv[1]))
        tracemalloc.start()
        store.verify(store.put_file("run", pathlib.Path(sys.argv[2])))
        print(tracemalloc.get_traced_memory()[1])
        store.delete_runs(["run"])
    """
    peak = subprocess.check_output([sys.executable, "-c", script, place, path])
    assert int(peak) < 30 << 20
