"""A publication of all tables refuses any update to a table whose rows have no identity."""

import psycopg
import pytest
from support.postgres import install_migrations
from support.services import Services
from support.waiting import wait_until
from support.world import World

from keylane.local.postgres import Postgres
from keylane.store.database import connect
from keylane.store.migrate import migrate

WITHOUT_IDENTITY = """
    select relname from pg_class c
    where relnamespace = current_schema()::regnamespace and relkind in ('r', 'p')
        and relreplident <> 'f' and not exists (
            select from pg_index
            where indrelid = c.oid and (indisreplident or (indisprimary and relreplident = 'd'))
        )
"""


def test_every_table_has_a_replica_identity(settings):
    migrate(settings)
    with connect(settings) as db:
        assert db.execute(WITHOUT_IDENTITY).fetchall() == []


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("published"), parameters={"wal_level": "logical"}) as own:
        with psycopg.connect(own.url, autocommit=True) as db:
            db.execute("create publication everything for all tables")
        yield own.url


def test_a_released_schema_is_upgraded_and_used_under_a_publication(services, published, tmp_path):
    with World(Services(services.kafka, published), tmp_path) as world:
        install_migrations(world.settings, 7)
        world.db.execute("select pg_create_logical_replication_slot('reader', 'pgoutput')")
        world.agent("plain", "plain")
        world.start()
        sent = world.send("plain")
        assert sent.result()["status"] == "completed"
        wait_until(lambda: world.db.execute("select from verdicts").rowcount, "its verdict's copy")
        changes = world.db.execute(
            "select data from pg_logical_slot_get_binary_changes("
            "'reader', null, null, 'proto_version', '1', 'publication_names', 'everything')"
        )
        assert any(sent.run_id.encode() in data for (data,) in changes)
