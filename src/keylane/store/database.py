"""Connections to one environment's schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.settings import Settings
from keylane.store import connection_setup
from keylane.store.failures import login_refused, transient

Database = psycopg.Connection[Any]
AsyncDatabase = psycopg.AsyncConnection[Any]

# After one of these a service reports the cause, is not ready, and connects again. Code that can
# blame one run for an error asks `failures.transient` instead.
OUTAGE = (psycopg.OperationalError, psycopg.InterfaceError, psycopg.InternalError)

# Without these a connection that is cut silently would hang for the kernel's quarter of an hour.
_DEFAULTS: dict[str, str | int] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15000,
    "application_name": "keylane",
}


class DatabaseRefused(KeylaneError):
    """PostgreSQL answers, and waiting will not change its answer."""


def schema_name(settings: Settings) -> str:
    return f"keylane_{settings.environment}"


def _url_options(settings: Settings) -> dict[str, Any]:
    try:
        return conninfo_to_dict(settings.database())
    except psycopg.ProgrammingError:
        # The parser's own message would quote the URL, password included.
        raise UsageError(
            "KEYLANE_DATABASE_URL is not a PostgreSQL URL. "
            "Write it as postgresql://user:password@host:5432/database."
        ) from None


def conninfo(settings: Settings, **overrides: str) -> str:
    """Where to connect. A connection is of no use until it is set up, as those below are."""
    given = _url_options(settings)
    several = "," in f"{given.get('host')}{given.get('hostaddr')}"
    primary = {"target_session_attrs": "read-write"} if several else {}
    fixed = {"client_encoding": "UTF8"}
    return make_conninfo("", **{**_DEFAULTS, **primary, **given, **fixed, **overrides})


def _setup(settings: Settings, db: Database | AsyncDatabase) -> sql.Composed:
    idle_ms = int(max(settings.lease_seconds, 5) * 1000)
    options = _url_options(settings).get("options", "")
    return connection_setup.statements(
        schema_name(settings), idle_ms, options, db.info.server_version
    )


def _read_only() -> psycopg.Error:
    return psycopg.errors.ReadOnlySqlTransaction("the server is read-only")


def reported_read_only(db: Database) -> bool:
    """As of its last answer: the server announces a change of these without being asked."""
    names = "default_transaction_read_only", "in_hot_standby"
    return any(db.info.parameter_status(name) == "on" for name in names)


class _WritableConnection(Database):
    """A service that only polls would never notice that the writers have gone to a new primary."""

    watched = False

    def execute(self, *arguments: Any, **options: Any) -> psycopg.Cursor[Any]:
        if self.watched and reported_read_only(self):
            raise _read_only()
        return super().execute(*arguments, **options)


def open_connection(settings: Settings, *, writable: bool = True, **overrides: str) -> Database:
    """A connection in autocommit. It raises the driver's errors: see OUTAGE."""
    address = conninfo(settings, **overrides)
    connect = partial(_WritableConnection.connect, address, autocommit=True)
    db = connect()
    try:
        connection_setup.require_own_session(db, settings.database(), connect)
        db.execute(_setup(settings, db))
        [(search_path, read_only)] = db.execute(connection_setup.CHECK)
        connection_setup.require_schema(search_path, schema_name(settings))
        if writable and read_only:
            raise _read_only()
    except BaseException:
        db.close()
        raise
    # A pooler may repeat what an earlier server announced.
    db.watched = writable and not reported_read_only(db)
    return db


async def set_up(settings: Settings, db: AsyncDatabase) -> None:
    """For a worker's connections. Its registration has already probed for a pooler."""
    try:
        await db.execute(_setup(settings, db), prepare=False)
        cursor = await db.execute(connection_setup.CHECK, prepare=False)
        [(search_path, read_only)] = await cursor.fetchall()
        connection_setup.require_schema(search_path, schema_name(settings))
        if read_only:
            raise _read_only()
    except BaseException:
        await db.close()
        raise


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def explained(settings: Settings) -> Iterator[None]:
    """Turn the driver's errors that a user can act on into messages."""
    try:
        yield
    except OUTAGE as error:
        if not transient(error):
            raise DatabaseRefused(f"PostgreSQL refused: {first_line(error)}.") from None
        if login_refused(error, conninfo(settings)):
            raise DatabaseRefused(
                f"Cannot log in to PostgreSQL: {first_line(error)}. Check KEYLANE_DATABASE_URL."
            ) from None
        raise Unreachable(
            f"PostgreSQL is not available: {first_line(error)}. Check KEYLANE_DATABASE_URL."
        ) from None
    except (
        psycopg.errors.UndefinedTable,
        psycopg.errors.UndefinedColumn,
        psycopg.errors.UndefinedFunction,
    ):
        raise KeylaneError(
            f"The database is not set up for the environment '{settings.environment}', or not for "
            "this version. Start `keylane run` or `keylane dev` once, or check KEYLANE_ENVIRONMENT."
        ) from None
    except (psycopg.errors.InsufficientPrivilege, psycopg.errors.InvalidSchemaName) as error:
        raise KeylaneError(
            f"PostgreSQL refused: {first_line(error)}. "
            f"Keylane's user must own the schema {schema_name(settings)}."
        ) from None


@contextmanager
def connect(settings: Settings) -> Iterator[Database]:
    """A connection for one command."""
    with explained(settings), open_connection(settings, writable=False) as db:
        yield db


def scalar(db: Database, query: bytes, parameters: Any = None) -> Any:
    """The first column of the first row, or None if there is no row."""
    row = db.execute(query, parameters).fetchone()
    return row[0] if row else None


def listen(db: Database, settings: Settings) -> None:
    """Have this connection told of each `wake_workers`."""
    db.execute(sql.SQL("listen {}").format(sql.Identifier(schema_name(settings))))


def vacuum(db: Database, table: str) -> None:
    statement = sql.SQL("vacuum (skip_locked, truncate false, index_cleanup on) {}")
    db.execute(statement.format(sql.Identifier(table)))
