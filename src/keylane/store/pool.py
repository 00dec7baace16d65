"""The queries that runs make one at a time, beside the group commit."""

import asyncio
from typing import Any

from psycopg_pool import AsyncConnectionPool

from keylane.settings import Settings
from keylane.store.database import OUTAGE, conninfo
from keylane.store.sql import SQL

RETRY_SECONDS = 0.25


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._pool = AsyncConnectionPool(
            conninfo(settings),
            min_size=0,
            max_size=4,
            open=False,
            kwargs={"autocommit": True},
            reconnect_timeout=2,
            timeout=3,
            num_workers=1,
        )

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
                async with self._pool.connection() as db:
                    cursor = await db.execute(SQL[name], parameters)
                    return await cursor.fetchall() if cursor.description else []
            except OUTAGE:
                pass
            finally:
                # Under Python 3.11 the pool drops a cancel that comes just as it answers.
                if task.cancelling() > cancels:
                    raise asyncio.CancelledError
            await asyncio.sleep(RETRY_SECONDS)
