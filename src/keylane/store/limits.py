"""The rate limits of tools and providers, in PostgreSQL. `functions/limits.sql` has the rules."""

import asyncio
import time
from contextlib import suppress

import structlog

from keylane.calls.limits import DATED_AHEAD, PATIENCE, Denied, Granted, Limit
from keylane.clock import SECOND
from keylane.store.database import DatabaseRefused
from keylane.store.pool import Queries

BUSY_SECONDS = 0.5  # between looks at the lines, at most, while a limit is engaged
IDLE_SECONDS = 2.0  # and otherwise, in case a notification is lost

log = structlog.get_logger()


class PostgresLimits:
    def __init__(self, pool: Queries) -> None:
        self._pool = pool
        self._telling: set[asyncio.Task[None]] = set()

    def may_be_paused(self, limit: Limit) -> bool:
        return True

    async def ask(
        self, limit: Limit, step: str, run_id: str, since: int, pausable: bool
    ) -> Granted | Denied:
        who = {"step": step, "run_id": run_id, "since": since, "pausable": pausable}
        [(place, at, until, paused)] = await self._pool.query(
            "take_place", **_terms(limit), **who, ahead=DATED_AHEAD
        )
        return Granted(place, at) if at else Denied(until, until, paused)

    async def leave(self, step: str) -> None:
        await self._pool.query("leave_line", step=step)

    def settle(self, limit: Limit, place: int, made: bool) -> None:
        self._tell("settle_place", rate=limit.name, place=place, made=made)

    async def pause(self, limit: Limit, seconds: float) -> bool:
        [(held,)] = await self._pool.query(
            "pause_limit", **_terms(limit), pause=round(seconds * SECOND), patience=PATIENCE
        )
        return bool(held)

    def answered(self, limit: Limit) -> None:
        self._tell("end_refusals", rate=limit.name)

    def _tell(self, query: str, **parameters: object) -> None:
        """No run waits for these. If one is lost, a limit is only stricter for a while."""

        async def tell() -> None:
            try:
                await self._pool.query(query, **parameters)
            except DatabaseRefused as error:
                log.warning("a rate limit was not brought up to date", cause=str(error))

        self._telling.add(task := asyncio.create_task(tell()))
        task.add_done_callback(self._telling.discard)


class WatchedLimits(PostgresLimits):
    """A worker's. It wakes the runs whose turn has come, and so knows which limits are engaged."""

    def __init__(self, pool: Queries) -> None:
        super().__init__(pool)
        self._engaged: set[str] = set()
        self._pausing: list[str] = []  # by this worker, which the others have yet to hear of
        self._known_until = 0.0
        self._look = asyncio.Event()

    def may_be_paused(self, limit: Limit) -> bool:
        known = time.monotonic() < self._known_until
        return not known or limit.name in self._engaged or limit.name in self._pausing

    async def ask(
        self, limit: Limit, step: str, run_id: str, since: int, pausable: bool
    ) -> Granted | Denied:
        answer = await super().ask(limit, step, run_id, since, pausable)
        if limit.name not in self._engaged and isinstance(answer, Denied):
            self.look()
        return answer

    async def pause(self, limit: Limit, seconds: float) -> bool:
        self._pausing.append(limit.name)
        try:
            return await super().pause(limit, seconds)
        finally:
            self._pausing.remove(limit.name)
            self.look()

    def look(self) -> None:
        """Something has changed. Until it has been read, any provider may be paused."""
        self._known_until = 0
        self._look.set()

    async def call_waiters(self) -> None:
        """Until it is cancelled."""
        while True:
            self._look.clear()
            seconds = IDLE_SECONDS
            try:
                seconds = await self._call_once()
            except DatabaseRefused as error:
                log.warning("runs that wait for a rate limit were not woken", cause=str(error))
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._look.wait()

    async def _call_once(self) -> float:
        """Returns the seconds until the next time."""
        asked = time.monotonic()
        waits = dict(await self._pool.query("call_waiters", patience=PATIENCE))
        self._engaged = set(waits)
        if not self._look.is_set():
            self._known_until = asked + 2 * IDLE_SECONDS
        due = (max(wait / SECOND, 0.005) for wait in waits.values() if wait is not None)
        return min([*due, BUSY_SECONDS if waits else IDLE_SECONDS])


def _terms(limit: Limit) -> dict[str, object]:
    most, seconds = limit.rate or (None, 1)
    return {"rate": limit.name, "most": most, "span": seconds * SECOND}
