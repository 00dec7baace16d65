"""Names an async call that blocks the loop which all async calls share."""

import asyncio
import logging

from keylane.calls import frames
from keylane.calls.call import Call
from keylane.calls.tool_loop import ToolLoop
from keylane.journal.failures import stack_of

NOTICE_SECONDS = 1

log = logging.getLogger("keylane.calls")


class BlockWatch:
    seconds = 0.0  # for which one task has now held the loop
    blocker: Call | None = None

    def __init__(self, loop: ToolLoop) -> None:
        self._loop = loop
        self._answered = True
        self._task: asyncio.Task[object] | None = None

    def look(self, interval: float) -> None:
        """From another thread. Only looks count as time, so a frozen process accuses nobody."""
        task, before = asyncio.current_task(self._loop), self.seconds
        if self._answered or task is not self._task:
            self.seconds, self._task = 0, task
            self.blocker = self._loop.calls.get(task) if task else None
            if self._answered:
                self._answered = False
                self._loop.call_soon_threadsafe(setattr, self, "_answered", True)
            return
        thread = self._loop.thread.ident or 0
        frame = frames.current().get(thread)
        if not frame or frames.in_debugger(frame):
            return
        self.seconds += interval
        if before < NOTICE_SECONDS <= self.seconds:
            self._report(stack_of(frames.users_frames(frame)))
        cut_off = self.blocker and self.blocker.interrupted and self.seconds >= NOTICE_SECONDS
        if cut_off and frames.runs_project(frame):  # a cancel cannot reach it
            frames.raise_in(thread, asyncio.CancelledError)

    def _report(self, stack: str) -> None:
        call = self.blocker
        name = call.order.who.name if call and call.order.who else None
        message = (
            "%s has blocked the loop of async tools for %s s, and every other async call waits. "
            "Make it a plain `def`, or await `asyncio.to_thread`"
        )
        arguments = message, name or "async code", NOTICE_SECONDS
        if call:  # so that the run's log has it too
            call.context.copy().run(log.warning, *arguments, extra={"exception": stack})
        else:
            log.warning(*arguments, extra={"exception": stack})
