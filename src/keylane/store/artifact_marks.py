"""Makes sure that every process of an environment uses the same artifact store.

A process that starts must find the latest mark that PostgreSQL names in its own store. It then
leaves a new one, so that a copy of the store, as in an image, does not pass for the store itself.
A mark is stored before PostgreSQL names it, so processes may start at once, or die at any point.
"""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import structlog

from keylane.artifacts.folder import StoreRefused
from keylane.artifacts.store import Artifacts
from keylane.errors import Unreachable, UsageError
from keylane.printable import printable
from keylane.settings import Settings
from keylane.store.database import Database, connect, scalar
from keylane.store.sql import SQL

KEPT_MARKS = 100  # a process may be looking for one that is no longer the latest

_WHAT_TO_DO = (
    "Set KEYLANE_ARTIFACTS to a folder or an s3:// URL that every worker and api shares. If the "
    "store has moved, copy all of it there. If it is lost, or comes from a backup, run "
    "`keylane recover` with the workers' KEYLANE_ARTIFACTS."
)

log = structlog.get_logger()


class _Mark(NamedTuple):
    number: int
    name: str
    host: str
    place: str


def join_artifact_store(settings: Settings, *, worker: bool) -> None:
    """At a start. Raises `UsageError` for a wrong store, and `Unreachable` for one that is away."""
    artifacts = Artifacts(settings)
    with _refusal_as_usage_error(), connect(settings) as db:
        artifacts.check()
        if latest := _latest(db):
            _require(artifacts, latest)
        elif not worker and scalar(db, SQL["has_had_workers"]):
            return  # workers from before the marks know best where the artifacts are
        else:
            _require_open_runs_artifacts(db, artifacts)
        try:
            if not _leave_mark(db, artifacts, latest):
                require_shared_store(db, artifacts)
        except Unreachable as outage:
            if not latest or isinstance(outage, StoreRefused):
                raise
            # It is the right store. If its disk is full, only a running node will free any of it.
            log.warning("the artifact store takes no writes", cause=str(outage))


def require_shared_store(db: Database, artifacts: Artifacts) -> None:
    """Before a command stores a value that a worker will have to read."""
    if latest := _latest(db):
        _require(artifacts, latest)


def accept_artifact_store(settings: Settings) -> bool:
    """Make the store in the settings the environment's own. Says whether it was not already."""
    artifacts = Artifacts(settings)
    with _refusal_as_usage_error(), connect(settings) as db:
        artifacts.check()
        while not ((latest := _latest(db)) and artifacts.has_mark(latest.name)):
            if _leave_mark(db, artifacts, latest):
                return True
    return False


def _latest(db: Database) -> _Mark | None:
    row = db.execute(SQL["latest_artifact_mark"]).fetchone()
    return _Mark(*row) if row else None


def _require(artifacts: Artifacts, latest: _Mark) -> None:
    if not artifacts.has_mark(latest.name):
        raise UsageError(
            f"The artifact store {artifacts.place} is not the one that this environment uses: it "
            f"lacks the mark that was left in {latest.place} on {latest.host}. {_WHAT_TO_DO}"
        )


def _require_open_runs_artifacts(db: Database, artifacts: Artifacts) -> None:
    """With no mark to go by, a store that holds none of them must not become the accepted one."""
    sample = db.execute(SQL["sample_open_artifacts"]).fetchall()
    if sample and not any(artifacts.has(run_id, sha256) for run_id, sha256 in sample):
        raise UsageError(
            f"The artifact store {artifacts.place} is not the one that this environment uses: it "
            f"lacks the artifacts of open runs, such as {sample[0][0]}. {_WHAT_TO_DO}"
        )


def _leave_mark(db: Database, artifacts: Artifacts, latest: _Mark | None) -> bool:
    """Says whether it became the latest. If not, another process was quicker."""
    name, number = secrets.token_hex(16), latest.number + 1 if latest else 1
    artifacts.put_mark(name)
    where = {"host": printable(socket.gethostname()), "place": printable(artifacts.place)}
    added = scalar(db, SQL["add_artifact_mark"], {"number": number, "mark": name, **where})
    old = db.execute(SQL["delete_artifact_marks"], {"number": number - KEPT_MARKS}).fetchall()
    with suppress(Unreachable):  # a mark that nothing names does no harm
        for unused in [mark for (mark,) in old] + ([] if added else [name]):
            artifacts.delete_mark(unused)
    return bool(added)


@contextmanager
def _refusal_as_usage_error() -> Iterator[None]:
    try:
        yield
    except StoreRefused as refusal:
        raise UsageError(f"KEYLANE_ARTIFACTS: {refusal}") from None
