"""Migrations, the pool and the group commit, against PostgreSQL."""

import asyncio
import itertools
import subprocess
import sys

import pytest
from support.nodes import environ

from keylane.errors import UsageError
from keylane.journal.changes import Change, End, Move
from keylane.store.arguments import commit_arguments
from keylane.store.database import connect, scalar
from keylane.store.migrate import FUNCTIONS_REVISION, migrate, migrations
from keylane.store.pool import Pool
from keylane.store.sql import SQL
from keylane.worker.writer import Fenced, NotStored, Writer

MIGRATE = """
import sys
from keylane.settings import load_settings
from keylane.store.migrate import migrate
print(flush=True)
sys.stdin.read()
migrate(load_settings())
"""


def test_processes_that_start_together_migrate_once(settings):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command, variables = [sys.executable, "-c", MIGRATE], environ(settings.variables)
    processes = [subprocess.Popen(command, env=variables, **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait(60) for process in processes] == [0] * 4
    with connect(settings) as db:
        recorded = scalar(db, "select array_agg(version order by version) from migrations")
    assert recorded == [*range(-FUNCTIONS_REVISION, 0), *migrations()]


def test_a_newer_schema_is_refused(settings):
    migrate(settings)
    with connect(settings) as db:
        db.execute("insert into migrations values (9999, now())")
    with pytest.raises(UsageError, match="Upgrade Keylane"):
        migrate(settings)


def test_a_query_that_is_cancelled_as_its_pool_closes_ends(settings):
    async def stop_as_a_worker_does():
        pool = Pool(settings)
        query = asyncio.create_task(pool.query("now"))
        await asyncio.sleep(0)  # it now waits for the pool's first connection
        await pool.close()
        query.cancel()
        await asyncio.wait([query], timeout=10)
        return query.cancelled()

    assert asyncio.run(stop_as_a_worker_does())


@pytest.fixture
def db(settings):
    """With one worker, whose id is 1."""
    migrate(settings)
    with connect(settings) as db:
        worker = {"deployment": "d", "agents": "[]", "name": "test", "lease": 10**9}
        db.execute(SQL["introduce_deployment"], worker)
        db.execute(SQL["register_worker"], worker)
        yield db


def write(settings, changes, room=0):
    async def commit():
        writer = Writer(settings, 1)
        stored = asyncio.gather(*map(writer.submit, changes), return_exceptions=True)
        writing = asyncio.create_task(writer.run(lambda: room, lambda claims: None))
        await asyncio.wait([stored, writing], return_when=asyncio.FIRST_COMPLETED)
        return writing.result() if writing.done() else stored.result()

    return asyncio.run(commit())


def journalled(db):
    return [run_id for (run_id,) in db.execute("select run_id from journal order by n")]


def test_one_bad_change_fails_only_its_own_run(settings, db):
    changes = [Change(name, b"{}") for name in "abcdec"]
    changes[2].move = Move("c", "waiting", due=2**70)
    outcomes = write(settings, changes)
    assert [type(each) is NotStored for each in outcomes] == [
        False,
        False,
        True,
        False,
        False,
        True,
    ]
    assert journalled(db) == list("abde")


def test_a_batch_that_is_sent_again_is_stored_once(settings, db):
    for _ in range(2):  # each writer numbers its first batch 1
        assert write(settings, [Change("a", b"{}")]) == [None]
    assert journalled(db) == ["a"]


def test_a_worker_that_was_taken_over_stores_nothing(settings, db):
    db.execute(SQL["release_worker"], {"worker": 1})
    with pytest.raises(Fenced):
        write(settings, [Change("a", b"{}")])
    assert journalled(db) == []


@pytest.mark.parametrize(
    ("obstacle", "room"),
    [
        (None, 1),
        (None, 0),
        ("insert into paused_agents values ('a', 'ana', 0)", 1),
        ("insert into journal (run_id, body) values ('next', 'a note')", 1),
        ("update live set state = 'held' where run_id = 'next'", 1),
        ("update live set quarantine = '[]' where run_id = 'next'", 1),
        ("delete from live where run_id = 'next'", 1),
    ],
)
def test_a_successors_attempt_is_stored_only_with_its_claim(settings, db, obstacle, room):
    db.execute(
        "insert into deployed_agents values ('d', 'a', 1, '{}');"
        "insert into live (run_id, agent, lane, seq, state, created_at, owner) values "
        "('first', 'a', 'k', 0, 'running', 0, 1), ('next', 'a', 'k', 1, 'queued', 0, null);"
        "insert into journal (run_id, body) values ('next', 'its admission');" + (obstacle or "")
    )
    attempt = Change("next", b"its attempt", [("health", b"key", b"receipt")])
    ending = Change("first", move=End("first", "completed", 1), successor=attempt)
    for _ in range(2):  # as if the first answer was lost
        assert write(settings, [ending], room) == [None]
    stored = int(room and not obstacle)
    assert scalar(db, "select count(*) from journal where body = 'its attempt'") == stored
    assert scalar(db, "select count(*) from outbox") == stored


def add_runs(db, count, state, started_at=None):
    db.execute(
        "insert into live (run_id, agent, lane, seq, state, created_at, started_at, due, "
        "deployment) select id, 'a', id, 0, %s, 0, %s, now_us() + 1e10, 'd' "
        "from (select md5(random()::text) as id from generate_series(1, %s)) ids",
        (state, started_at, count),
    )


def test_a_claim_reads_no_more_under_a_large_backlog(db):
    db.execute("insert into deployed_agents values ('d', 'a', 1000, '{}')")
    numbers = itertools.count(1)

    def pages_read():
        add_runs(db, 1, "ready", started_at=1)
        claim = f"commit_batch(1, {next(numbers)}, 3, true{', null' * 10})"
        [plan] = scalar(db, f"explain (analyze, buffers, format json) select * from {claim}")
        assert plan["Plan"]["Actual Rows"] == 1 + 3
        return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]

    add_runs(db, 50, "ready")
    small = min(pages_read() for _ in range(5))  # planning also reads the catalogue
    add_runs(db, 30_000, "ready")
    add_runs(db, 30_000, "waiting", started_at=1)
    assert min(pages_read() for _ in range(5)) < 3 * small


def test_a_key_is_passed_on_without_reading_the_runs_that_a_long_transaction_keeps(settings, db):
    db.execute(
        "insert into deployed_agents values ('d', 'a', 1, '{}');"
        "insert into live (run_id, agent, lane, seq, state, created_at, due) "
        "select n, 'a', 'k', n, 'queued', 0, 0 from generate_series(1, 300) n;"
        "select promote('{k}')"
    )
    read = "select pg_stat_get_xact_tuples_returned('live_by_lane'::regclass)"

    def end_and_claim(number):
        ending = Change(str(number), move=End(str(number), "completed", 1))
        arguments = 1, number + 1, 1, True, *commit_arguments([ending])
        _, (claimed, *_) = db.execute(SQL["commit_batch"], arguments)
        assert claimed == str(number + 1)

    with connect(settings) as foreign:
        foreign.execute("set idle_in_transaction_session_timeout = 0")
        foreign.execute("begin isolation level repeatable read; select 1")
        for number in range(200):
            end_and_claim(number)
        with db.transaction():
            before = scalar(db, read)
            end_and_claim(200)
            assert scalar(db, read) - before < 20
