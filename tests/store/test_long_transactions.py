"""Another client's long transaction is measured and named."""

import time

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from structlog.testing import capture_logs
from support.services import Services
from support.waiting import wait_until
from support.world import World

from keylane.local.postgres import Postgres
from keylane.store.database import scalar
from keylane.store.long_transactions import LONG_SECONDS, REMINDER_SECONDS, LongTransactions

SNAPSHOT = "begin isolation level repeatable read; select 'a secret'"
WRITE = "begin; select pg_current_xact_id()"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    parameters = {"max_prepared_transactions": "1", "autovacuum": "off"}
    with Postgres(tmp_path_factory.mktemp("server"), parameters=parameters) as own:
        with psycopg.connect(own.url, autocommit=True) as db:
            db.execute("create role modest login password 'modest'")
            db.execute("create database other")
        yield own.url


def client(url, **options):
    return psycopg.connect(make_conninfo(url, **options), autocommit=True)


@pytest.mark.parametrize(
    ("database", "begin", "end", "named"),
    [
        ({}, SNAPSHOT, "rollback", "report"),
        ({"dbname": "other"}, WRITE, "rollback", "report"),
        ({}, f"{WRITE}; prepare transaction 'left'", "rollback prepared 'left'", "left"),
    ],
)
def test_it_is_logged_though_keylanes_role_has_no_privilege(url, database, begin, end, named):
    watch = LongTransactions()
    with (
        client(url, user="modest", password="modest") as db,
        client(url, application_name="report", **database) as foreign,
        capture_logs() as logs,
    ):
        assert watch.check(db, 0) == 0
        foreign.execute(begin)
        watch.check(db, 1)
        assert logs == []
        for now in (1 + LONG_SECONDS, 2 + LONG_SECONDS, 1 + LONG_SECONDS + REMINDER_SECONDS):
            assert watch.check(db, now) >= now - 1
        foreign.execute(end)
        assert watch.check(db, now) == 0
    assert [each.get("name") for each in logs] == [named, named, None]
    assert "secret" not in str(logs)


def test_what_holds_nothing_back_does_not_count(url):
    watch = LongTransactions()
    with (
        client(url, user="modest", password="modest") as db,
        client(url) as idle,
        client(url) as busy,
        client(url, dbname="other") as elsewhere,
    ):
        idle.execute("begin; select 1")
        elsewhere.execute(SNAPSHOT)
        for now in (0, 100, 200):
            busy.execute(SNAPSHOT)
            assert watch.check(db, now) == 0
            busy.execute("commit")


def test_a_node_exports_its_age_and_vacuums_only_once_it_has_ended(services, url, tmp_path):
    def age():
        return node.metrics().value("keylane_oldest_transaction_seconds")

    def vacuums():
        counted = "select vacuum_count from pg_stat_user_tables where relid = 'live'::regclass"
        return scalar(world.db, counted)

    with World(Services(services.kafka, url), tmp_path) as world, client(url) as foreign:
        world.agent("plain", "plain")
        node = world.start("worker")
        began = time.monotonic()
        foreign.execute(SNAPSHOT)
        with client(url, options=f"-c search_path=keylane_{world.environment}") as db:
            db.execute(
                "insert into live (run_id, agent, lane, seq, state, created_at) "
                "select n, 'a', n, 0, 'held', 0 from generate_series(1, 25000) n; delete from live"
            )
        wait_until(vacuums, "the first vacuum")
        for _ in range(2):
            seen = age()
            wait_until(lambda seen=seen: age() > seen, "another look")
        assert age() < time.monotonic() - began
        assert vacuums() == 1
        foreign.execute("rollback")
        wait_until(lambda: vacuums() == 2 and age() < 1, "the dead rows to be removed")
