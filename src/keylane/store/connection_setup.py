"""What a new connection sets and checks, so that no default and no pooler changes Keylane's SQL.

It is all done with statements, because a pooler refuses or drops the `options` parameter.
"""

import threading
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import sql

from keylane.errors import UsageError

_FIXED = {
    # A statement that has waited for the scheduling lock must see what the holder committed.
    "default_transaction_isolation": "read committed",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "transform_null_equals": "off",
    "exit_on_error": "off",
    "plpgsql.extra_errors": "none",
    "datestyle": "ISO",
    "intervalstyle": "postgres",
    "timezone": "UTC",
    "extra_float_digits": "1",
    "client_min_messages": "warning",
    # The hot functions turn every other kind of plan off.
    "enable_indexscan": "on",
    "enable_nestloop": "on",
    "jit": "off",
}
# A commit that always took longer than one of these would be sent again for ever.
_TIMEOUTS = ("statement_timeout", "lock_timeout", "idle_session_timeout", "transaction_timeout")

# Of the other values, each waits at least for the server's own disk.
_DURABLE = sql.SQL(
    "select set_config('synchronous_commit', "
    "replace(current_setting('synchronous_commit'), 'off', 'on'), false)"
)
# Its own round trip shows that the settings last from one statement to the next.
CHECK = b"select current_setting('search_path'), current_setting('transaction_read_only')::bool"

_probing = threading.Lock()
_probed: set[str] = set()


def statements(schema: str, idle_ms: int, own_options: str, server_version: int) -> sql.Composed:
    """A timeout that the URL's own `options` set is meant for Keylane, and stays."""
    values = {name: "0" for name in _TIMEOUTS if name not in own_options.replace("-", "_")}
    if server_version < 170000:
        values.pop("transaction_timeout", None)
    values |= _FIXED | {"idle_in_transaction_session_timeout": str(idle_ms), "search_path": schema}
    sets = [
        sql.SQL("set {} = {}").format(sql.Identifier(*name.split(".")), value)
        for name, value in values.items()
    ]
    return sql.SQL("; ").join([*sets, _DURABLE])


def require_schema(search_path: str, schema: str) -> None:
    if search_path.strip('"') != schema:
        raise UsageError(
            f"A new connection did not keep its search_path: it is {search_path}, not {schema}. "
            "Connect straight to PostgreSQL, or through a pooler in session mode."
        )


def require_own_session(
    db: psycopg.Connection[Any], address: str, connect: Callable[[], psycopg.Connection[Any]]
) -> None:
    """Refuse a pooler that shares sessions, before anything is set in one that others will get.

    A pooler is probed once in a process, because that takes a second connection.
    """
    with _probing:
        if address in _probed:
            return
        if _backend(db) != db.info.backend_pid:  # a pooler makes up the id that it announces
            with connect() as other:
                _require_separate(db, other)
        _probed.add(address)


def _require_separate(one: psycopg.Connection[Any], other: psycopg.Connection[Any]) -> None:
    """A shared pool hands out its latest session, which both then see, or takes them in turn."""
    seen = {(db is one, _backend(db)) for db in (one, one, other, other) * 3}
    if len(seen) != 2 or len({backend for _, backend in seen}) != 2:
        raise UsageError(
            "KEYLANE_DATABASE_URL leads to a pooler in transaction mode or statement mode, where "
            "clients share sessions. Keylane needs its own, for LISTEN, locks and its schema. In "
            "PgBouncer set pool_mode=session for its database or user, or connect straight to "
            "PostgreSQL."
        )


def _backend(db: psycopg.Connection[Any]) -> int:
    [(pid,)] = db.execute("select pg_backend_pid()", prepare=False)
    return int(pid)
