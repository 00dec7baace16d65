"""A server that stops taking writes, while the connections to it stay open."""

import asyncio
import json
import subprocess
import urllib.request

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from structlog.testing import capture_logs
from support.postgres import own_postgres
from support.system import LONG_LEASE
from support.waiting import wait_until
from support.world import World

from keylane.local.programs import find_postgres
from keylane.store.database import connect, scalar
from keylane.store.migrate import migrate
from keylane.store.pool import Pool


def test_the_pool_drops_a_connection_that_has_become_read_only(url, at):
    migrate(settings := at(url))

    async def write_after_the_change():
        pool = Pool(settings)
        try:
            await pool.query("now")
            await pool._idle[0].execute("set default_transaction_read_only = on")
            await asyncio.wait_for(pool.query("start_draining", worker=1), 15)
        finally:
            await pool.close()

    with capture_logs() as logs:
        asyncio.run(write_after_the_change())
    assert ["read-only" in line["cause"] for line in logs] == [True]


def copy_as_standby(primary, standby, major):
    standby.start()  # which makes its folders, for its account
    standby.stop()
    data = standby.folder / "server/data"
    owner = data.stat()
    data.rename(data.with_name("unused"))
    backup = [find_postgres(major, None) / "pg_basebackup", "--no-sync", "--checkpoint=fast"]
    subprocess.run([*backup, "--write-recovery-conf", "-d", primary.url, "-D", data], check=True)
    subprocess.run(["chown", "-R", f"{owner.st_uid}:{owner.st_gid}", data], check=True)
    (standby.folder / "password").write_text((primary.folder / "password").read_text())
    standby.start()


@pytest.fixture
def pair(tmp_path):
    """Connections to a primary and its standby, and an address that names both."""
    standby = own_postgres(tmp_path / "standby", fsync="off")
    with (
        own_postgres(tmp_path / "primary", fsync="off") as primary,
        psycopg.connect(primary.url, autocommit=True) as old,
    ):
        try:
            copy_as_standby(primary, standby, old.info.server_version // 10000)
            hosts = {"host": "127.0.0.1,127.0.0.1", "port": f"{primary.port},{standby.port}"}
            with psycopg.connect(standby.url, autocommit=True) as new:
                yield old, new, make_conninfo(primary.url, **hosts)
        finally:
            standby.stop()


def make_read_only(db, value):
    db.execute(f"alter system set default_transaction_read_only = {value}")
    db.execute("select pg_reload_conf()")


def post(world, node, path):
    headers = {"Authorization": f"Bearer {world.token}"}
    request = urllib.request.Request(f"{node.url}/api/v1{path}", method="POST", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


@pytest.mark.outage
def test_every_connection_of_a_node_follows_a_switchover(services, pair, at, tmp_path):
    old, new, both = pair
    with World(services._replace(database=both), tmp_path, LONG_LEASE) as world:
        world.agent("job", "plain")
        node = world.start()
        world.send("job").judged("unverified")
        post(world, node, "/agents/job/pause")  # so that the API has a connection too
        held = world.send("job")
        wait_until(lambda: scalar(old, f"select 1 from keylane_{world.environment}.live"))

        make_read_only(old, "on")
        wait_until(lambda: node.get("/readyz")[0] == 503, what="not being ready")
        wait_until(lambda: "read-only" in node.log, what="the cause in the log")
        written = scalar(old, "select pg_current_wal_lsn()")
        wait_until(lambda: scalar(new, "select pg_last_wal_replay_lsn() >= %s", [written]))
        with connect(at(new.info.dsn, world.environment, password=new.info.password)) as db:
            assert scalar(db, "select count(*) from runs") == 2  # a command may read a standby
        new.execute("select pg_promote()")

        node.wait_ready()
        post(world, node, "/agents/job/resume")
        for sent in (held, world.send("job")):
            assert sent.result()["status"] == "completed"
            assert len(sent.log()) == 1
        left = "select count(*) from pg_stat_activity where application_name like 'keylane%'"
        wait_until(lambda: scalar(old, left) == 0, what="the old primary to be left")
        make_read_only(old, "off")  # for cleaning up
