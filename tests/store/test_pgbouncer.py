import re
from pathlib import Path

import psycopg
import pytest
from support.postgres import pgbouncer
from support.system import LONG_LEASE
from support.world import World

from keylane.errors import UsageError
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate, migrations

MANUAL = Path(__file__).parents[2].joinpath("docs/postgresql.md").read_text()
IGNORING = {"ignore_startup_parameters": "options"}


def tables(db):
    query = """select schemaname, array_agg(tablename::text) from pg_tables
        where schemaname not in ('pg_catalog', 'information_schema') group by 1"""
    return dict(db.execute(query).fetchall())


@pytest.mark.parametrize("options", [{}, IGNORING])
def test_environments_stay_apart_in_session_mode(url, admin, at, options):
    with pgbouncer(url, **options) as pooled:
        for name in ("staging", "production-eu"):
            migrate(at(pooled, name))
            with connect(at(pooled, name)) as db:
                db.execute("insert into paused_agents values (%s, 'ana', 0)", [name])
                assert db.execute("select agent from paused_agents").fetchall() == [(name,)]
    assert tables(admin).keys() == {"keylane_staging", "keylane_production-eu"}


def test_a_node_works_in_session_mode(services, url, admin, tmp_path):
    with (
        pgbouncer(url, **IGNORING) as pooled,
        World(services._replace(database=pooled), tmp_path, LONG_LEASE) as world,
    ):
        world.agent("job", "plain")
        node = world.start()
        held = world.send("job", "gate").started()
        behind = world.send("job", key=held.key)
        behind.reaches("queued")
        held.open()
        assert [each.result()["status"] for each in (held, behind)] == ["completed"] * 2
        assert len(world.json("runs", "list")) == 2
        assert tables(admin).keys() == {f"keylane_{world.environment}"}
        assert node.stop() == 0


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize(("in_turn", "sessions"), [(0, 1), (0, 4), (1, 2), (1, 3), (1, 4)])
def test_shared_sessions_are_refused_and_left_as_they_were(url, admin, at, mode, in_turn, sessions):
    with pgbouncer(url, mode, server_round_robin=in_turn, **IGNORING) as pooled:
        others = [psycopg.connect(pooled, autocommit=True) for _ in range(sessions)]
        for other in others:  # at once, so that the pool grows to that many
            other.pgconn.send_query(b"select pg_sleep(0.1)")
        for other in others:
            list(iter(other.pgconn.get_result, None))
        with pytest.raises(UsageError, match=f"{mode} mode.*pool_mode=session"):
            migrate(at(pooled))
        for other in others:
            with other:
                assert "keylane" not in scalar(other, "show search_path")
    assert not tables(admin)


def test_tables_in_public_are_refused_until_they_are_moved_as_the_manual_says(url, admin, at):
    admin.execute("create schema keylane_default; create table orders (id integer)")
    admin.execute("create table migrations (version integer primary key, applied_at timestamptz)")
    for version in range(1, 8):  # what the first release did when its search_path was dropped
        admin.execute(migrations()[version])
        admin.execute("insert into migrations values (%s, now())", [version])
    admin.execute("insert into paused_agents values ('kept', 'ana', 0)")

    with pytest.raises(UsageError, match=r"in the schema public.*Tables in public"):
        migrate(at(url))
    assert tables(admin).keys() == {"public"}

    admin.execute(re.search(r"## Tables in public.*?```sql(.*?)```", MANUAL, re.DOTALL)[1])
    migrate(at(url))
    assert tables(admin)["public"] == ["orders"]
    assert not scalar(admin, "select 1 from pg_proc where pronamespace = 'public'::regnamespace")
    with connect(at(url)) as db:
        assert scalar(db, "select agent from paused_agents") == "kept"
