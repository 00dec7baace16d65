"""Group commit: a worker stores whatever is ready, and claims runs in the same trip."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psycopg
import structlog

from keylane.engine.child_rows import WRITE_KIND as CHILDREN
from keylane.errors import KeylaneError
from keylane.journal.changes import Change
from keylane.settings import Settings
from keylane.store.arguments import commit_arguments, commit_query
from keylane.store.database import DatabaseRefused, first_line, schema_name
from keylane.store.failures import TRANSIENT, misconfigured
from keylane.store.outbox import hurry
from keylane.store.pool import Pool
from keylane.store.sql import SQL

MAX_CLAIMS = 250
MAX_BATCH_BYTES = 32 * 2**20
# Past a gigabyte the server closes the connection, which would look like an outage for ever.
MAX_CHANGE_BYTES = 256 * 2**20
_FENCED = "KL001"

log = structlog.get_logger()


class Fenced(Exception):
    """Another worker has taken this one's runs. Nothing that it writes counts any more."""


class NotStored(KeylaneError):
    """The database refused one run's change."""


class _Refused(DatabaseRefused):
    """For good, and perhaps because of one run."""

    def __init__(self, cause: str, sqlstate: str | None = None) -> None:
        super().__init__(f"PostgreSQL refused a commit: {cause}")
        self.sqlstate = sqlstate  # what a log may say: the cause can quote a payload


class Claimed(NamedTuple):
    run_id: str
    journal: str
    successor: str | None  # the admission of the run that is queued behind it, if few were claimed


class Claims(NamedTuple):
    number: int  # of the commit
    runs: list[Claimed]
    next_due: int | None
    left_over: bool  # ready runs and free slots were left for other workers
    wakes: Sequence[str] = ()  # that it owes the other workers: see `store/functions/wakes.sql`


_Queued = tuple[Change, asyncio.Future[None]]


