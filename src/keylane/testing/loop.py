"""The event loop of every sandbox, and the executor of their calls.

One for the process: the clients that tools keep belong to the loop that first used them.
"""

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any, TypeVar

from keylane.calls.executor import CallExecutor

T = TypeVar("T")

_loop = functools.cache(asyncio.new_event_loop)


@functools.cache
def executor() -> CallExecutor:
    """Only for work that is given to `run`."""
    return CallExecutor()


def run(work: Coroutine[Any, Any, T]) -> T:
    outer = asyncio._get_running_loop()  # an async test has one
    asyncio._set_running_loop(None)
    try:
        return _loop().run_until_complete(work)
    finally:
        asyncio._set_running_loop(outer)
