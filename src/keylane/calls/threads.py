"""The threads of sync calls and of `asyncio.to_thread`: one for each, and no queue."""

import queue
import threading
from collections.abc import Callable

from keylane.calls.call import Call

IDLE_SECONDS = 60

_Job = tuple[Callable[[], None], Call | None]


class Threads:
    """Not a `ThreadPoolExecutor`, which keeps a job that got no thread, and runs it later.

    They are daemons, so that the process can exit past a hung tool.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._working_for: dict[int, Call | None] = {}  # by each thread's id
        self.ran_out = False  # the system has refused a thread

    def __len__(self) -> int:
        return len(self._working_for)

    @property
    def abandoned(self) -> int:
        """How many go on for a call that was cut off, or is over."""
        calls = filter(None, list(self._working_for.values()))
        return sum(call.interrupted or (call.done and bool(call.jobs)) for call in calls)

    def submit(self, work: Callable[[], None], call: Call | None) -> None:
        """If it raises `RuntimeError` or `MemoryError`, the work is never done."""
        if self._idle.acquire(blocking=False):
            self._jobs.put((work, call))
            return
        try:
            first = [(work, call)]
            threading.Thread(target=self._work, args=[first], name="tool", daemon=True).start()
        except (RuntimeError, MemoryError):
            self.ran_out = True
            raise

    def _work(self, first: list[_Job]) -> None:
        me = threading.get_ident()
        self._do(me, *first.pop())
        while True:
            try:
                self._do(me, *self._jobs.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    del self._working_for[me]
                    return

    def _do(self, me: int, work: Callable[[], None], call: Call | None) -> None:
        self._working_for[me] = call
        work()
        self._working_for[me] = None
        self._idle.release()
