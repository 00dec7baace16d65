"""Brings an environment's schema up to date. Any number of processes may do so at once."""

from importlib.resources import files

from psycopg import sql

from keylane.errors import UsageError
from keylane.settings import Settings
from keylane.store.database import connect, scalar, schema_name
from keylane.store.sql import SQL


def migrations() -> dict[int, bytes]:
    paths = sorted((files("keylane.store") / "migrations").iterdir(), key=lambda path: path.name)
    return {int(path.name.partition("_")[0]): path.read_bytes() for path in paths}


def migrate(settings: Settings) -> None:
    known = migrations()
    schema = {"schema": schema_name(settings)}
    with connect(settings) as db, db.transaction():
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
        for version, script in known.items():
            if version > current:
                db.execute(script)
                db.execute(SQL["record_migration"], {"version": version})
