"""Group commit: a worker stores whatever is ready, and claims runs in the same trip."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import psycopg
import structlog

from keylane.errors import KeylaneError
from keylane.settings import Settings
from keylane.store.changes import Change, parameters, successor_parameters
from keylane.store.database import conninfo, first_line, schema_name, set_up
from keylane.store.failures import transient
from keylane.store.sql import SQL

MOST_CLAIMS = 250
MOST_BYTES = 32 * 2**20
RETRY_SECONDS = 0.25
_FENCED = "KL001"

log = structlog.get_logger()


class Fenced(Exception):
    """Another worker has taken this one's runs. Nothing that it writes counts any more."""


class NotStored(KeylaneError):
    """The database refused one run's change."""


class Claimed(NamedTuple):
    run_id: str
    journal: str
    successor: str | None  # the admission of the run that is queued behind it, if few were claimed


class Claims(NamedTuple):
    number: int  # of the commit
    runs: list[Claimed]
    next_due: int | None
    left_over: bool  # ready runs and free slots were left for other workers


_Queued = tuple[Change, asyncio.Future[None]]


class Writer:
    def __init__(
        self,
        settings: Settings,
        worker: int,
        room: Callable[[], int],
        committed: Callable[[Claims], None],
    ) -> None:
        self._conninfo = conninfo(settings, application_name=f"{schema_name(settings)}:{worker}")
        self._settings = settings
        self._worker = worker
        self._room = room
        self._committed = committed
        self._loop = asyncio.get_running_loop()
        self._queue: list[_Queued] = []
        self._refused: set[str] = set()
        self._work = asyncio.Event()
        self._claim = False
        self._greedy = False
        self._number = 0
        self._db: psycopg.AsyncConnection[Any] | None = None

    def submit(self, change: Change) -> asyncio.Future[None]:
        """Queue a change. Changes are stored in the order in which they were submitted."""
        stored: asyncio.Future[None] = self._loop.create_future()
        self._queue.append((change, stored))
        self._work.set()
        return stored

    def claim(self, greedy: bool = False) -> None:
        self._claim = True
        self._greedy |= greedy
        self._work.set()

    async def settled(self) -> None:
        """Return when everything submitted so far, and any claim under way, has been answered."""
        await self.submit(Change(""))

    async def run(self) -> None:
        """Commit until cancelled or `Fenced`."""
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                await self._store(self._next_batch())
        finally:
            if self._db:
                await self._db.close()

    def _next_batch(self) -> list[_Queued]:
        size = count = 0
        for change, _ in self._queue:
            size += len(change.checkpoint or b"")
            count += 1
            if size > MOST_BYTES:
                self._work.set()
                break
        batch, self._queue = self._queue[:count], self._queue[count:]
        return batch

    async def _store(self, batch: list[_Queued]) -> None:
        if self._refused:
            batch = [queued for queued in batch if self._may_follow_refusal(*queued)]
        try:
            claims = await self._commit([change for change, _ in batch])
        except (psycopg.DataError, psycopg.IntegrityError) as error:
            # Halving finds the bad change, and the others are stored without it.
            if len(batch) > 1:
                await self._store(batch[: len(batch) // 2])
                await self._store(batch[len(batch) // 2 :])
                return
            if not batch:
                raise
            change, stored = batch[0]
            self._refused.add(change.run_id)
            _refuse(stored, f"PostgreSQL refused its record: {first_line(error)}")
            return
        for _, stored in batch:
            if not stored.done():
                stored.set_result(None)
        self._committed(claims)

    def _may_follow_refusal(self, change: Change, stored: asyncio.Future[None]) -> bool:
        """A journal has no gaps: after a refusal, only the run's quarantine is stored."""
        if change.run_id not in self._refused:
            return True
        if getattr(change.move, "quarantine", None):
            self._refused.remove(change.run_id)
            return True
        _refuse(stored, "PostgreSQL refused an earlier part of its record")
        return False

    async def _commit(self, changes: list[Change]) -> Claims:
        wanted = self._claim or any(change.move for change in changes)
        room = min(self._room(), MOST_CLAIMS) if wanted else 0
        if not changes and not room:
            return Claims(self._number, [], None, False)
        greedy, self._claim, self._greedy = self._greedy, False, False
        self._number += 1
        stored = *parameters(changes), *successor_parameters(changes)
        head, *runs = await self._execute((self._worker, self._number, room, greedy, *stored))
        if len(runs) == MOST_CLAIMS:
            self.claim(greedy)
        return Claims(self._number, [Claimed(*run[:3]) for run in runs], head[3], bool(head[4]))

    async def _execute(self, arguments: tuple[object, ...]) -> list[Any]:
        """Send one batch until it is answered. Its number makes a second delivery harmless."""
        warned = False
        while True:
            try:
                if not self._db or self._db.closed:
                    self._db = await psycopg.AsyncConnection.connect(
                        self._conninfo, autocommit=True, prepare_threshold=0
                    )
                    await set_up(self._settings, self._db)
                cursor = await self._db.execute(SQL["commit_batch"], arguments, binary=True)
                return await cursor.fetchall()
            except psycopg.Error as error:
                if error.sqlstate == _FENCED:
                    raise Fenced from None
                if not transient(error):
                    raise
                if not warned:
                    log.warning("commits wait for PostgreSQL", cause=first_line(error))
                    warned = True
                if self._db:
                    await self._db.close()
                await asyncio.sleep(RETRY_SECONDS)


def _refuse(stored: asyncio.Future[None], why: str) -> None:
    if not stored.done():  # the step that awaited it may have been cancelled
        stored.set_exception(NotStored(why))
