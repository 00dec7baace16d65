"""Whatever defaults a database or a role has, Keylane's connections behave the same."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.postgres import install_migrations
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World

from keylane.journal.changes import Change, End
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.sql import SQL
from keylane.worker.writer import Writer

ODD_DEFAULTS = {
    "default_transaction_isolation": "serializable",
    "synchronous_commit": "off",
    "statement_timeout": "200ms",
    "lock_timeout": "1ms",
    "idle_session_timeout": "200ms",
    "idle_in_transaction_session_timeout": "1ms",
    "search_path": "elsewhere",
    "datestyle": "German",
    "intervalstyle": "sql_standard",
    "timezone": "Pacific/Chatham",
    "client_encoding": "LATIN1",
    "bytea_output": "escape",
    "extra_float_digits": "-15",
    "standard_conforming_strings": "off",
    "array_nulls": "off",
    "transform_null_equals": "on",
    "quote_all_identifiers": "on",
    "exit_on_error": "on",
    "enable_indexscan": "off",
    "enable_nestloop": "off",
    "plpgsql.extra_errors": "all",
}


def set_defaults(admin, defaults):
    for name, value in defaults.items():
        admin.execute(f"alter database {admin.info.dbname} set {name} = '{value}'")


@pytest.fixture
def odd(admin):
    newer = {"transaction_timeout": "200ms"} if admin.info.server_version >= 170000 else {}
    set_defaults(admin, ODD_DEFAULTS | newer)


def test_a_connection_outlasts_timeouts_and_commits_durably(odd, url, at):
    with connect(at(url)) as db:
        db.execute("select pg_sleep(0.3)")
        assert scalar(db, "show synchronous_commit") == "on"
        assert scalar(db, "select to_timestamp(86400)").isoformat() == "1970-01-02T00:00:00+00:00"
        assert scalar(db, "select 1234.5::float") == 1234.5


def test_a_stronger_commit_and_the_urls_own_timeout_stay(url, admin, at):
    set_defaults(admin, {"synchronous_commit": "remote_apply"})
    with connect(at(url, options="-c statement_timeout=9s")) as db:
        assert scalar(db, "show synchronous_commit") == "remote_apply"
        assert scalar(db, "show statement_timeout") == "9s"


def test_a_node_works_under_odd_defaults(odd, services, url, tmp_path):
    with World(services._replace(database=url), tmp_path, LONG_LEASE) as world:
        world.agent("job", "plain")
        node = world.start()
        sent = [world.send("job", key=f"ключ\\{number % 3}") for number in range(60)]
        assert {result["status"] for result in world.results(60)} == {"completed"}
        assert sent[0].show()["key"] == "ключ\\0"
        assert node.stop() == 0
        assert "PostgreSQL" not in node.log


def add_run(db, run_id, seq, state, owner=None):
    db.execute(
        "insert into live (run_id, agent, lane, seq, state, created_at, owner) "
        "values (%s, 'a', 'k', %s, %s, 0, %s)",
        (run_id, seq, state, owner),
    )


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
def test_an_end_frees_the_run_that_was_admitted_while_it_waited(url, admin, at, isolation):
    set_defaults(admin, {"default_transaction_isolation": isolation})
    migrate(settings := at(url))

    async def end_first():
        writer = Writer(settings, 1)
        writing = asyncio.create_task(writer.run(lambda: 0, lambda claims: None))
        await writer.submit(Change("first", move=End("first", "completed", 1)))
        writing.cancel()

    with connect(settings) as db, ThreadPoolExecutor() as threads:
        worker = {"deployment": "d", "agents": "[]", "name": "test", "lease": 10**9}
        db.execute(SQL["introduce_deployment"], worker)
        db.execute(SQL["register_worker"], worker)
        add_run(db, "first", 0, "running", 1)
        with db.transaction():
            db.execute("select lock_scheduling()")
            ending = threads.submit(asyncio.run, end_first())
            wait_until(lambda: scalar(admin, "select true from pg_locks where not granted"))
            add_run(db, "next", 1, "queued")
        ending.result()
        assert db.execute("select run_id, state from live").fetchall() == [("next", "ready")]


def test_the_upgrade_frees_runs_that_the_first_release_left_queued(url, at):
    install_migrations(at(url), 7)
    with connect(at(url)) as db:
        add_run(db, "left", 1, "queued")
        add_run(db, "behind", 2, "queued")
        migrate(at(url))
        states = dict(db.execute("select run_id, state from live").fetchall())
    assert states == {"left": "ready", "behind": "queued"}
