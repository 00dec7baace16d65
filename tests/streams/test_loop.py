"""The transactional loop on a real broker."""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from confluent_kafka import KafkaException, TopicPartition
from prometheus_client import REGISTRY
from streams import counting
from streams.counting import assert_counted_once, counting_stage, running, send
from support.nodes import environ
from support.waiting import wait_until

from keylane import clock
from keylane.errors import KeylaneError
from keylane.local.process import ChildProcess
from keylane.settings import settings_from
from keylane.streams import clients, stage, topics, transactions
from keylane.streams.loop import Loop
from keylane.streams.output import key_hash
from keylane.streams.transactions import Transactions


@pytest.fixture(autouse=True)
def _topics(system):
    topics.ensure_topics(system.settings)


def test_kills_freezes_and_stops_under_load_neither_lose_nor_repeat(system):
    sent, done = 0, threading.Event()

    def load():
        nonlocal sent
        while not done.wait(0.02):
            send(system, range(sent, sent + 50), keys=300)
            sent += 50

    def start():
        command = [sys.executable, counting.__file__, system.directory]
        node = ChildProcess(command, env=environ(system.env))
        stack.callback(node.end, signal.SIGKILL)
        return node

    def writers_since(mark):
        return {(r["pid"], hash_of(r["key"])) for r in system.results()[mark:]}

    def wait_for_owners(*nodes):
        """Until these nodes all write, and both partitions are served by them."""
        mark, pids = len(system.results()), {node.process.pid for node in nodes}

        def owned():
            theirs = {(pid, number) for pid, number in writers_since(mark) if pid in pids}
            return {pid for pid, _ in theirs} == pids and {n for _, n in theirs} == {0, 1}

        wait_until(owned)

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            first, second = start(), start()
            wait_for_owners(first, second)
            first.end(signal.SIGKILL)
            third = start()
            wait_for_owners(second, third)
            second.process.send_signal(signal.SIGSTOP)
            wait_for_owners(third)
            second.process.send_signal(signal.SIGCONT)
            wait_for_owners(second, third)
            assert third.end(signal.SIGTERM) == 0
            wait_for_owners(second)
        finally:
            done.set()
        loading.result()
        results = system.results(sent)
    assert_counted_once(results, sent, keys=300)
    assert all(result["owned"] for result in results)


def hash_of(key):
    return key_hash(key.encode()) % 2


def test_a_trim_by_the_next_owner_is_no_loss_to_a_process_that_stalled_in_its_restore(system):
    settings = system.settings
    commands = settings.topic("commands")

    class Stalling(stage.Stage):
        def _replay(self, *given):
            positions = super()._replay(*given)
            send(system, range(200))
            with running(counting_stage(settings)):
                system.results(200)
            assert list(clients.read_to_end(settings, commands)) == []
            return positions

    job = Stalling(settings, commands, settings.topic("lanes"), counting.Count, None)
    job.topics(system.admin)
    [task] = job.restore(system.admin, [(commands, 0)], threading.Event()).values()
    with closing(task):
        assert task.position == 0


def test_state_timers_and_position_outlive_the_process_and_the_groups_offsets(system, monkeypatch):
    settings = system.settings
    with monkeypatch.context() as patch:
        patch.setattr(topics, "trim", lambda *_: None)  # so that a replay would show
        with running(counting_stage(settings)):
            send(system, range(200))
            system.results(200)
    group = settings.topic("counter")
    system.admin.delete_consumer_groups([group])[group].result()
    send(system, range(200, 300))

    with running(counting_stage(settings)):
        assert_counted_once(system.results(300), 300)
        due = clock.now() + 2 * clock.SECOND
        system.produce("commands", [{"n": 300, "due": due}], key="timed")
        system.results(301)
    with running(counting_stage(settings)):
        woken = system.results(302)[-1]
    assert (woken["key"], woken["seen"]) == ("timed", 1)
    assert woken["woken"] >= due
    assert list(clients.read_to_end(settings, settings.topic("commands"))) == []


def test_an_aborted_transaction_leaves_no_trace(system, monkeypatch):
    commit, outcomes = Transactions.commit, []

    def fail_twice(self, batch, *arguments):
        if not batch.records:
            return commit(self, batch, *arguments)
        if len(outcomes) < 2:
            batch.store(system.settings.topic("lanes"), 99, b"no such partition", b"")
        outcomes.append(commit(self, batch, *arguments))
        return outcomes[-1]

    monkeypatch.setattr(Transactions, "commit", fail_twice)
    send(system, range(300))
    with running(counting_stage(system.settings)):
        assert_counted_once(system.results(300), 300)
    assert outcomes[:2] == [False, False]


