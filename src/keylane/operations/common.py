"""What the operations share: reading a run, changing it, and showing values."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import msgspec
from psycopg.rows import namedtuple_row

from keylane.clock import to_datetime
from keylane.errors import Conflict, NotFound, UsageError
from keylane.journal.changes import Change
from keylane.journal.entries import Row, decode_journal
from keylane.journal.record import Record, SalvagedRecord
from keylane.messages.dispatch import Admit
from keylane.store.arguments import parameters
from keylane.store.database import Database, scalar
from keylane.store.sql import SQL

Report = dict[str, Any]
MAX_TRIES = 20

P = ParamSpec("P")
T = TypeVar("T")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Found(NamedTuple):
    run_id: str
    place: Any  # its status, state, owner, quarantine, retried_as and behind
    rows: list[Row]
    record: Record


def rows_of(db: Database, query: str, **arguments: object) -> list[Any]:
    """Never prepared: which filters are set decides the plan."""
    for name, value in arguments.items():
        if isinstance(value, str) and _NOT_TEXT.search(value):
            raise UsageError(f"The {name} holds a NUL or a character that is not valid Unicode.")
    with db.cursor(row_factory=namedtuple_row) as cursor:
        cursor.execute(SQL[query], arguments, prepare=False)
        return cursor.fetchall() if cursor.description else []


def resolve_ids(db: Database, ids: list[str]) -> dict[str, str]:
    """The run that each id stands for: itself, or the first run of a duplicate event."""
    return dict(rows_of(db, "resolve_ids", ids=[id for id in ids if id.isprintable()]))


def journal_rows(run_id: str, bodies: Iterable[str]) -> list[Row]:
    try:
        return decode_journal(bodies)
    except msgspec.DecodeError as error:
        raise Conflict(
            f"The record of run {run_id} cannot be read: {error}. "
            "If a newer Keylane wrote it, use that one."
        ) from None


def find(db: Database, run_id: str) -> Found:
    real = resolve_ids(db, [run_id]).get(run_id)
    places = rows_of(db, "read_run", run_id=real) if real else []
    rows = journal_rows(run_id, (row.body for row in rows_of(db, "read_journal", run_id=real)))
    if not (real and places and rows):
        raise no_such_run(run_id)
    if not isinstance(rows[0], Admit):
        raise Conflict(f"The record of run {run_id} cannot be read: it has lost its event.")
    return Found(real, places[0], rows, SalvagedRecord(rows))


def no_such_run(run_id: str) -> NotFound:
    return NotFound(f"No run has the id {run_id}. See `keylane runs list`.")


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
    db.execute(SQL["apply_changes"], parameters([change]))


def moment(at: int | None) -> datetime | None:
    return None if at is None else to_datetime(at)


def from_text(text: str | None) -> Any:
    return None if text is None else msgspec.json.decode(text)
