"""A signal's arrival, against the opening of a wait, its deadline, its run's end, and expiry."""

import json
import random
import secrets
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from msgspec import Raw
from store.turns.queues import Worker, _numbers, admit
from support.waiting import wait_until

from keylane.engine.signals.taking import TAKEN
from keylane.ids import new_run_id
from keylane.journal import entries as e
from keylane.journal.changes import Change, ClosedWait, End, WaitRow, Write, as_text
from keylane.messages.commands import Event, Signal
from keylane.operations.queries import now, rows_of
from keylane.operations.signals.expiry import expire_signals
from keylane.operations.signals.storing import keep_signals
from keylane.store.arguments import commit_arguments, commit_query
from keylane.store.database import open_connection, scalar
from keylane.store.migrate import migrate
from keylane.store.outbox import outgoing_in
from keylane.store.sql import SQL

HOUR = 3600 * 10**6


@pytest.fixture
def connection(url, at):
    migrate(at(url))
    with ExitStack() as stack:
        yield lambda: stack.enter_context(open_connection(at(url)))


def signal(lane, keep_for=3600):
    event = Event(run_id=new_run_id(), agent="a", lane=lane, at=0)
    return Signal(event=event, name="paid", value=Raw(b"1"), keep_for=keep_for, by="test")


def commit(worker, *changes):
    query, more = commit_query(changes)
    arguments = worker.id, next(_numbers), 0, True, *commit_arguments(changes), *more
    worker.db.execute(SQL[query], arguments)


def opening(run, deadline, at=1, **detail):
    terms = {
        "agent": "a",
        "kind": "signal",
        "name": "paid",
        "owner": None,
        "detail": as_text(detail),
    }
    token = secrets.token_hex(8)
    wait = WaitRow(token=token, run_id=run, waiter=run, deadline=deadline, opened_at=at, **terms)
    return Change(run, opened=[wait])


def token_of(change):
    return change.opened[0].token


def closing(change):
    return Change(change.run_id, closed=[ClosedWait(token_of(change), as_text(e.WITHDRAWN))])


def ending(run):
    return Change(run, move=End(run, "completed", 1))


def given(db, change):
    """The id of the signal that its wait has."""
    asked = {"token": token_of(change), "expired": as_text(e.EXPIRED)}
    decision = scalar(db, SQL["read_decision"], asked)
    return decision and json.loads(decision).get("value", {}).get("signal")


def expired(db):
    parcels = db.execute("select parcel from outbox", binary=True)
    commands = (value for (parcel,) in parcels for _, _, value in outgoing_in(parcel))
    return [json.loads(each)["signal"]["event"]["run_id"] for each in commands]


def overlap(watcher, db, first, second):
    """`second` begins while `first` has yet to commit, and has to wait for it."""
    blocked = "select count(*) from pg_locks where not granted"
    with ThreadPoolExecutor(1) as thread:
        with db.transaction():
            first()
            other = thread.submit(second)
            wait_until(lambda: other.done() or scalar(watcher, blocked))
        other.result()


@pytest.mark.parametrize("arrives_first", [True, False])
@pytest.mark.parametrize("meanwhile", ["opens", "withdraws", "ends"])
def test_an_arrival_is_never_missed(connection, meanwhile, arrives_first):
    worker, db, sent = Worker(connection()), connection(), signal("k")
    run, following = admit(db, ["t", "t"], lane="k")
    wait = opening(run, now(db) + HOUR)
    changes = {
        "opens": [wait],
        "withdraws": [closing(wait)],
        "ends": [closing(wait), ending(run)],
    }[meanwhile]
    if meanwhile != "opens":
        commit(worker, wait)
    steps = [lambda: keep_signals(db, [sent]), lambda: commit(worker, *changes)]
    overlap(connection(), *((db, *steps) if arrives_first else (worker.db, *steps[::-1])))
    reached = arrives_first or meanwhile == "opens"
    assert given(db, wait) == (sent.event.run_id if reached else None)
    commit(worker, ending(run))  # its code has not had it
    keep_signals(db, [sent])  # as an intake does after a crash
    waits = [opening(following, now(db) + HOUR) for _ in range(2)]
    commit(worker, *waits)
    assert [given(db, each) for each in waits] == [sent.event.run_id, None]


def test_a_signal_that_a_wait_is_taking_does_not_expire(connection):
    worker, db, sent = Worker(connection()), connection(), signal("k")
    [run] = admit(db, ["t"], lane="k")
    keep_signals(db, [sent])
    commit(worker, wait := opening(run, now(db) + HOUR))
    read_before = {"ids": [sent.event.run_id], "tokens": [None], "parcels": [b""]}
    assert rows_of(db, "expire_key_signals", **read_before) == [(0,)]
    db.execute("update key_signals set expires_at = 0")
    expire_signals(db, threading.Event())
    assert (given(db, wait), expired(db)) == (sent.event.run_id, [])
    commit(worker, ending(run))
    for _ in range(2):
        expire_signals(db, threading.Event())
    assert expired(db) == [sent.event.run_id]


