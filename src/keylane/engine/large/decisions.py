"""Finds out which of a run's many open waits are decided, with one query for all of them.

A notification does not say what it is about. With few waits, each step wakes and reads its own.
"""

import asyncio
from collections.abc import Callable

from keylane.engine.host import Host
from keylane.journal import entries as e

FEW_STEPS = 8


class Decisions:
    def __init__(
        self, host: Host, run_id: str, looked: Callable[[BaseException | None], None]
    ) -> None:
        """`looked` is called when no look is left, or with the fault that ended one."""
        self._host, self._run_id, self._looked = host, run_id, looked
        self._watched: dict[str, Callable[[], None]] = {}  # by token: how to wake its step
        self._found: dict[str, e.Decision] = {}
        self._asked: list[str] = []  # for the next look
        self._next: asyncio.Event | None = None  # set when that has its answer
        self._task: asyncio.Task[None] | None = None

    @property
    def looking(self) -> bool:
        return self._task is not None

    def watch(self, token: str, wake: Callable[[], None]) -> None:
        self._watched[token] = wake

    def forget(self, token: str) -> None:
        del self._watched[token]
        self._found.pop(token, None)

    def found(self, token: str) -> e.Decision | None:
        return self._found.get(token)

    async def read(self, token: str) -> e.Decision | None:
        """For a watched wait whose row is stored."""
        if token not in self._found:
            self._asked.append(token)
            await self._look().wait()
        return self._found.get(token)

    def notified(self) -> None:
        if self._watched:
            self._look()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def _look(self) -> asyncio.Event:
        self._next = self._next or asyncio.Event()
        self._task = self._task or asyncio.get_running_loop().create_task(self._look_while_asked())
        return self._next

    async def _look_while_asked(self) -> None:
        try:
            while answered := self._next:
                asked, self._asked, self._next = self._asked, [], None
                decided = await self._host.decisions(self._run_id, asked)
                for token, decision in decided.items():
                    if wake := self._watched.get(token):
                        self._found[token] = decision
                        wake()
                answered.set()
        except Exception as fault:
            self._looked(fault)
        else:
            self._task = None
            self._looked(None)
