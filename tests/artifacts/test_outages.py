"""A run waits for an artifact store that is full, broken or hung, but only while it may."""

import os

import psutil
import pytest
from support.flows import called, flow, signal
from support.waiting import wait_until
from support.world import World

from keylane.operations import control

LIMIT = 500_000
CODE = """
    async def flow(run, payload):
        if payload["at"] == "output":
            await run.call(make, 1)
            return "x" * 600_000
        if payload["at"] == "arguments":
            return await run.call(write, "x" * 600_000)
        text = await run.call(make, 600_000 if payload["at"] == "result" else 100_000)
        await run.signal("go") if payload["at"] == "resume" else None
        return len(text)

    def make(size: int, context):
        write("made", context)
        return "x" * size
"""


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("outage"), {"KEYLANE_LEASE_SECONDS": 15}) as world:
        world.write(flow("timed", CODE, timeout=5) | flow("patient", CODE))
        world.start("router", "scheduler", "worker")
        yield world


@pytest.fixture
def full_disk(world):
    """The kernel refuses the node's large writes. Call it to make room."""
    process = psutil.Process(world.nodes[0].worker_pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (LIMIT, before[1]))
    yield lambda: process.rlimit(psutil.RLIMIT_FSIZE, before)
    process.rlimit(psutil.RLIMIT_FSIZE, before)


def waiting(world, sent):
    def logged():
        lines = world.nodes[0].log.splitlines()
        return any("waiting for the artifact store" in x and sent.run_id in x for x in lines)

    wait_until(logged, what="its wait for the store")
    return sent


def all_end(world, timed, patient):
    for sent in patient:
        control.cancel(world.db, sent.run_id, "ana")
    assert {sent.result()["status"] for sent in patient} == {"cancelled"}
    assert {sent.result()["error"] for sent in timed} == {"timed out after 5 s"}


def test_with_a_full_disk_a_timeout_and_a_cancel_still_end_a_run(world, full_disk):
    timed, patient = (
        [world.send(agent, at=at) for at in ("result", "arguments", "output")]
        for agent in ("timed", "patient")
    )

    all_end(world, timed, [waiting(world, sent) for sent in patient])

    states = [[effect["state"] for effect in sent.show()["effects"]] for sent in timed + patient]
    assert states == [["verified"], [], ["verified"]] * 2
    assert world.send("patient", at="fits", key=patient[0].key).result()["output"] == 100_000


def test_so_they_do_when_a_resume_meets_a_read_that_fails_or_hangs(world):
    def harmed(agent, harm):
        sent = world.send(agent, at="resume")
        sent.reaches("waiting")
        [stored] = (world.folder / "artifacts").glob(f"*/*/{sent.run_id}/*")
        stored.unlink()
        harm(stored)
        return signal(world, sent)

    timed, patient = (
        [harmed(agent, harm) for harm in (os.mkdir, os.mkfifo)] for agent in ("timed", "patient")
    )
    for sent in patient:
        sent.reaches("running")

    all_end(world, timed, patient)


def test_a_run_with_time_left_goes_on_when_there_is_room_again(world, full_disk):
    sent = waiting(world, world.send("patient", at="result"))
    full_disk()
    assert sent.result()["output"] == 600_000
    assert len(called(sent, "made")) == 1
