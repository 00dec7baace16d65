"""The indexes of large tables, which are built while the work goes on."""

import psycopg
import pytest
from support.postgres import install_migrations
from support.waiting import wait_until

from keylane.store import indexes
from keylane.store.database import connect, scalar
from keylane.store.indexes import INDEXES, IndexBuilder, missing
from keylane.store.migrate import migrate

BUILDING = "select count(*) from pg_stat_progress_create_index where datname = current_database()"


def test_small_tables_get_theirs_with_the_migration(settings):
    migrate(settings)

    with connect(settings) as db:
        assert INDEXES and missing(db) == []


def test_large_tables_get_theirs_later_even_after_a_build_that_was_cut_off(settings, monkeypatch):
    install_migrations(settings, 7)
    monkeypatch.setattr(indexes, "SMALL_TABLE_BYTES", -1)
    migrate(settings)
    first, (table, rest) = next(iter(INDEXES.items()))
    with connect(settings) as db, connect(settings) as slow:
        with slow.transaction():
            slow.execute(f"lock {table} in row exclusive mode")
            db.execute("set lock_timeout = 50")
            with pytest.raises(psycopg.errors.LockNotAvailable):
                db.execute(f"create index concurrently {first} on {table} {rest}")
            assert scalar(db, f"select to_regclass('{first}')") and missing(db) == list(INDEXES)
        with slow.transaction():
            slow.execute("lock journal in row exclusive mode")
            IndexBuilder(settings).look(db)
            wait_until(lambda: first not in missing(db) and scalar(db, BUILDING), what="a build")
            db.execute("insert into journal (run_id, body) values ('a', '{}')")  # or it times out

        wait_until(lambda: not missing(db), what="the indexes")
