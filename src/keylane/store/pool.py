"""The queries that runs make one at a time, beside the group commit."""

import asyncio
from functools import partial
from typing import Any

import psycopg
import structlog
from psycopg_pool import AsyncConnectionPool

from keylane.settings import Settings
from keylane.store.database import DatabaseRefused, conninfo, first_line, set_up
from keylane.store.failures import transient
from keylane.store.sql import SQL

RETRY_SECONDS = 0.25

log = structlog.get_logger()


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._pool = AsyncConnectionPool(
            conninfo(settings),
            min_size=0,
            max_size=4,
            open=False,
            kwargs={"autocommit": True},
            configure=partial(set_up, settings),
            reconnect_timeout=2,
            timeout=3,
            num_workers=1,
        )
        self._warned = False

    async def open(self) -> None:
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    async def query(self, name: str, **parameters: object) -> list[Any]:
        """The rows of a named statement. Outages are waited out, so it must be safe to repeat."""
        task = asyncio.current_task()
        assert task
        cancels = task.cancelling()
        while True:
            try:
                return await self._ask(name, parameters)
            except psycopg.Error as error:
                if not transient(error):
                    raise DatabaseRefused(f"PostgreSQL refused: {first_line(error)}") from None
                if not (self._warned or self._pool.closed):
                    log.warning("queries wait for PostgreSQL", cause=first_line(error))
                self._warned = True
            finally:
                # Under Python 3.11 the pool drops a cancel that comes just as it answers.
                if task.cancelling() > cancels:
                    raise asyncio.CancelledError
            await asyncio.sleep(RETRY_SECONDS)

    async def _ask(self, name: str, parameters: dict[str, object]) -> list[Any]:
        async with self._pool.connection() as db:
            try:
                cursor = await db.execute(SQL[name], parameters)
            except psycopg.Error as error:
                if transient(error):  # it may be alive, but to a server that is now read-only
                    await db.close()
                raise
            self._warned = False
            return await cursor.fetchall() if cursor.description else []
