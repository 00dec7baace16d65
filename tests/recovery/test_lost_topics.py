"""Topics that were deleted: a refusal that lasts, and a recovery that loses and repeats nothing."""

import signal
from contextlib import closing

import pytest
from confluent_kafka import TopicPartition
from recovery.bank import Bank, last_line, names
from support.backups import create_by_hand, delete_topics
from support.waiting import wait_until

from keylane.recovery.republish import RUN_LOST
from keylane.streams import clients


def leave_work_everywhere(bank):
    """Ended, queued, held, not yet scheduled and not yet routed. Returns the names in one lane."""
    bank.order("pay", "history")
    node = bank.start()
    lane = bank.order("pay", *names("a", 5), key="k")
    bank.ended(5, bank.receipts)
    bank.pause("pay", "latest")
    lane += bank.order("pay", *names("b", 5), key="k")
    bank.order("latest", "first", "replaced", "held", key="k")
    bank.runs("queued", 7)
    bank.ended(6)
    node.stop()
    router = bank.start("router")
    lane += bank.order("pay", *names("c", 5), key="k")
    wait_until(lambda: "c004" in str(bank.stored("commands")), what="the router")
    router.stop()
    return lane + bank.order("pay", *names("d", 5), key="k")


@pytest.mark.outage
@pytest.mark.parametrize(
    "lost", [["lanes"], ["positions"], ["commands", "events"], ["health", "evidence", "verdicts"]]
)
def test_a_lost_topic_is_named_and_rebuilt(bank, lost):
    lane = leave_work_everywhere(bank)
    delete_topics(bank, *lost)
    topic = bank.settings.topic(lost[0])
    assert f"{topic} is missing" in bank.refusal()
    if len(lost) == 1:
        create_by_hand(bank, *lost)
        assert f"{topic} was deleted and created again" in bank.refusal("scheduler")

    report = bank.recover()
    assert (report["restored"], report["runs_added"], report["runs_open"]) == (False, 10, 17)
    bank.start()
    bank.order("pay", "a000", "b000", "c000", "d000", key="k")  # their ids are remembered
    lane += bank.order("pay", "after", key="k")
    bank.order("latest", "newest", key="k")
    bank.ended(7)
    bank.pause("pay", "latest", paused=False)
    results = bank.ended(25)
    assert [name for name in bank.effects() if name in lane] == lane
    assert [name for name in bank.effects() if name not in lane] == ["first", "newest"]
    assert sorted(each["output"] for each in bank.ended(21, bank.receipts)) == sorted(lane)
    assert len(results) == 25
    gone = "health" in lost  # with the receipts of the runs that had ended
    bank.judged({"unverified": 23 - 5 * gone, "cancelled": 2 - gone})


def test_a_lost_dispatch_topic_gives_its_runs_an_end_and_their_events_another_run(bank):
    bank.start().stop()
    node = bank.start("router", "scheduler")
    lane = bank.order("pay", *names("a", 3), key="k")
    bank.cli("send", "pay", '{"id": "sent", "key": "s"}')
    wait_until(lambda: len(bank.stored("health")) == 4, what="the scheduler")
    bank.order("latest", "first", "replaced", "held", key="k")
    bank.ended(1)
    delete_topics(bank, "dispatch")
    assert node.wait() == 1
    assert "dispatch is missing" in last_line(node)

    lost = {each["run_id"] for each in bank.recover()["lost_runs"]}
    bank.start()
    results = bank.ended(len(lost) + 6)
    assert {each["run_id"] for each in results if each["error"] == RUN_LOST} == lost
    assert len(lost) == 6
    assert [name for name in bank.effects() if name in lane] == lane
    assert [name for name in bank.effects() if name not in (*lane, "sent")] == ["first", "held"]


