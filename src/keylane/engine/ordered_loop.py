"""Keeps addresses and process-wide counters out of what asyncio hands to a run's code.

asyncio keeps futures in sets, and hashes them by address. Those of an `OrderedLoop` are hashed by
a number that is the same on every replay. Where asyncio does not ask the loop, the last lines of
this file patch it. On any other loop each does what asyncio did, but `all_tasks` shows a tool only
its own.
"""

import asyncio
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from weakref import WeakSet

from keylane.calls.tool_loop import ToolLoop

_REMEDY = "Use loop.create_future() for asyncio.Future(), and asyncio.create_task for asyncio.Task"


def _number(future: Any) -> int:
    """Given when first needed, so the futures that never meet a set do not move the others."""
    if not hasattr(future, "_replay_number"):
        loop = future.get_loop()
        if not isinstance(loop, OrderedLoop):
            return object.__hash__(future)
        future._replay_number = loop.numbered = loop.numbered + 1
    number: int = future._replay_number
    return number


class _Future(asyncio.Future[Any]):
    __hash__ = _number


class StepFuture(_Future):
    """Awaits a step's outcome, and adds the step's number to `dropped` if it is cancelled."""

    step: int
    dropped: list[int]

    def cancel(self, msg: Any = None) -> bool:
        if cancelled := super().cancel(msg):
            self.dropped.append(self.step)
        return cancelled


class _Branch(asyncio.Task[Any]):
    _replay_known = True

    def __init__(self, code: Any, number: int, **options: Any) -> None:
        self._replay_number = number
        super().__init__(code, **options)

    def __hash__(self) -> int:
        return self._replay_number


class OrderedLoop(asyncio.AbstractEventLoop):
    numbered = 0
    _branches = 0

    def __init__(self, began: int) -> None:
        self._began = began
        self._tasks: list[asyncio.Task[Any]] = []

    def unfinished(self) -> list[asyncio.Task[Any]]:
        return [task for task in self._tasks if not task.done()]

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        options.pop("eager_start", None)
        if options.get("name") is None:
            options["name"] = self._next_name()
        # Stored runs rely on this very number, for the order of their sets of tasks.
        task = _Branch(coro, hash((self._began, self._branches)), loop=self, **options)
        self._branches += 1
        self._tasks.append(task)
        return task

    def _adopt(self, task: Any) -> None:
        """Take in a task that `asyncio.Task(...)` made, behind the loop's back."""
        if task.get_loop() is self:
            task._replay_known = True
            _number(task)
            if re.fullmatch(r"Task-\d+", task.get_name()):
                task.set_name(self._next_name())
            self._tasks.append(task)

    def _next_name(self) -> str:
        """Padded, so that sorting by name gives the order in which the tasks were made."""
        return f"Task-{len(self._tasks) + 1:06}"


def _ordered(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*sets: Any) -> Any:
        result = method(*sets)
        return result if result is NotImplemented else _OrderedSet(result)

    return wrapped


class _OrderedSet(set[Any]):
    """For `asyncio.Future()` and `asyncio.Task(...)`, whose hash cannot be changed."""

    def __iter__(self) -> Iterator[Any]:
        futures = list(super().__iter__())
        if sum(not hasattr(each, "_replay_number") for each in futures) > 1:
            raise RuntimeError(
                f"this set orders its futures by address, which a replay cannot repeat. {_REMEDY}"
            )
        return iter(sorted(futures, key=_number))

    def add(self, future: Any) -> None:
        _number(future)
        super().add(future)

    def pop(self) -> Any:
        for first in self:
            self.remove(first)
            return first
        return super().pop()

    copy, union, difference = map(_ordered, (set.copy, set.union, set.difference))
    intersection = _ordered(set.intersection)
    symmetric_difference = _ordered(set.symmetric_difference)
    __or__ = __ror__ = _ordered(set.__or__)
    __and__ = __rand__ = _ordered(set.__and__)
    __xor__ = __rxor__ = _ordered(set.__xor__)
    __sub__ = _ordered(set.__sub__)


def _by_address(each: object) -> bool:
    return type(each).__hash__ not in (_number, _Branch.__hash__)


def _in_no_order(given: object) -> bool:
    return isinstance(given, set | frozenset | WeakSet) and not isinstance(given, _OrderedSet)


def _set_of(futures: Collection[Any]) -> set[Any]:
    if not isinstance(futures, _OrderedSet) and not any(map(_by_address, futures)):
        return set(futures)
    if _in_no_order(futures):
        futures = _OrderedSet(futures)
    ordered = _OrderedSet()
    for future in futures:
        ordered.add(future)
    return ordered


def _set(*given: Iterable[Any]) -> Collection[Any]:
    """What `asyncio.wait` and `as_completed` get for `set(...)`, however they were imported."""
    if not isinstance(asyncio._get_running_loop(), OrderedLoop):
        return set(*given)
    caller = sys._getframe(1)
    if not given:  # `done` and `pending`
        return _OrderedSet() if isinstance(caller.f_locals.get("fs"), _OrderedSet) else set()
    items = given[0] if isinstance(given[0], Collection) else list(given[0])
    only_futures = all(map(asyncio.isfuture, items))
    if caller.f_code.co_name == "wait":
        return _set_of(items) if only_futures else set(items)  # it refuses the rest itself
    if not only_futures and _in_no_order(items):
        raise RuntimeError(
            "asyncio.as_completed would start a set of coroutines in a random order, which a "
            "replay cannot repeat. Give it a list"
        )
    # It goes on to make a plain set, whose order decides among the futures that are already done.
    futures = set(filter(asyncio.isfuture, set(items)))
    if any(map(_by_address, futures)) and sum(each.done() for each in futures) > 1:
        raise RuntimeError(
            "asyncio.as_completed would order the futures that are already done by address, "
            f"which a replay cannot repeat. {_REMEDY}"
        )
    plain = only_futures and not isinstance(items, _OrderedSet)
    return set(items) if plain else dict.fromkeys(items)


_asyncio_all_tasks = asyncio.all_tasks


def _all_tasks(loop: asyncio.AbstractEventLoop | None = None) -> set[asyncio.Task[Any]]:
    """asyncio's fills its set in an order that depends on every other task of the process."""
    asked = asyncio._get_running_loop() if loop is None else loop
    if isinstance(asked, OrderedLoop):
        return _set_of(asked.unfinished())
    if isinstance(asked, ToolLoop) and (own := asked.visible_tasks()) is not None:
        return own
    return _asyncio_all_tasks(loop)


vars(asyncio.tasks)["_GatheringFuture"].__hash__ = _number
vars(asyncio.tasks).update(set=_set, all_tasks=_all_tasks)
vars(asyncio).update(all_tasks=_all_tasks)
