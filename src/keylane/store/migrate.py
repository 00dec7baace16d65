"""Brings an environment's schema up to date. Any number of processes may do so at once."""

import time
from importlib.resources import files

import structlog
from psycopg import ClientCursor, errors, sql

from keylane.errors import UsageError
from keylane.settings import Settings
from keylane.store.database import Database, connect, scalar, schema_name
from keylane.store.sql import SQL

RETRY_SECONDS = 2

log = structlog.get_logger()


def migrations() -> dict[int, bytes]:
    paths = sorted((files("keylane.store") / "migrations").iterdir(), key=lambda path: path.name)
    return {int(path.name.partition("_")[0]): path.read_bytes() for path in paths}


def migrate(settings: Settings) -> None:
    known = migrations()
    schema = {"schema": schema_name(settings)}
    with connect(settings) as db:
        while True:
            with db.transaction():
                current = _current_version(db, schema, known)
            if current == max(known):
                return
            try:
                db.execute(_upgrade(db, schema, known, current), prepare=False)
            except errors.UniqueViolation as error:
                if error.diag.table_name != "migrations":  # or another process was quicker
                    raise
            except (errors.LockNotAvailable, errors.DeadlockDetected):
                log.warning("the migration waits for another transaction to let go of a table")
                time.sleep(RETRY_SECONDS)


def _current_version(db: Database, schema: dict[str, str], known: dict[int, bytes]) -> int:
    if (encoding := db.info.parameter_status("server_encoding")) != "UTF8":
        raise UsageError(f"The database's encoding is {encoding}. Keylane needs a UTF8 one.")
    db.execute(SQL["lock_migrations"], schema)
    # Asking first lets a user without the CREATE privilege use a schema that was made for it.
    if not scalar(db, SQL["schema_exists"], schema):
        db.execute(sql.SQL("create schema {}").format(sql.Identifier(schema["schema"])))
    db.execute(SQL["create_migrations"])
    current = scalar(db, SQL["schema_version"])
    if not current and (elsewhere := scalar(db, SQL["misplaced_tables"])):
        raise UsageError(
            f"Keylane's tables are in the schema {elsewhere}, not in {schema['schema']}. An "
            "earlier release made them there, behind a pooler that ignored `options`. Stop "
            'every node and move them: see "Tables in public" in docs/postgresql.md.'
        )
    if current > max(known):
        raise UsageError(
            f"The database has schema version {current}, and this Keylane knows only "
            f"{max(known)}. Upgrade Keylane."
        )
    return int(current)


def _upgrade(db: Database, schema: dict[str, str], known: dict[int, bytes], current: int) -> bytes:
    """One message and one transaction, so that its locks never wait for this process."""
    bind = ClientCursor(db).mogrify
    pending = {version: script for version, script in known.items() if version > current}
    statements = [
        bind(SQL["lock_migrations"], schema).encode(),
        *(bind(SQL["record_migration"], {"version": version}).encode() for version in pending),
        SQL["make_way_for_migrations"],
        *pending.values(),
    ]
    return b"\n;\n".join(statements)