@pytest.mark.outage
@pytest.mark.parametrize("start_at", ["latest", "earliest"])
def test_a_wiped_kafka_is_refused_however_far_its_offsets_grow(services, tmp_path, start_at):
    with Bank(services, tmp_path, start_at) as bank:
        node = bank.start()
        done = bank.order("book", *names("a", 20))
        bank.ended(20)
        bank.pause("book")
        waiting = bank.order("book", *names("b", 10))
        bank.runs("queued", 10)
        delete_topics(bank)
        assert node.wait() == 1
        last_line(node)

        unseen = bank.order("book", *names("c", 10))
        node = bank.start("router", "scheduler", "health")
        assert "one of them was replaced" in bank.refusal("worker")
        later = bank.order("book", *names("d", 60))
        wait_until(lambda: "d059" in str(bank.stored("dispatch")), what="the scheduler")
        assert "one of them was replaced" in bank.refusal("api")
        node.stop()

        assert bank.recover()["runs_open"] == 80
        bank.pause("book", paused=False)
        bank.start()
        assert len(bank.ended(80)) == 80
        assert sorted(bank.effects()) == done + waiting + unseen + later
        repeats = 30 if start_at == "earliest" else 0
        bank.judged({"unverified": 80} | ({"cancelled": repeats} if repeats else {}))


@pytest.mark.outage
def test_the_wrong_project_or_environment_is_refused(bank):
    bank.start().stop()
    connector, agent = bank.directory / "connectors/put.yaml", bank.directory / "agents/put.yaml"
    connector.unlink()
    assert "connector of theirs: put." in bank.cli("recover").stderr
    agent.unlink()
    delete_topics(bank, "positions")
    assert "connector of theirs: put." in bank.cli("recover").stderr
    mistyped = bank.cli("recover", env={"KEYLANE_ENVIRONMENT": f"{bank.environment}x"})
    assert "Neither store has the environment" in mistyped.stderr
    assert not bank.recover("--removed", "put")["restored"]


@pytest.mark.outage
def test_no_later_recovery_writes_a_result_again(bank):
    node = bank.start()
    bank.order("pay", "before")
    bank.ended(1, bank.receipts)
    node.stop()
    for lost in ("results", "commands"):
        delete_topics(bank, lost)
        assert bank.recover()["results_written"] == 0


@pytest.mark.outage
def test_a_partition_with_nothing_new_gets_its_position_back(services, tmp_path):
    with Bank(services, tmp_path, "earliest") as bank:
        done = bank.order("latest", *names("a", 10))
        node = bank.start()
        bank.ended(10)
        node.stop()
        # As when the router's last transaction was one of those that carry its group's offsets.
        ends = clients.end_offsets(bank.admin, clients.partitions_of(bank.admin, bank.orders))
        with closing(clients.consumer(bank.settings, bank.settings.topic("router"))) as group:
            offsets = [TopicPartition(*partition, end) for partition, end in ends.items()]
            group.commit(offsets=offsets, asynchronous=False)
        delete_topics(bank, "positions")
        assert bank.recover()["runs_added"] == 0
        bank.start()
        later = bank.order("latest", *names("b", 10))
        wait_until(lambda: set(later) <= set(bank.effects()), what="the later events")
        assert sorted(bank.effects()) == done + later


@pytest.mark.outage
def test_a_decision_that_was_never_committed_leaves_no_wrong_verdict(bank):
    """The scheduler dies between its receipts and its commit, and then its input is lost."""
    bank.start().stop()
    dies = """
        import os, signal
        from keylane.lanes.receipt_sender import ReceiptSender

        def send(self, batch, send=ReceiptSender.__call__):
            busy = len(batch.records) > 0
            send(self, batch)
            if busy:
                os.kill(os.getpid(), signal.SIGKILL)

        ReceiptSender.__call__ = send
    """
    router = bank.start("router")
    bank.order("latest", "first", "replaced", "held", key="k")
    wait_until(lambda: len(bank.stored("commands")) == 3, what="the router")
    router.stop()
    assert bank.start("scheduler", env=bank.with_hook(dies), wait=False).wait() == -signal.SIGKILL
    assert [receipt["status"] for receipt in bank.stored("health")] == ["queued"] * 3

    delete_topics(bank, "commands")
    bank.recover()
    bank.start()
    bank.ended(3)
    bank.judged({"unverified": 2, "cancelled": 4})
