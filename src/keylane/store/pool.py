"""A worker's connections: a few for its runs' queries, and one for its group commit."""

import asyncio
from typing import Any, Protocol

import psycopg
import structlog

from keylane.settings import Settings
from keylane.store.database import AsyncDatabase, DatabaseRefused, conninfo, first_line, set_up
from keylane.store.failures import transient
from keylane.store.sql import SQL

CONNECTIONS = 4
RETRY_SECONDS = 0.25

log = structlog.get_logger()


class Queries(Protocol):
    async def query(self, name: str, **parameters: object) -> list[Any]: ...


class Pool:
    """Not psycopg's pool, which loses a connection for good when many waiters are cancelled."""

    def __init__(self, settings: Settings, purpose: str = "queries", **options: Any) -> None:
        """`options` are those of psycopg's `connect`."""
        self._settings, self._purpose, self._options = settings, purpose, options
        self._available = asyncio.Semaphore(CONNECTIONS)
        self._idle: list[AsyncDatabase] = []
        self.failing = False  # the latest try met an outage

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def query(self, name: str, **parameters: object) -> list[Any]:
        """The rows of a named statement."""
        try:
            return await self.execute(SQL[name], parameters)
        except psycopg.Error as error:
            raise DatabaseRefused(f"PostgreSQL refused: {first_line(error)}") from None

    async def execute(self, query: bytes, parameters: Any, binary: bool = False) -> list[Any]:
        """Outages are waited out, so it must be safe to repeat. Other errors are the driver's."""
        task = asyncio.current_task()
        assert task
        cancels = task.cancelling()
        while True:
            try:
                return await self._try(query, parameters, binary)
            except psycopg.Error as error:
                if not transient(error):
                    raise
                if not self.failing:
                    log.warning(f"{self._purpose} wait for PostgreSQL", cause=first_line(error))
                self.failing = True
            finally:
                # Under Python 3.11, `wait_for` drops a cancel that comes just with the answer.
                if task.cancelling() > cancels:
                    raise asyncio.CancelledError
            await asyncio.sleep(RETRY_SECONDS)

    async def _try(self, query: bytes, parameters: Any, binary: bool) -> list[Any]:
        async with self._available:
            db = self._idle.pop() if self._idle else await self._connect()
            try:
                cursor = await db.execute(query, parameters, binary=binary)
                rows = await cursor.fetchall() if cursor.description else []
            except BaseException:
                await db.close()  # it may be alive, but to a server that is now read-only
                raise
            self._idle.append(db)
        self.failing = False
        return rows

    async def _connect(self) -> AsyncDatabase:
        db = await AsyncDatabase.connect(conninfo(self._settings), autocommit=True, **self._options)
        await set_up(self._settings, db)
        return db
