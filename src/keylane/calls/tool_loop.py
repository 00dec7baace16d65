"""The event loop of async calls. It knows which tasks and threads work for which call.

They all share one, because the clients that they keep in module globals belong to the loop that
first used them.
"""

# mypy: disable-error-code="override"

import asyncio
import contextvars
import logging
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvloop

from keylane.calls.call import Call
from keylane.calls.threads import Threads
from keylane.journal.logs import in_project

POLL_SECONDS = 0.05
NOTICE_SECONDS = 1  # after which a run's log says which task its call still waits for
# Their tasks are branches of the caller's work, whoever that is.
_COMBINATORS = ("gather", "as_completed", "wait_for")

log = logging.getLogger("keylane.calls")
_current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


class ToolLoop(uvloop.Loop):
    _default_executor: Executor | None = None

    def __init__(self, threads: Threads) -> None:
        super().__init__()
        self._threads = threads
        self._closing = False
        self._shielded: set[asyncio.Task[Any]] = set()
        self.calls: dict[asyncio.Task[Any], Call] = {}  # by each of their tasks
        self.thread = threading.Thread(target=self._keep_running, name="async-tools", daemon=True)
        self.thread.start()

    def end(self) -> None:
        self._closing = True
        self.call_soon_threadsafe(self.stop)

    def _keep_running(self) -> None:
        """`sys.exit()` in any task or callback stops a loop. The task keeps it as its exception."""
        while not self._closing:
            try:
                self.run_forever()
            except BaseException as error:
                log.warning("%s was raised on the loop of async tools", type(error).__name__)

    def start(self, call: Call, work: Awaitable[Any] | None, ended: Callable[[Call], None]) -> None:
        """`work` is what the call returned, if it was a sync decorator's."""
        call.task = super().create_task(self._await(call, work, ended), context=call.context)
        self.calls[call.task] = call

    def cancel(self, call: Call) -> None:
        if call.task:
            self.call_soon(call.task.cancel)  # by then it has begun, so it reports its own end

    async def _await(
        self, call: Call, work: Awaitable[Any] | None, ended: Callable[[Call], None]
    ) -> None:
        assert call.task
        if work is None and not call.begin():  # not sooner: the task before this one may block
            del self.calls[call.task]
            return
        mark, order = _current.set(call), call.order
        try:
            if call.interrupted:  # since it was begun
                getattr(work, "close", bool)()
                raise asyncio.CancelledError
            if work is None:
                work = order.function(*order.arguments, **order.keywords)
            call.value = await work
        except BaseException as error:  # sys.exit() in a tool ends the call, not the worker
            call.error = error
        _current.reset(mark)
        if call.branches or call.jobs:
            await self._outlast_branches(call)
        # A write that returns may have meant its program to go on.
        while call.failed and any(each.get_returncode() is None for each in call.programs):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(POLL_SECONDS)
        del self.calls[call.task]
        ended(call)

    async def _outlast_branches(self, call: Call) -> None:
        """A write may be going on in any of them, as when another of a `gather` has raised."""
        notice: float | None = NOTICE_SECONDS
        while True:
            jobs = [job for job in call.jobs if not job.done()] if call.order.writes else []
            if not (pending := [*call.branches, *map(_end_of, jobs)]):
                return
            if call.interrupted:
                self._cancel_branches(call)
            with suppress(asyncio.CancelledError):
                await asyncio.wait(pending, timeout=notice)
                if notice and call.branches and not call.interrupted:
                    names = (getattr(each.get_coro(), "__qualname__", "") for each in call.branches)
                    log.warning(
                        "the call waits for a task that it started: %s. Start one that is to go on "
                        "for ever in the project's lifespan",
                        min(names),
                    )
                notice = None

    def _cancel_branches(self, call: Call) -> None:
        for task in call.branches:
            if task not in self._shielded and not task.cancelling() and task.cancel():
                call.error = call.error if call.failed else asyncio.CancelledError()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = super().create_task(coro, **options)
        call = self.calls.get(asyncio.current_task(self))  # type: ignore[arg-type]
        detached = (context := options.get("context")) is not None and _current not in context
        if call and call.order.who and not detached:
            through, maker = _maker(sys._getframe(1))
            # A library's own task, as for a pool's upkeep, belongs to no call.
            if through in _COMBINATORS or in_project(maker.f_code.co_filename):
                self._add_branch(call, task, shielded=through == "shield")
        return task

    def _add_branch(self, call: Call, task: asyncio.Task[Any], shielded: bool) -> None:
        branches = call.branches = call.branches if isinstance(call.branches, set) else set()
        branches.add(task)
        self.calls[task] = call
        if shielded:
            self._shielded.add(task)
        for forget in (branches.discard, self.calls.pop, self._shielded.discard):
            task.add_done_callback(forget)

    def visible_tasks(self) -> set[asyncio.Task[Any]] | None:
        """For `asyncio.all_tasks()` in a call, which must not cancel or await other runs' calls."""
        call = _current.get(None)
        if not (call and call.order.who):
            return None
        return {task for task in (call.task, *call.branches) if task and not task.done()}

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return await self._note_program(super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return await self._note_program(super().subprocess_shell(*args, **options))

    async def _note_program(self, starting: Awaitable[Any]) -> Any:
        call, (_, maker) = _current.get(None), _maker(sys._getframe(2))
        own = call and call.order.writes and in_project(maker.f_code.co_filename)
        started = await starting
        if call and own:
            call.programs = [*call.programs, started[0]]
        return started

    def set_default_executor(self, executor: Executor) -> None:
        self._default_executor = executor

    def run_in_executor(
        self, executor: Executor | None, function: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        """It notes whose each job is, since a cancel does not stop one."""
        call = _current.get(None)
        if executor := executor or self._default_executor:
            job = executor.submit(function, *args)
        else:
            job = Future()
            self._threads.submit(partial(_do, job, function, args), call)
        if call:
            call.jobs = [*(each for each in call.jobs if not each.done()), job]
        return asyncio.wrap_future(job, loop=self)


def _maker(frame: FrameType) -> tuple[str, FrameType]:
    """The function of asyncio through which a task was made, and the code that called that."""
    through = ""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("asyncio."):
        through, frame = frame.f_code.co_name, frame.f_back
    return through, frame


def _do(job: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if job.set_running_or_notify_cancel():
        try:
            job.set_result(function(*arguments))
        except BaseException as error:
            job.set_exception(error)


def _end_of(job: Future[Any]) -> asyncio.Future[None]:
    """Without its outcome, which is for whoever asked for the job."""
    over: Future[None] = Future()
    job.add_done_callback(lambda _: over.set_result(None))
    return asyncio.wrap_future(over)
