"""A PostgreSQL and a PgBouncer of a test's own."""

import os
import pwd
import shutil
import signal
import socket
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from keylane.local.ports import LOOPBACK, free_port
from keylane.local.postgres import UNPRIVILEGED_ACCOUNT, Postgres
from keylane.local.process import ChildProcess
from keylane.store.database import connect, schema_name
from keylane.store.migrate import migrations
from keylane.store.sql import SQL
from support.waiting import wait_until


def install_migrations(settings, last):
    """The schema as a node left it that knew these migrations, and had no `functions/`."""
    with connect(settings) as db:
        db.execute(f"create schema {schema_name(settings)}")
        db.execute(SQL["create_migrations"])
        for version in range(1, last + 1):
            db.execute(migrations()[version])
            db.execute(SQL["record_migrations"], {"versions": [version]})


def own_postgres(folder, **parameters):
    """Of the major version that KEYLANE_TEST_POSTGRES names, if it is set."""
    major = os.environ.get("KEYLANE_TEST_POSTGRES")
    return Postgres(folder, parameters=parameters, major=int(major) if major else None)


@contextmanager
def pgbouncer(url, mode="session", **options):
    """The address of a PgBouncer in front of `url`."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "These tests need PgBouncer. On Debian: apt-get install pgbouncer"
    server, port = conninfo_to_dict(url), free_port()
    with TemporaryDirectory() as name:
        folder = Path(name)
        options |= {
            "listen_addr": LOOPBACK,
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": folder / "users",
            "pool_mode": mode,
            "default_pool_size": 40,
        }
        (folder / "users").write_text(f'"{server["user"]}" "{server["password"]}"\n')
        (folder / "ini").write_text(
            f"[databases]\n{server['dbname']} = host={server['host']} port={server['port']}\n"
            "[pgbouncer]\n" + "".join(f"{key} = {value}\n" for key, value in options.items())
        )
        account = {}
        if os.geteuid() == 0:  # which PgBouncer refuses to be
            account = {"user": pwd.getpwnam(UNPRIVILEGED_ACCOUNT).pw_uid}
            for path in (folder, *folder.iterdir()):
                os.chown(path, account["user"], -1)
        child = ChildProcess([program, "--quiet", folder / "ini"], cwd="/", **account)
        try:
            wait_until(lambda: _listens(port), what="PgBouncer")
            yield make_conninfo(url, port=port)
        finally:
            child.end(signal.SIGKILL)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
