"""Connections to one environment's schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.settings import Settings

Database = psycopg.Connection[Any]

# What a lost or refused connection, a shutdown or a timeout raises. These are waited out.
OUTAGE = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
)

# Without these a connection that is cut silently would hang for the kernel's quarter of an hour.
_DEFAULTS: dict[str, str | int] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15000,
    "application_name": "keylane",
}


def schema_name(settings: Settings) -> str:
    return f"keylane_{settings.environment}"


def conninfo(settings: Settings, **overrides: str) -> str:
    try:
        given = conninfo_to_dict(settings.database())
    except psycopg.ProgrammingError:
        # The parser's own message would quote the URL, password included.
        raise UsageError(
            "KEYLANE_DATABASE_URL is not a PostgreSQL URL. "
            "Write it as postgresql://user:password@host:5432/database."
        ) from None
    idle_ms = int(max(settings.lease_seconds, 5) * 1000)
    options = (
        f'{given.get("options", "")} -c search_path="{schema_name(settings)}" -c jit=off '
        f"-c idle_in_transaction_session_timeout={idle_ms}"
    )
    fixed = {"options": options, "client_encoding": "UTF8"}
    return make_conninfo("", **{**_DEFAULTS, **given, **fixed, **overrides})


def open_connection(settings: Settings) -> Database:
    """A connection in autocommit. It raises the driver's errors: see OUTAGE."""
    return psycopg.connect(conninfo(settings), autocommit=True)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def explained(settings: Settings) -> Iterator[None]:
    """Turn the driver's errors that a user can act on into messages."""
    try:
        yield
    except OUTAGE as error:
        raise Unreachable(
            f"PostgreSQL is not available: {first_line(error)}. Check KEYLANE_DATABASE_URL."
        ) from None
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedFunction):
        raise KeylaneError(
            f"The database is not set up for the environment '{settings.environment}'. Start "
            "`keylane run` or `keylane dev` once, or check KEYLANE_ENVIRONMENT."
        ) from None
    except psycopg.errors.InsufficientPrivilege as error:
        raise KeylaneError(
            f"PostgreSQL refused: {first_line(error)}. "
            f"Keylane's user must own the schema {schema_name(settings)}."
        ) from None


@contextmanager
def connect(settings: Settings) -> Iterator[Database]:
    """A connection for one command."""
    with explained(settings), open_connection(settings) as db:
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
