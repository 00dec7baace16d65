"""Migrations and the group commit, against PostgreSQL."""

import asyncio
import subprocess
import sys

import pytest
from support.nodes import environ

from keylane.errors import UsageError
from keylane.store.changes import Change, Move
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate, migrations
from keylane.store.sql import SQL
from keylane.store.writer import Fenced, NotStored, Writer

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
        assert scalar(db, "select array_agg(version order by version) from migrations") == [
            *migrations()
        ]


def test_a_newer_schema_is_refused(settings):
    migrate(settings)
    with connect(settings) as db:
        db.execute("insert into migrations values (9999, now())")
    with pytest.raises(UsageError, match="Upgrade Keylane"):
        migrate(settings)


@pytest.fixture
def db(settings):
    """With one worker, whose id is 1."""
    migrate(settings)
    with connect(settings) as db:
        worker = {"deployment": "d", "agents": "[]", "name": "test", "lease": 10**9}
        db.execute(SQL["introduce_deployment"], worker)
        db.execute(SQL["register_worker"], worker)
        yield db


def write(settings, changes):
    async def commit():
        writer = Writer(settings, 1, lambda: 0, lambda claims: None)
        stored = asyncio.gather(*map(writer.submit, changes), return_exceptions=True)
        writing = asyncio.create_task(writer.run())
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
