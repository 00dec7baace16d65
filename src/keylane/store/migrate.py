"""Brings an environment's schema up to date. Any number of processes may do so at once.

`migrations/` changes the tables, each script once. `functions/` holds today's routines, which
replace the installed ones. The `migrations` table records both: a script under its number, and a
revision of the functions under its negative. A node refuses only a higher number than it knows,
so newer functions lock no node out.
"""

import time
from importlib.resources import files

import structlog
from psycopg import ClientCursor, errors, sql

from keylane.errors import UsageError
from keylane.settings import Settings
from keylane.store import indexes
from keylane.store.database import Database, connect, scalar, schema_name
from keylane.store.sql import SQL, files_in

FUNCTIONS_REVISION = 9
RETRY_SECONDS = 2

log = structlog.get_logger()


def scripts(folder: str) -> dict[str, bytes]:
    """By file name, in the order in which they run."""
    paths = files_in(files("keylane.store") / folder)
    return dict(sorted((path.name, path.read_bytes()) for path in paths))


def migrations() -> dict[int, bytes]:
    return {int(name.partition("_")[0]): text for name, text in scripts("migrations").items()}


def migrate(settings: Settings) -> None:
    known = migrations()
    schema = {"schema": schema_name(settings)}
    with connect(settings) as db:
        while True:
            with db.transaction():
                version, revision = _installed(db, schema, max(known))
            pending = {number: script for number, script in known.items() if number > version}
            if not pending and revision >= FUNCTIONS_REVISION:
                return
            try:
                db.execute(_upgrade(db, schema, pending, revision), prepare=False)
            except errors.UniqueViolation as error:
                if error.diag.table_name != "migrations":  # or another process was quicker
                    raise
            except (errors.LockNotAvailable, errors.DeadlockDetected):
                log.warning("the migration waits for another transaction to let go of a table")
                time.sleep(RETRY_SECONDS)


def _installed(db: Database, schema: dict[str, str], latest: int) -> tuple[int, int]:
    """The version of the tables, and the revision of the functions."""
    if (encoding := db.info.parameter_status("server_encoding")) != "UTF8":
        raise UsageError(f"The database's encoding is {encoding}. Keylane needs a UTF8 one.")
    db.execute(SQL["lock_migrations"], schema)
    # Asking first lets a user without the CREATE privilege use a schema that was made for it.
    if not scalar(db, SQL["schema_exists"], schema):
        db.execute(sql.SQL("create schema {}").format(sql.Identifier(schema["schema"])))
    db.execute(SQL["create_migrations"])
    [(version, revision)] = db.execute(SQL["schema_version"])
    if not version and (elsewhere := scalar(db, SQL["misplaced_tables"])):
        raise UsageError(
            f"Keylane's tables are in the schema {elsewhere}, not in {schema['schema']}. An "
            "earlier release made them there, behind a pooler that ignored `options`. Stop "
            'every node and move them: see "Tables in public" in docs/postgresql.md.'
        )
    if version > latest:
        raise UsageError(
            f"The database has schema version {version}, and this Keylane knows only "
            f"{latest}. Upgrade Keylane."
        )
    return version, revision


def _upgrade(
    db: Database, schema: dict[str, str], pending: dict[int, bytes], revision: int
) -> bytes:
    """One message and one transaction, so that its locks never wait for this process."""
    bind = ClientCursor(db).mogrify
    # Skipped revisions are recorded too. A slower node that brings one of them then meets its row,
    # and does not put older functions back.
    rows = [*pending, *(-each for each in range(revision + 1, FUNCTIONS_REVISION + 1))]
    statements = [
        bind(SQL["lock_migrations"], schema).encode(),
        bind(SQL["record_migrations"], {"versions": rows}).encode(),
        SQL["make_way_for_migrations"],
        *pending.values(),
        *(scripts("functions").values() if revision <= FUNCTIONS_REVISION else ()),
        indexes.for_small_tables(),
    ]
    return b"\n;\n".join(statements)
