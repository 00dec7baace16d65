"""Running the named queries: reading their rows, and acting with no transaction left open."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import msgspec
from psycopg.rows import namedtuple_row

from keylane.clock import to_datetime
from keylane.errors import Conflict, UsageError
from keylane.journal.changes import Change
from keylane.store.arguments import change_arguments
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL

MAX_TRIES = 20

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def require_text(name: str, value: object) -> None:
    if isinstance(value, str) and _NOT_TEXT.search(value):
        raise UsageError(f"The {name} holds a NUL or a character that is not valid Unicode.")


def rows_of(db: Database, query: str, **arguments: object) -> list[Any]:
    """Never prepared: which filters are set decides the plan."""
    for name, value in arguments.items():
        require_text(name, value)
    with db.cursor(row_factory=namedtuple_row) as cursor:
        cursor.execute(SQL[query], arguments, prepare=False)
        return cursor.fetchall() if cursor.description else []


def structs_of(db: Database, kind: type[S], query: str, **arguments: object) -> list[S]:
    return [as_struct(kind, row) for row in rows_of(db, query, **arguments)]


def as_struct(kind: type[S], row: Any, **fields: object) -> S:
    """Each field that is not given comes from the column of its name."""
    for name, value in row._asdict().items():
        if name in ("definition", "detail"):  # a JSON object, whose members count as columns
            fields = (from_text(value) or {}) | fields
        elif name in ("key", "tenant", "error", "quarantine", "renamed"):
            fields.setdefault(name, from_text(value))
        elif name.endswith("_at") or name == "deadline":
            fields.setdefault(name, moment(value))
        else:
            fields.setdefault(name, value)
    return kind(**{name: fields[name] for name in kind.__struct_fields__ if name in fields})


class OutOfDate(Exception):
    """What a command had read was changed before it could act, so nothing was stored."""


def optimistic(command: Callable[P, T]) -> Callable[P, T]:
    """For a command that reads, decides, and then stores everything with one `act`.

    It starts over when that is `OutOfDate`. A transaction would keep its locks for as long as its
    client was suspended or cut off, and the scheduling lock stalls every claim.
    """

    @wraps(command)
    def repeat(*arguments: P.args, **options: P.kwargs) -> T:
        for _ in range(MAX_TRIES):
            try:
                return command(*arguments, **options)
            except OutOfDate:
                continue
        raise Conflict(
            "It kept changing while the command read it, so nothing was done. Try again."
        )

    return repeat


def act(db: Database, query: str, **arguments: object) -> None:
    """Send a statement that answers true, unless what was read for it is `OutOfDate`."""
    rows = rows_of(db, query, **arguments)
    if not (rows and rows[0][0]):
        raise OutOfDate


def now(db: Database) -> int:
    return int(scalar(db, SQL["now"]))


def apply(db: Database, change: Change) -> None:
    db.execute(SQL["apply_changes"], change_arguments([change]))


def moment(at: int | None) -> datetime | None:
    return None if at is None else to_datetime(at)


def from_text(text: str | None) -> Any:
    return None if text is None else msgspec.json.decode(text)