def taking(run, sent):
    return Change(run, writes=(Write(TAKEN, run, as_text({"id": sent.event.run_id})),))


def test_a_migration_frees_what_was_unread_and_a_new_plan_all(connection):
    worker, db, sent = Worker(connection()), connection(), [signal("k") for _ in range(3)]
    [run], far, ids = admit(db, ["t"], lane="k"), now(db) + HOUR, [it.event.run_id for it in sent]
    keep_signals(db, sent)
    commit(worker, *(first := [opening(run, far, at) for at in (1, 2)]))
    commit(worker, taking(run, sent[0]))
    commit(worker, migrated := opening(run, far, 3, left_out=[*map(token_of, first)]))
    assert given(db, migrated) == ids[1]
    commit(worker, *(again := [opening(run, far, 5 + n, plan_started_at=4) for n in range(4)]))
    assert [given(db, each) for each in again] == [*ids, None]


def test_retention_keeps_what_a_run_or_a_retry_may_yet_take(connection):
    worker, db, sent = Worker(connection()), connection(), [signal("k") for _ in range(2)]
    [run] = admit(db, ["t"], lane="k")
    keep_signals(db, [*sent, signal("other", keep_for=0)])
    commit(worker, opening(run, now(db) + HOUR))
    commit(worker, taking(run, sent[0]), ending(run))
    expire_signals(db, threading.Event())

    def left():
        rows_of(db, "delete_key_signals", created_before="z", before=now(db) + HOUR, limit=10)
        return [state for (state,) in db.execute("select state from key_signals order by n")]

    assert left() == ["taken", "kept"]
    rows_of(db, "delete_runs", ids=[run])
    assert left() == ["kept"]


def test_each_is_taken_once_or_expires_once_whatever_overlaps(connection):
    """Any deadlock fails it too: every commit has several lanes, in any order."""
    lanes, db, done = [f"lane-{n}" for n in range(6)], connection(), threading.Event()
    queues = {lane: admit(db, ["t"] * 60, lane=lane) for lane in lanes}
    sent, taken = {lane: [] for lane in lanes}, {lane: [] for lane in lanes}
    first = Worker(connection())

    def intake(db, own, chance):
        while not done.is_set():
            batch = [signal(chance.choice(own), chance.choice([0.001, 0.01, 3600])) for _ in own]
            for _ in range(chance.choice([1, 2])):
                keep_signals(db, batch)
            for each in batch:
                sent[each.event.lane].append(each.event.run_id)
            done.wait(chance.random() / 20)

    def work(worker, own, chance):
        for _ in range(60):
            chance.shuffle(own)
            at, runs = now(worker.db), {lane: queues[lane].pop(0) for lane in own}
            waits = {lane: opening(runs[lane], at + chance.choice([3000, HOUR])) for lane in own}
            commit(worker, *waits.values())
            done.wait(chance.random() / 200)
            commit(worker, *map(closing, waits.values()))
            ends = []
            for lane, wait in waits.items():
                ends.append(ending(runs[lane]))
                if (id := given(worker.db, wait)) and chance.random() < 0.8:
                    ends[-1].writes = (Write(TAKEN, runs[lane], as_text({"id": id})),)
                    taken[lane].append(id)
            commit(worker, *ends)

    def expire(db):
        while not done.wait(0.002):
            expire_signals(db, done)

    with ThreadPoolExecutor(5) as threads:
        others = [threads.submit(expire, connection())] + [
            threads.submit(intake, connection(), own, random.Random(n))
            for n, own in enumerate([lanes[:3], lanes[3:]])
        ]
        workers = [
            threads.submit(work, worker, lanes[n::2], random.Random(n))
            for n, worker in enumerate([first, Worker(connection(), joins=first)])
        ]
        try:
            for each in workers:
                each.result()
        finally:
            done.set()
        for each in others:
            each.result()
    db.execute("update key_signals set expires_at = 0")
    expire_signals(db, threading.Event())
    all_taken = [id for ids in taken.values() for id in ids]
    assert all_taken
    assert Counter(all_taken + expired(db)) == Counter(id for ids in sent.values() for id in ids)
    for lane, ids in taken.items():
        assert ids == [id for id in sent[lane] if id in ids]


def test_a_signal_that_is_copied_again_does_not_wait_for_the_commit_that_takes_it(connection):
    """That commit goes on to lock the lane, which the intake has by then."""
    intake, worker, batch = connection(), connection(), [signal("lane", 3600)]
    keep_signals(intake, batch)
    intake.execute("set lock_timeout = '1s'")
    with worker.transaction():
        assert worker.execute("update key_signals set state = 'taken'").rowcount == 1
        keep_signals(intake, batch)
    assert intake.execute("select state from key_signals").fetchall() == [("taken",)]
