"""Held runs through real schedulers, which are killed, replaced and late."""

import pytest
from lanes.chat import Chat
from support.waiting import wait_until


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
