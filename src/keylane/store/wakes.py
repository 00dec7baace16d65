"""Sends the wakes that a worker's commits have put off. `functions/wakes.sql` says why they do."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import structlog

from keylane.store.database import DatabaseRefused

IF_CLAIMABLE = "if claimable"
# Beside other workers, nearly every commit owes that look, and only a rare race makes it find
# something. So a busy worker makes one for all the commits of this long.
LOOK_SECONDS = 0.025

log = structlog.get_logger()


class OwedWakes:
    """Beside the commits, which must not wait for the server's lock on notifications."""

    def __init__(self, send: Callable[[str], Awaitable[object]]) -> None:
        self._send = send
        self._owed: set[str] = set()
        self.sending: dict[str, asyncio.Task[None]] = {}

    def add(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._owed.add(reason)
            if reason not in self.sending or self.sending[reason].done():
                self.sending[reason] = asyncio.create_task(self._send_while_owed(reason))

    async def _send_while_owed(self, reason: str) -> None:
        while reason in self._owed:
            self._owed.remove(reason)
            try:
                await self._send(reason)
            except DatabaseRefused as error:
                log.warning("the other workers were not woken", cause=str(error))
            if reason == IF_CLAIMABLE:
                await asyncio.sleep(LOOK_SECONDS)
