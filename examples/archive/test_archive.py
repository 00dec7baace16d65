"""Run with `pytest examples/archive`. It needs no service and no model."""

import shutil
from pathlib import Path

import pytest

from keylane.testing import Sandbox


@pytest.fixture
def sandbox():
    return Sandbox(Path(__file__).parent, model="Morning birds")


@pytest.fixture
def device(tmp_path):
    (tmp_path / "device").mkdir()
    return tmp_path / "device"


@pytest.fixture
def event(tmp_path, device):
    (tmp_path / "birds.wav").write_bytes(b"tweet" * 300_000)
    paths = {"path": tmp_path / "birds.wav", "library": tmp_path / "library", "device": device}
    return {name: str(path) for name, path in paths.items()}


def slots(device):
    return sorted(slot.name for slot in device.glob("slot-*"))


def test_nothing_is_written_until_the_owner_approves(sandbox, event, device):
    run = sandbox.run("archive", event)
    assert "Morning birds" in run.approvals[0]["message"]
    assert slots(device) == []

    run.approve()
    assert run.output["slot"] == str(device / "slot-0001")
    assert run.delivered


def test_an_approval_that_nobody_gives_leaves_only_the_copy(sandbox, event, device):
    run = sandbox.run("archive", event).wait(2 * 86400)
    assert (run.status, run.output["slot"], slots(device)) == ("completed", None, [])


def test_an_unplugged_device_is_tried_again_by_a_retry(sandbox, event, device):
    device.rmdir()
    run = sandbox.run("archive", event, approvals=True)
    assert "is not mounted (attempt 3 of 3)" in run.error

    device.mkdir()
    assert run.retry().status == "completed"
    assert slots(device) == ["slot-0001"]


def test_no_crash_uses_a_second_slot(sandbox, event, device):
    def erase():
        shutil.rmtree(device)
        device.mkdir()

    report = sandbox.crash_test(
        "archive", event, approvals=True, observe=lambda: slots(device), reset=erase
    )
    print(report)
