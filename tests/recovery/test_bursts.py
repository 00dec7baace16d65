"""A store is lost in the middle of a burst. Each event is still answered, and once."""

import pytest
from lanes.chat import Chat
from support.backups import delete_topics, drop_schema, dump, restore
from support.waiting import wait_until

pytestmark = pytest.mark.outage


@pytest.fixture
def chat(services, tmp_path):
    with Chat(services, tmp_path) as chat:
        yield chat


def recover(chat):
    for node in chat.nodes:
        if node.running:
            node.stop()
    [report] = chat.json("recover")
    chat.start()
    return report


def interrupt_unheard(chat):
    """The slow run makes way, and no scheduler is there to hear of it. Returns its id."""
    node = chat.start("router", "scheduler")
    worker = chat.start("worker")
    chat.say("patient", "held", 1, 2)
    chat.say("eager", "cut", "slow")
    [slow] = chat.await_runs("cut", "running")
    worker.stop()
    chat.say("eager", "cut", 2, 3)
    chat.ended("cut", 1)
    node.stop()
    chat.start("worker")
    wait_until(lambda: b'"restarted":true' in b"".join(chat.stored("commands")), "its end")
    return slow["run_id"]


def assert_each_is_answered_once(chat, slow):
    assert chat.answers("cut", 3) == [["slow", 2, 3]]
    assert chat.of("cut")[-1]["context"]["restarts"] == slow
    chat.say("patient", "held", 3, 4, 5)
    assert chat.answers("held", 4) == [[1, 2, 3, 4]]


@pytest.mark.parametrize("lost", [["lanes"], ["lanes", "commands"], ["dispatch"]])
def test_held_runs_and_a_restart_are_rebuilt_from_postgresql(chat, lost):
    slow = interrupt_unheard(chat)
    chat.nodes[-1].stop()
    delete_topics(chat, *lost)
    recover(chat)
    assert_each_is_answered_once(chat, slow)


def test_they_are_rebuilt_from_kafka(chat):
    slow = interrupt_unheard(chat)
    chat.nodes[-1].stop()
    drop_schema(chat)
    recover(chat)
    assert_each_is_answered_once(chat, slow)


def test_a_dump_gets_the_events_that_it_lacks_and_no_others(chat, tmp_path):
    node = chat.start()
    chat.say("patient", "held", 1, 2)
    chat.await_runs("held", "cancelled")
    backup = dump(chat, tmp_path / "dump")
    chat.say("patient", "held", 3)
    chat.await_runs("held", "cancelled", 2)
    node.stop()
    restore(chat, backup)
    chat.say("brief", "unrouted", 1, 2, 3)
    recover(chat)
    chat.say("patient", "held", 4, 5)
    assert chat.answers("held", 4) == [[1, 2, 3, 4]]
    assert chat.answers("unrouted", 3) == [[1, 2, 3]]


def test_a_collected_event_that_was_lost_with_dispatch_gets_another_run(chat):
    worker = chat.start("worker")
    node = chat.start("router", "scheduler")
    chat.say("patient", "held", 1, 2)
    chat.await_runs("held", "cancelled")
    worker.stop()
    chat.say("patient", "held", 3)
    chat.say("patient", "unheard", 1, 2)
    chat.ended("held", 2)
    chat.ended("unheard", 1)
    node.stop()
    delete_topics(chat, "dispatch")

    assert len(recover(chat)["lost_runs"]) == 1
    chat.say("patient", "held", 4, 5)
    chat.say("patient", "unheard", 3, 4, 5)
    assert chat.answers("held", 5) == chat.answers("unheard", 5) == [[1, 2, 3, 4]]
