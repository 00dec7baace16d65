"""What a process makes of its artifact store when it starts."""

import json
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from store.buckets import answering, moto, s3_variables
from support.flows import flow, signal
from support.waiting import wait_until
from support.world import World

from keylane.errors import Unreachable, UsageError
from keylane.local.ports import free_port
from keylane.store import artifact_marks
from keylane.store.artifact_marks import accept_artifact_store, join_artifact_store
from keylane.store.migrate import migrate

LARGE = """
    async def flow(run, payload):
        text = await run.call(make)
        await run.signal("go")
        return len(text)

    def make():
        return "x" * 100_000
"""
NOT_OURS = "is not the one that this environment uses"


@pytest.fixture
def world(services, tmp_path):
    with World(services, tmp_path) as world:
        world.write(flow("large", LARGE))
        yield world


@pytest.fixture
def at(settings, monkeypatch):
    """Settings for a store, in an environment that has its tables."""
    migrate(settings)

    def at(place):
        if str(place).startswith("http"):
            for name, value in s3_variables(place).items():
                monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
            place = "s3://runs/kept"
        return settings.model_copy(update={"artifacts": str(place)})

    return at


def joins(settings, worker=True):
    try:
        join_artifact_store(settings, worker=worker)
    except UsageError as refusal:
        assert NOT_OURS in str(refusal)
        return False
    return True


def test_a_process_with_a_default_folder_of_its_own_is_refused(world, tmp_path):
    world.env["KEYLANE_ARTIFACTS"] = None
    elsewhere = shutil.copytree(world.directory, tmp_path / "elsewhere")
    world.start()
    sent = world.send("large")
    sent.reaches("waiting")

    for node in [world.start(role, directory=elsewhere, wait=False) for role in ("worker", "api")]:
        assert node.wait() == 2
        assert f"{elsewhere}/.keylane/artifacts {NOT_OURS}" in node.log
        assert f"{world.directory}/.keylane/artifacts on {socket.gethostname()}" in node.log
    value = json.dumps("x" * 70_000)
    refused = world.cli("signal", sent.run_id, "go", value, directory=elsewhere)
    assert refused.returncode == 2 and NOT_OURS in refused.stderr
    assert signal(world, sent).result()["output"] == 100_000


def test_an_environment_without_marks_adopts_the_store_that_holds_its_artifacts(world, tmp_path):
    node = world.start()
    sent = world.send("large")
    sent.reaches("waiting")
    node.stop()
    world.db.execute("delete from artifact_marks")
    shutil.rmtree(tmp_path / "artifacts" / world.environment / "marks-v1")
    empty = world.settings.model_copy(update={"artifacts": str(tmp_path / "empty")})

    assert joins(empty, worker=False) and not joins(empty)
    world.start()
    assert signal(world, sent).result()["output"] == 100_000
    assert not joins(empty, worker=False)


def test_a_moved_folder_goes_on_but_a_stale_copy_does_not(at, tmp_path):
    assert joins(at(tmp_path / "first"))
    (tmp_path / "first").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")

    assert joins(at(tmp_path / "moved"))
    assert not joins(at(tmp_path / "copy"))


def test_after_a_loss_the_refusal_lasts_until_the_new_store_is_accepted(at, tmp_path):
    old, new = at(tmp_path / "old"), at(tmp_path / "new")
    assert joins(old) and not accept_artifact_store(old)
    assert not joins(new) and not joins(new)

    assert accept_artifact_store(new)
    assert joins(new) and not joins(old)


def test_of_processes_that_start_at_once_those_of_one_store_go_on(at, tmp_path):
    with ThreadPoolExecutor(8) as threads:
        joined = list(threads.map(joins, [at(tmp_path / name) for name in "abababab"]))
    assert joined in ([True, False] * 4, [False, True] * 4)


def test_old_marks_are_deleted(at, tmp_path, monkeypatch):
    monkeypatch.setattr(artifact_marks, "KEPT_MARKS", 2)
    assert all(joins(at(tmp_path / "store")) for _ in range(4))
    assert len(list(tmp_path.glob("store/*/marks-v1/*"))) == 2


def test_a_folder_that_cannot_be_one_is_an_error(at, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Not a directory"):
        join_artifact_store(at(tmp_path / "file"), worker=True)


@pytest.mark.parametrize(
    ("status", "code", "only_to_writes", "cause"),
    [
        (403, "InvalidAccessKeyId", False, r"refused access \(InvalidAccessKeyId\)"),
        (403, "AccessDenied", True, "refused access"),
        (400, "ExpiredToken", False, r"answered 400 \(ExpiredToken\)"),
        (301, "PermanentRedirect", False, "Set AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", False, "Set AWS_REGION"),
    ],
)
def test_a_bucket_that_says_no_is_an_error(at, status, code, only_to_writes, cause):
    with (
        answering(status, code, only_to_writes=only_to_writes) as endpoint,
        pytest.raises(UsageError, match=cause),
    ):
        join_artifact_store(at(endpoint), worker=True)


def test_so_is_a_certificate_that_is_not_trusted(at):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with answering(200, "", tls=tls) as endpoint, pytest.raises(UsageError, match="not trusted"):
        join_artifact_store(at(endpoint), worker=True)


@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (400, "RequestTimeout")])
def test_a_bucket_in_trouble_is_an_outage(at, status, code):
    with answering(status, code) as endpoint, pytest.raises(Unreachable, match="cannot reach"):
        join_artifact_store(at(endpoint), worker=True)


def test_a_node_waits_for_s3_but_not_for_a_bucket_that_does_not_exist(world):
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    node = world.start("worker", env=s3_variables(endpoint), wait=False)
    wait_until(lambda: "cannot reach s3://runs/kept" in node.log, what="the wait")
    assert node.get("/readyz")[0] == 503
    node.freeze()  # until the server has its bucket
    with moto(port):
        node.thaw()
        node.wait_ready()
        lost = world.start("worker", env=s3_variables(endpoint, "s3://absent"), wait=False)
        assert lost.wait() == 2 and "s3://absent does not exist" in lost.log
