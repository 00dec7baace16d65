"""Builds what `indexes.sql` defines, without holding up a commit."""

import re
import threading
import time
from importlib.resources import files

import psycopg
import structlog

from keylane.errors import KeylaneError
from keylane.settings import Settings
from keylane.store.database import Database, connect, first_line, scalar
from keylane.store.sql import SQL

SMALL_TABLE_BYTES = 16 * 2**20  # which takes a fraction of a second
RETRY_SECONDS = 300

_TEXT = (files("keylane.store") / "indexes.sql").read_text("utf-8")
# By name: the table, and the rest of the definition.
INDEXES: dict[str, tuple[str, str]] = {
    name: (table, rest)
    for name, table, rest in re.findall(r"(?ms)^create index (\w+) on (\w+) (.*?);$", _TEXT)
}

log = structlog.get_logger()


def for_small_tables() -> bytes:
    """A statement for a migration's transaction."""
    each = (
        f"if to_regclass('{name}') is null and pg_relation_size('{table}') <= {SMALL_TABLE_BYTES} "
        f"then create index {name} on {table} {rest}; end if;"
        for name, (table, rest) in INDEXES.items()
    )
    return f"do $indexes$ begin {' '.join(each)} end $indexes$".encode()


def missing(db: Database) -> list[str]:
    valid = scalar(db, SQL["valid_indexes"], {"names": list(INDEXES)})
    return [name for name in INDEXES if name not in valid]


class IndexBuilder:
    """On a thread and a connection of its own, for a build waits for every older transaction."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._thread: threading.Thread | None = None

    def look(self, db: Database) -> None:
        if not (self._thread and self._thread.is_alive()) and missing(db):
            self._thread = threading.Thread(target=self._build, name="indexes", daemon=True)
            self._thread.start()

    def _build(self) -> None:
        try:
            with connect(self._settings) as db:
                # The server goes on with the build of a process that has stopped.
                for name in missing(db) if scalar(db, SQL["try_index_lock"]) else ():
                    log.info("building an index; some lists are slow until then", index=name)
                    table, rest = INDEXES[name]
                    # A build that was cut off has left an invalid one.
                    db.execute(f"drop index concurrently if exists {name}".encode())
                    db.execute(f"create index concurrently {name} on {table} {rest}".encode())
                    log.info("built an index", index=name)
        except (KeylaneError, psycopg.Error) as error:
            log.warning("an index could not be built", cause=first_line(error))
            time.sleep(RETRY_SECONDS)
