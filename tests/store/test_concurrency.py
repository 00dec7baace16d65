"""What may overlap, and who hears of it. An open transaction stands for one in its flush."""

from contextlib import ExitStack

import pytest
from store.turns.queues import Worker, admit

from keylane.journal.changes import as_text
from keylane.store.database import listen, open_connection, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL


@pytest.fixture
def connection(url, at):
    """Opens one on which any wait for a lock fails."""
    migrate(at(url))
    with ExitStack() as stack:

        def opened():
            db = stack.enter_context(open_connection(at(url)))
            db.execute("set lock_timeout = 1000")
            return db

        yield opened


@pytest.fixture
def heard(url, at, connection):
    """Gives the wakes since the last time. They come in order, so its own is the last."""
    db = connection()
    listen(db, at(url))

    def since():
        connection().execute("select wake_workers('asked')")
        reasons = []
        for notice in db.notifies(timeout=60):
            reasons.append(notice.payload)
            if notice.payload == "asked":
                break
        assert reasons.pop() == "asked"
        return reasons

    return since


def crew(connection, count, slots):
    first = Worker(connection(), slots=slots)
    return [first, *(Worker(connection(), slots=slots, joins=first) for _ in range(count - 1))]


def commit(worker, **moves):
    """The runs that it claims, and the wakes that it owes."""
    head, *runs = worker.db.execute(SQL["commit_batch"], worker.arguments(**moves))
    return [run[0] for run in runs], head[5]


def send(worker, wakes):
    worker.db.execute(SQL["send_wakes"], {"reasons": wakes})


@pytest.mark.parametrize("together", [True, False])
def test_eight_workers_of_one_agent_end_and_claim_at_once(connection, together):
    workers, db = crew(connection, 8, slots=16), connection()
    admit(db, ["t"] * 100)
    running = [worker.claim(room=2) for worker in workers]
    if not together:
        running = [w.claim(end=runs, room=0) for w, runs in zip(workers, running, strict=True)]
    with ExitStack() as flushing:
        claimed = []
        for worker, runs in zip(workers, running, strict=True):
            flushing.enter_context(worker.db.transaction())
            claimed += worker.claim(end=runs, room=2)
        admit(db, ["later"])
    assert len(set(claimed)) == 16 == scalar(db, "select count(owner) from live")


def test_an_admit_that_is_being_flushed_hides_no_run_from_a_claim(connection):
    [worker], db = crew(connection, 1, slots=1), connection()
    first = admit(db, ["t"], lane="k")
    with db.transaction():
        admit(db, ["t"], lane="k")
        assert worker.claim() == first


def test_slots_that_a_worker_has_stopped_using_go_to_another(connection):
    (one, other), db = crew(connection, 2, slots=6), connection()
    admit(db, ["t"] * 20)
    running = one.claim()
    assert (len(running), other.claim()) == (6, [])
    one.claim(end=running[:5], room=0)
    with one.db.transaction():
        one.claim(room=0, wake=running[5:])
        assert len(other.claim()) == 5


def test_a_worker_reserves_no_slots_for_runs_that_it_may_not_take(connection):
    old, db = Worker(connection(), slots=4), connection()
    new = Worker(connection(), slots=4)
    admit(db, ["t"] * 9)
    new.claim(wake=new.claim(room=1), room=0)
    with old.db.transaction():
        assert old.claim() == []
        assert len(new.claim()) == 4


def test_shares_from_before_a_deploy_do_not_pass_its_lower_cap(connection):
    (one, other), db = crew(connection, 2, slots=4), connection()
    admit(db, ["t"] * 4)
    for worker, running in [(each, each.claim(room=2)) for each in (one, other)]:
        worker.claim(wake=running, room=0)
    Worker(db, slots=1)
    with one.db.transaction():
        assert (len(one.claim()), other.claim()) == (1, [])


def test_a_claim_that_another_hinders_says_to_ask_again(connection):
    (one, other), db = crew(connection, 2, slots=4), connection()
    admit(db, ["t"] * 2)
    with one.db.transaction():
        assert len(one.claim(room=1)) == 1
        assert (other.claim(), other.left_over) == ([], True)
    assert len(other.claim()) == 1


def test_a_commit_wakes_the_others_only_afterwards(connection, heard):
    (one, _), db = crew(connection, 2, slots=1), connection()
    admit(db, ["t"] * 2)
    running = one.claim()
    heard()
    _, wakes = commit(one, end=running, room=0)
    assert heard() == []
    send(one, wakes)
    assert heard() == [""]


def test_a_slot_and_a_run_that_come_at_once_wake_the_workers(connection, heard):
    (one, other), db = crew(connection, 2, slots=1), connection()
    admit(db, ["t"])
    running, wakes = commit(one)
    heard()
    send(one, wakes)
    assert heard() == []  # nothing is left to claim
    with one.db.transaction():
        _, wakes = commit(one, end=running, room=0)
        later = admit(db, ["t"])
        assert other.claim() == []
        heard()
    send(one, wakes)
    assert (heard(), other.claim()) == ([""], later)


def admit_then_wake(db, collecting):
    run = as_text([{"run_id": "r", "agent": "a", "lane": "k", "seq": 0, "state": "held", "at": 0}])
    return scalar(db, SQL["admit_then_wake"], ("[]", "r", "{}", run, None, None, None, collecting))


def test_events_for_a_run_that_has_ended_are_left_to_the_intake(connection, heard):
    db = connection()
    assert admit_then_wake(db, collecting=["r", "ended"]) is None
    assert (heard(), scalar(db, "select count(*) from journal")) == ([], 0)


def test_the_intake_wakes_the_workers_from_a_transaction_of_its_own(connection, heard):
    db = connection()
    db.execute(
        """
        create table woken (same_transaction boolean);
        create function pg_notify(channel text, reason text) returns void language sql as $$
            insert into woken select pg_current_xact_id_if_assigned() is not null;
            select pg_catalog.pg_notify(channel, reason)
        $$;
        select set_config('search_path', current_schema() || ', pg_catalog', false)
        """
    )
    assert admit_then_wake(db, collecting=["r"])
    assert (heard(), db.execute("select * from woken").fetchall()) == ([""], [(False,)])
