"""A client's connections, which neither two processes nor two event loops may share."""

import asyncio
import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop | None


class Pools(Generic[T]):
    """Forks that shared a socket would read each other's answers.

    There is no lock, since a fork may inherit one that is held. Each change is one operation.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._unused = [make()]  # so that a wrong option is refused at once
        self._used: dict[tuple[int, Loop], T] = {}

    def own(self, loop: Loop = None) -> T:
        """The pool of this process, and of that loop."""
        user = os.getpid(), loop
        if (pool := self._used.get(user)) is not None:
            return pool
        for pid, other in list(self._used):
            if pid != user[0] or (other and other.is_closed()):
                self._used.pop((pid, other), None)  # not closed: that is for its owner to do
        try:
            pool = self._unused.pop()
        except IndexError:
            pool = self._make()
        return self._used.setdefault(user, pool)
