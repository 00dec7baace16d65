"""The archive example, with every process killed at once: Kafka and PostgreSQL too."""

import json
import shutil
import subprocess
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest
from dotenv import dotenv_values
from engine.matrix_project import EXAMPLE
from support.nodes import KEYLANE, Node, environ, name_of
from support.provider import Provider, says
from support.topics import Reader
from support.waiting import wait_until

from keylane.local.ports import LOOPBACK, free_port
from keylane.operations import waits
from keylane.operations.audit import show_run
from keylane.operations.events import Sender
from keylane.settings import settings_from
from keylane.store.database import open_connection


def kill_everything(node):
    """All are stopped first, so that none can react to another's end."""
    processes = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
    assert {"java", "postgres"} <= set(map(name_of, processes))
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
    node.wait()


@pytest.mark.outage
def test_the_archive_survives_and_a_later_approval_reaches_its_run(tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "archive", ignore=shutil.ignore_patterns(".*"))
    restarted = threading.Event()

    def model(request):
        if "interrupted" in request.texts[-1]:
            restarted.wait(200)
        return says("Morning birds")

    def start(name):
        variables = {
            "KEYLANE_PROVIDER_OPENAI_BASE_URL": provider.url,
            "KEYLANE_LEASE_SECONDS": 2,
            "KEYLANE_PARTITIONS": 1,
            "KEYLANE_HTTP_ADDRESS": f"{LOOPBACK}:{free_port()}",
        }
        node = Node(["dev"], directory=project, variables=variables, log_path=tmp_path / name)
        stack.callback(lambda: print(node.log))
        stack.callback(node.kill)
        return node.wait_ready(timeout=180)

    def send(name, device):
        (tmp_path / name).write_bytes(name.encode() * 100_000)
        (tmp_path / device).mkdir(exist_ok=True)
        paths = {"path": name, "device": device, "library": "library"}
        event = {field: str(tmp_path / path) for field, path in paths.items()}
        return Sender(settings()).send("archive", json.dumps(event).encode())

    def settings():
        wait_until((project / ".keylane" / "env").exists, what="the settings")
        return settings_from(dotenv_values(project / ".keylane" / "env"), project)

    with ExitStack() as stack:
        provider = stack.enter_context(Provider())
        provider.script("gpt-4o-mini", model)
        node = start("before.log")
        runs = [send("waiting", "tape"), send("queued", "tape"), send("interrupted", "disc")]
        with open_connection(settings()) as db:
            [approval] = wait_until(lambda: waits.list_approvals(db), what="the approval")
        wait_until(lambda: len(provider.requests) == 2, what="the second model call")

        kill_everything(node)
        restarted.set()
        start("after.log")
        db = stack.enter_context(open_connection(settings()))
        command = [*KEYLANE, "approvals", "approve", approval.resume_token]
        subprocess.run(command, cwd=project, env=environ({}), check=True)
        reader = Reader(settings().kafka_bootstrap_servers, settings().topic("results"))
        stack.callback(reader.close)

        def all_ended():
            for each in waits.list_approvals(db):
                waits.decide_approval(db, each.resume_token, True, "owner")
            return len(reader.values()) >= len(runs)

        wait_until(all_ended, what="the three results", timeout=120)
        slots = {r["run_id"]: r["output"]["slot"] for r in reader.values()}
        expected = [tmp_path / s for s in ("tape/slot-0001", "tape/slot-0002", "disc/slot-0001")]
        assert [slots[run] for run in runs] == [str(slot) for slot in expected]
        assert sorted(tmp_path.glob("*/slot-*")) == sorted(expected)
        assert (expected[0] / "data").read_bytes() == b"waiting" * 100_000
        assert len(provider.requests) == 4  # only the one that was cut off is asked again
        for run in runs:
            assert [effect.attempts for effect in show_run(db, run).effects] == [1, 1]