class Writer:
    def __init__(self, settings: Settings, worker: int) -> None:
        self._schema = schema_name(settings)
        name = f"{self._schema}:{worker}"  # by which a takeover finds a frozen worker's session
        self._db = Pool(settings, "commits", application_name=name, prepare_threshold=0)
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._queue: list[_Queued] = []
        self._refused: dict[str, str] = {}  # why, by run id
        self._work = asyncio.Event()
        self._claim = False
        self._greedy = False
        self._timers: dict[bool, asyncio.TimerHandle] = {}
        self._number = 0
        self._patience = settings.lease_seconds
        self._sent_at: float | None = None  # the commit that is under way

    @property
    def working(self) -> bool:
        """False while its commits fail, or one has had no answer for a lease."""
        sent_at = self._sent_at
        return not (self._db.failing or (sent_at and self._loop.time() - sent_at > self._patience))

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

    def claim_in(self, seconds: float, greedy: bool) -> None:
        when = self._loop.time() + max(seconds, 0) + 0.001
        timer = self._timers.get(greedy)
        if seconds > 2 or (timer and timer.when() <= when):  # the lease's tick comes sooner
            return
        if timer:
            timer.cancel()

        def claim() -> None:
            del self._timers[greedy]
            self.claim(greedy)

        self._timers[greedy] = self._loop.call_at(when, claim)

    async def settled(self) -> None:
        """Return when everything submitted so far, and any claim under way, has been answered."""
        await self.submit(Change(""))

    async def run(self, room: Callable[[], int], committed: Callable[[Claims], None]) -> None:
        """Commit until cancelled or `Fenced`. `room` says how many runs may be claimed."""
        self._room, self._committed = room, committed
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                await self._store(self._next_batch())
        finally:
            await self._db.close()

    def _next_batch(self) -> list[_Queued]:
        size = count = 0
        for change, _ in self._queue:
            size += _size(change)
            if size > MAX_BATCH_BYTES and count:
                self._work.set()
                break
            count += 1
        batch, self._queue = self._queue[:count], self._queue[count:]
        return batch

    async def _store(self, batch: list[_Queued]) -> None:
        batch = self._storable(batch)
        try:
            await self._store_together(batch, claiming=True)
        except _Refused:
            await self._store_apart(batch)
            await self._claim_apart()

    async def _store_together(self, batch: list[_Queued], claiming: bool) -> None:
        claims = await self._commit([change for change, _ in batch], claiming)
        for _, stored in batch:
            if not stored.done():
                stored.set_result(None)
        self._committed(claims)

    async def _store_apart(self, batch: list[_Queued]) -> None:
        """Halving finds the bad change, and the others are stored without it."""
        try:
            await self._store_together(batch, claiming=False)
        except _Refused as error:
            if len(batch) > 1:
                await self._store_apart(self._storable(batch[: len(batch) // 2]))
                await self._store_apart(self._storable(batch[len(batch) // 2 :]))
                return
            await self._commit([Change("")], claiming=False)  # if this fails, no run is to blame
            await self._give_up(*batch[0], error)

    async def _give_up(self, change: Change, stored: asyncio.Future[None], why: _Refused) -> None:
        log.error("PostgreSQL refused a run's record", run_id=change.run_id, sqlstate=why.sqlstate)
        if not getattr(change.move, "quarantine", None):
            self._refused[change.run_id] = str(why)
            _refuse(stored, str(why))
        elif change.checkpoint or change.outgoing:
            # Its journal may take nothing more, not even the note of its quarantine.
            await self._store_apart([(Change(change.run_id, move=change.move), stored)])
        else:
            _refuse(stored, str(why))

    async def _claim_apart(self) -> None:
        """A run that cannot be claimed would fail every claim that it is part of."""
        self._claim = True
        try:
            await self._store_together([], claiming=True)
        except _Refused as error:
            arguments = self._worker, list(TRANSIENT)
            found = await self._execute(SQL["quarantine_unclaimable"], arguments)
            for (run_id,) in found:
                log.warning("run quarantined", run_id=run_id, sqlstate=error.sqlstate)
            self.claim()
            if not found:  # another worker found it first, or else this fails and ends the worker
                await self._store_together([], claiming=True)

    def _storable(self, batch: list[_Queued]) -> list[_Queued]:
        if not self._refused:
            return batch
        return [queued for queued in batch if self._may_follow_refusal(*queued)]

    def _may_follow_refusal(self, change: Change, stored: asyncio.Future[None]) -> bool:
        """A journal has no gaps: after a refusal, only the run's quarantine is stored."""
        if change.run_id not in self._refused:
            return True
        if getattr(change.move, "quarantine", None):
            del self._refused[change.run_id]
            return True
        _refuse(stored, self._refused[change.run_id])
        return False

    async def _commit(self, changes: list[Change], claiming: bool) -> Claims:
        if len(changes) == 1 and _size(changes[0]) > MAX_CHANGE_BYTES:
            raise _Refused(f"it is larger than {MAX_CHANGE_BYTES // 2**20} MiB")
        wanted = claiming and (self._claim or any(change.move for change in changes))
        room = min(self._room(), MAX_CLAIMS) if wanted else 0
        if not changes and not room:
            return Claims(self._number, [], None, False)
        greedy, self._claim, self._greedy = self._greedy, False, False
        self._number += 1
        stored, (query, besides) = commit_arguments(changes), commit_query(changes)
        head, *runs = await self._execute(
            SQL[query], (self._worker, self._number, room, greedy, *stored, *besides)
        )
        if besides and any(each.kind == CHILDREN for it in changes for each in it.writes):
            hurry()  # a parent that awaits its children in turn would wait a round for each
        if len(runs) == MAX_CLAIMS:
            self.claim(greedy)
        claimed = [Claimed(*run[:3]) for run in runs]
        return Claims(self._number, claimed, head[3], bool(head[4]), head[5] or ())

    async def _execute(self, query: bytes, arguments: tuple[object, ...]) -> list[Any]:
        """Send one batch until it is answered. Its number makes a second delivery harmless."""
        self._sent_at = self._loop.time()
        try:
            return await self._db.execute(query, arguments, binary=True)
        except psycopg.Error as error:
            if error.sqlstate == _FENCED:
                raise Fenced from None
            if misconfigured(error):
                raise DatabaseRefused(
                    f"PostgreSQL refuses this worker's commits: {first_line(error)}. Check "
                    f"the schema {self._schema}, and its user's privileges."
                ) from None
            raise _Refused(first_line(error), error.sqlstate) from None
        finally:
            self._sent_at = None


def _size(change: Change) -> int:
    size = len(change.checkpoint or b"") + sum([len(value) for _, _, value in change.outgoing])
    if change.writes:
        size += sum(len(each.data) for each in change.writes)
    return size + sum(len(each.record) for each in change.emits) if change.emits else size


def _refuse(stored: asyncio.Future[None], why: str) -> None:
    if not stored.done():  # the step that awaited it may have been cancelled
        stored.set_exception(NotStored(why))
