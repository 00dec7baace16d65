"""Large values and files, through a real worker, in a folder and in S3."""

import hashlib
import json
import os
import urllib.request

import pytest
from moto.server import ThreadedMotoServer
from support.flows import flow, signal
from support.world import World

from keylane.operations import control

VALUES = """
    async def flow(run, payload):
        text = await run.call(make, payload["size"])
        await run.signal("go")
        return text

    def make(size: int, context):
        write("made", context)
        return "é" * size if size else object()
"""
FILES = """
    async def flow(run, payload):
        file = await run.call(export, payload["path"])
        await run.signal("go")
        return await run.call(measure, file)

    def export(path: str, context):
        write("exported", context)
        return Path(path)

    @tool(read_only=True)
    def measure(file: Path):
        return [file.name, file.stat().st_size]
"""


def started(services, folder, env=None):
    with World(services, folder) as world:
        world.write(flow("values", VALUES) | flow("files", FILES))
        world.start("router", "scheduler", "worker", env=env)
        yield world


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    yield from started(services, tmp_path_factory.mktemp("artifacts"))


@pytest.fixture
def s3():
    """Explicit keys, and every address that the client could ask is this server."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{endpoint}/runs", method="PUT")).close()
    theirs = [n for n in os.environ if n.startswith("AWS_") or n.lower().endswith("_proxy")]
    yield dict.fromkeys(theirs) | {
        "KEYLANE_ARTIFACTS": "s3://runs/kept",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
    }
    server.stop()


@pytest.fixture
def world_on_s3(services, tmp_path, s3):
    yield from started(services, tmp_path, s3)


def passes_a_file(world, tmp_path, env=None):
    (tmp_path / "take 1.wav").write_bytes(content := os.urandom(3_000_000))
    sent = world.send("files", path=str(tmp_path / "take 1.wav"))
    [artifact] = sent.reaches("waiting")["artifacts"]
    assert artifact["sha256"] == hashlib.sha256(content).hexdigest()
    (tmp_path / "take 1.wav").unlink()
    assert signal(world, sent).result()["output"] == ["take 1.wav", 3_000_000]
    command = "runs", "artifact", sent.run_id, artifact["sha256"][:8], "--output", tmp_path / "out"
    assert world.cli(*command, env=env).returncode == 0
    assert (tmp_path / "out").read_bytes() == content


def test_a_returned_file_is_kept_and_given_to_a_later_tool(world, tmp_path):
    passes_a_file(world, tmp_path)


def test_the_same_on_s3(world_on_s3, tmp_path, s3):
    passes_a_file(world_on_s3, tmp_path, s3)
    sent = signal(world_on_s3, world_on_s3.send("values", size=100_000))
    assert sent.result()["output"] == "é" * 100_000
    assert not (tmp_path / "artifacts").exists()


@pytest.mark.parametrize(("size", "artifacts"), [(32_000, 0), (33_000, 1)])
def test_a_value_over_64_kb_becomes_an_artifact_unasked(world, size, artifacts):
    sent = world.send("values", size=size)
    assert len(sent.reaches("waiting")["artifacts"]) == artifacts
    assert signal(world, sent).result()["output"] == "é" * size


def test_a_result_too_large_for_kafka_is_published_as_a_reference(world):
    sent = signal(world, world.send("values", size=2_000_000))
    reference = sent.result()["output"]
    read = world.cli("runs", "artifact", sent.run_id, reference["sha256"])
    assert json.loads(read.stdout) == "é" * 2_000_000


def test_a_result_that_cannot_be_stored_fails_the_run_but_keeps_its_effect(world):
    unstorable, absent = world.send("values", size=0), world.send("files", path="no such file")
    for sent, cause in ((unstorable, "of type object"), (absent, "No such file")):
        assert "cannot be stored" in sent.result()["error"] and cause in sent.result()["error"]
        assert [effect["state"] for effect in sent.show()["effects"]] == ["verified"]


@pytest.mark.parametrize("agent", ["values", "files"])
@pytest.mark.parametrize("harm", ["is missing", "was altered"])
def test_a_harmed_artifact_quarantines_its_run_until_it_is_restored(world, tmp_path, agent, harm):
    (tmp_path / "file").write_text("content")
    sent = world.send(agent, size=50_000, path=str(tmp_path / "file"))
    steps = sent.reaches("waiting")["steps"]
    [stored] = (world.folder / "artifacts").glob(f"*/*/{sent.run_id}/*")
    content = stored.read_bytes()
    stored.unlink() if harm == "is missing" else stored.write_bytes(content[:-1] + b"?")

    run = signal(world, sent).reaches("quarantined")
    assert harm in run["quarantine"][0] and run["steps"] == steps

    stored.write_bytes(content)
    control.decide_quarantine(world.db, sent.run_id, "migrate", "ana")
    assert sent.result()["status"] == "completed"
    assert len(sent.log("made") + sent.log("exported")) == 1