def test_a_record_that_the_client_delivers_twice_in_a_batch_is_handled_once(system, monkeypatch):
    read = Loop._read

    def go_back(self, stop):
        messages = read(self, stop)
        return messages + messages[len(messages) // 2 :]

    monkeypatch.setattr(Loop, "_read", go_back)
    send(system, range(300))
    with running(counting_stage(system.settings)):
        assert_counted_once(system.results(300), 300)


def test_a_dead_owners_open_transaction_is_ended_by_the_next_owner(system):
    settings = system.settings
    group, owner = settings.topic("counter"), settings.topic("counter.dead")
    offsets = [TopicPartition(settings.topic("commands"), number, 0, owner) for number in (0, 1)]
    member = clients.consumer(settings, group)
    member.commit(offsets=offsets, asynchronous=False)
    dead = clients.producer(settings, transactional_id=owner, transaction_timeout_ms=600_000)
    dead.init_transactions(30)
    dead.begin_transaction()
    dead.produce(settings.topic("lanes"), b'[1,null,"",{"seen":9}]', b"0")
    dead.send_offsets_to_transaction(offsets, member.consumer_group_metadata(), 30)
    dead.flush(30)
    member.close()

    send(system, range(100))
    with running(counting_stage(settings)):
        assert_counted_once(system.results(100), 100)
    with pytest.raises(KafkaException):
        dead.commit_transaction(30)


def test_a_former_owner_cannot_commit_even_without_offsets(system, monkeypatch):
    """Its loop stalls inside a transaction, for longer than the group waits for a member."""
    stalled, thaw, outcomes = threading.Event(), threading.Event(), []
    commit = Transactions.commit

    def stall_once(self, batch, *arguments):
        if stalled.is_set() or not batch.records or self._offsets_due_at == 0:
            return commit(self, batch, *arguments)
        stalled.set()
        assert thaw.wait(90)
        outcomes.append("refused")
        outcomes[0] = commit(self, batch, *arguments) or "refused"
        return outcomes[0] is True

    monkeypatch.setattr(transactions, "_OFFSETS_EVERY", 600)
    monkeypatch.setattr(Transactions, "commit", stall_once)
    impatient = system.env | {
        "KEYLANE_KAFKA_MAX_POLL_INTERVAL_MS": "3000",
        "KEYLANE_KAFKA_SESSION_TIMEOUT_MS": "2000",
    }
    first = counting_stage(settings_from(impatient, system.directory))
    with running(first):
        try:
            wait_until(lambda: first.ready and first._transactions._offsets_due_at)
            send(system, range(100))
            assert stalled.wait(60)
            with running(counting_stage(system.settings)):
                system.results(100)
        finally:
            thaw.set()
        send(system, range(100, 200))
        assert_counted_once(system.results(200), 200)
    assert outcomes == ["refused"]


def test_the_loss_of_only_some_partitions_does_not_end_the_loop(system):
    """As librdkafka reports it when one of several topics is deleted."""
    counter = counting_stage(system.settings)
    with running(counter) as outcome:
        wait_until(lambda: counter.ready)
        counter._assignment._lost(None, [])
        counter._transactions.record_ownership(counter._assignment.positions)
        send(system, range(10))
        wait_until(lambda: outcome.done() or len(system.results()) == 10)
    outcome.result()
    assert_counted_once(system.results(), 10)


def test_the_groups_offsets_catch_up_when_the_input_rests(system):
    group = clients.consumer(system.settings, system.settings.topic("counter"))
    partitions = [TopicPartition(system.settings.topic("commands"), number) for number in (0, 1)]
    with closing(group), running(counting_stage(system.settings)):
        for count in range(1, 4):
            send(system, [count])
            system.results(count)
        wait_until(lambda: sum(each.offset for each in group.committed(partitions, 30)) == 3)


def test_partitions_that_stay_go_on_while_another_member_restores(system, monkeypatch):
    first, second, spare = (counting_stage(system.settings) for _ in range(3))
    restoring, release = threading.Event(), threading.Event()
    restore = stage.Stage.restore

    def held(job, *arguments):
        restoring.set()
        release.wait(60)
        return restore(job, *arguments)

    with running(first):
        wait_until(lambda: first.ready)
        monkeypatch.setattr(stage.Stage, "restore", held)
        with running(second):
            assert restoring.wait(60)
            send(system, range(100))
            stayed = {hash_of(result["key"]) for result in system.results(1)}
            assert (len(stayed), first.ready, second.ready) == (1, True, False)
            release.set()
            assert_counted_once(system.results(100), 100)
            with running(spare):  # two partitions, three members
                wait_until(lambda: first.ready and second.ready and spare.ready)


def test_a_dead_letter_keeps_the_record_and_says_where_it_was(system):
    def count():
        return REGISTRY.get_sample_value("keylane_dead_letters_total", {"role": "counter"}) or 0

    before = count()
    headers = [("trace", b"\xff"), ("keylane-reason", b"an older one")]
    system.produce("commands", [b"{}"], key="k", headers=headers, partition=1, timestamp=12345)
    huge = json.dumps({"text": "x" * 9_000_000}).encode()
    compressing = clients.producer(system.settings, compression_type="zstd")
    compressing.produce(system.settings.topic("commands"), huge, "k", 1)
    assert compressing.flush(30) == 0
    system.produce("commands", [{"n": 0}], key="k", partition=1)
    with running(counting_stage(system.settings)):
        system.results(1)
        letter, cut = system.messages("dead-letters", 2)
    assert (letter.key(), letter.value()) == (b"k", b"{}")
    assert letter.headers() == [
        ("trace", b"\xff"),
        ("keylane-reason", b"no n"),
        ("keylane-topic", system.settings.topic("commands").encode()),
        ("keylane-partition", b"1"),
        ("keylane-offset", b"0"),
        ("keylane-timestamp", b"12345"),
        ("keylane-role", b"counter"),
        ("keylane-agent", b"counter"),
    ]
    assert huge.startswith(cut.value())
    assert int(dict(cut.headers())["keylane-truncated"]) >= len(huge)
    assert count() == before + 2


@pytest.mark.parametrize(
    ("topic", "value"),
    [("commands", b'{"v":2}'), ("lanes", b"[2,{}]"), ("lanes", b'[3,null,"",[]]')],
)
def test_a_record_from_a_newer_version_stops_the_stage_and_stays(system, topic, value):
    system.produce(topic, [value], key="k")
    stopped = pytest.raises(KeylaneError, match="Run the newer version")
    with running(counting_stage(system.settings)) as outcome, stopped:
        outcome.result(60)
    kept = clients.read_to_end(system.settings, system.settings.topic(topic))
    assert [message.value() for message in kept] == [value]
