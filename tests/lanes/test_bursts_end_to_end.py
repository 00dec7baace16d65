"""Held runs through real schedulers, which are killed, replaced and late."""

import pytest
from lanes.chat import Chat
from support.waiting import wait_until

from keylane.artifacts.store import Artifacts
from keylane.operations import control
from keylane.operations.erasure.finishing import finish
from keylane.operations.queries import rows_of
from keylane.operations.runs import find
from keylane.store.database import connect


@pytest.fixture(scope="module")
def chat(services, tmp_path_factory):
    """Its node has no scheduler."""
    with Chat(services, tmp_path_factory.mktemp("bursts")) as chat:
        chat.start("router", "worker")
        yield chat


def test_held_runs_and_their_timers_outlive_a_killed_scheduler(chat):
    first = chat.start("scheduler")
    chat.say("patient", "held", 1, 2)
    chat.ended("held", 1)
    assert any(row.startswith(b"[2,") for row in chat.stored("lanes") if row)
    chat.say("brief", "timed", 1, 2, 3)
    chat.say("latest", "replaced", 1, 2, 3)
    chat.ended("timed", 2)
    first.kill()

    chat.say("brief", "backlog", 1, 2, 3)
    second = chat.start("scheduler")
    assert chat.answers("timed", 3) == chat.answers("backlog", 3) == [[1, 2, 3]]
    assert chat.answers("replaced", 3) == [[3]]

    chat.say("patient", "held", 3, 4, 5)
    assert chat.answers("held", 4) == [[1, 2, 3, 4]]
    *absorbed, answer = chat.of("held")
    assert [it["context"]["collected_into"] for it in absorbed] == [answer["run_id"]] * 3
    wait_until(lambda: f'"continued_in":"{answer["run_id"]}"' in str(chat.stored("health")))
    counted = {"agent": "patient", "outcome": "collected"}
    wait_until(lambda: second.metrics().value("keylane_runs_total", **counted) == 2)
    second.stop()


def test_events_that_are_collected_into_a_cancelled_or_erased_run_get_another(chat):
    scheduler = chat.start("scheduler")
    chat.say("patient", "late", 1, 2)
    chat.await_runs("late", "cancelled")
    [held] = chat.await_runs("late", "queued")
    scheduler.stop()
    chat.say("patient", "late", 3, 4)
    wait_until(lambda: b'"k": "late", "n": 4' in b"".join(chat.stored("commands")), "the router")
    with connect(chat.settings) as db:
        control.cancel(db, held["run_id"], "test")

    scheduler = chat.start("scheduler")
    assert chat.answers("late", 5) == [[3, 4]]
    [answer] = chat.await_runs("late", "completed")
    with connect(chat.settings) as db:
        assert len(find(db, held["run_id"]).record.events) == 2
        late = [find(db, each.event.run_id) for each in find(db, answer["run_id"]).record.events]
    assert [each.record.collected_into for each in late] == [answer["run_id"]] * 2

    chat.say("patient", "erased", 1)
    chat.say("patient", "erased", 2, by="bob")  # as if after the erasure had looked
    chat.say("patient", "erased", 3)
    chat.await_runs("erased", "cancelled", 2)
    [held] = chat.await_runs("erased", "queued")
    with connect(chat.settings) as db:
        first, _, third = (each.event.run_id for each in find(db, held["run_id"]).record.events)
        rows_of(db, "begin_erasure", by="test", topics="[]", ids=[first, third])
        finish(db, Artifacts(chat.settings))
    assert chat.answers("erased", 3) == [[2]]  # the erased run's result has no key
    scheduler.stop()
