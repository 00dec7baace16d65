"""The relay on its own."""

import sys
import threading
from contextlib import contextmanager

import pytest
from confluent_kafka.admin import NewTopic
from support.waiting import wait_until

from keylane.journal.changes import Change
from keylane.operations.queries import apply
from keylane.store import outbox
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.streams.topics import ensure_topics
from keylane.transfer.outbox import Relay


@pytest.fixture(autouse=True)
def stores(system):
    migrate(system.settings)
    ensure_topics(system.settings)


@contextmanager
def relaying(settings):
    stop = threading.Event()
    thread = threading.Thread(target=Relay(settings).run, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        outbox.hurry()
        thread.join()


def test_someone_who_waits_for_an_end_does_not_wait_for_the_pace(system, monkeypatch):
    monkeypatch.setattr("keylane.transfer.outbox.PACE_SECONDS", 3600)
    monkeypatch.setattr("keylane.transfer.outbox.POLL_SECONDS", 3600)
    with connect(system.settings) as db:
        db.execute("select setval('outbox_clock', now_us())")
        with relaying(system.settings):
            for n in range(3):
                apply(db, Change("", outgoing=[("commands", b"lane", b"%d" % n)]))
                outbox.hurry()
                wait_until(lambda: scalar(db, "select count(*) from outbox") == 0)
    assert system.read("commands", 3) == [0, 1, 2]


def test_a_topic_that_gives_no_answer_holds_back_only_its_own_records(system):
    """The producer keeps the records of a topic that it cannot find, as of one with no leader."""
    health = system.settings.topic("health")
    system.admin.delete_topics([health])[health].result()
    with connect(system.settings) as db, relaying(system.settings):
        for n in range(3):
            records = [(topic, b"key", b"%d" % n) for topic in ("health", "commands")]
            apply(db, Change("", outgoing=records))
            assert system.read("commands", n + 1) == [*range(n + 1)]
        assert scalar(db, "select count(*) from outbox") == 3

        system.admin.create_topics([NewTopic(health, 1)])[health].result()
        wait_until(lambda: scalar(db, "select count(*) from outbox") == 0)
    assert [*dict.fromkeys(system.read("health", 3))] == [0, 1, 2]


def test_the_worker_tells_its_nodes_relay_of_a_commit(system):
    no_polls = "from keylane.transfer import outbox; outbox.POLL_SECONDS = 3600"
    system.command = [
        sys.executable,
        "-c",
        f"{no_polls}; from keylane.cli.main import main; main()",
    ]
    system.write(
        {
            "agents/parent.yaml": "{name: parent, description: P, type: workflow, workflow: f.up}",
            "agents/child.yaml": "{name: child, description: C, type: workflow, workflow: f.down}",
            "workflows/f.py": """
                async def up(run, payload):
                    return await run.agent("child", {})

                async def down(run, payload):
                    return 7
            """,
        }
    )
    system.start("router", "scheduler", "worker")
    system.json("send", "parent", "{}")
    assert [result["output"] for result in system.results(2, timeout=30)] == [7, 7]
