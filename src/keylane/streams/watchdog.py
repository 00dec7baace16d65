"""Makes a client's call on another thread, so that one which never returns can be left behind."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from keylane.errors import Unreachable


class Watchdog:
    gave_up = False  # the client is then of no more use

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None]
        self._calls = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, does not keep the process from ending.
        threading.Thread(target=self._serve, name="watchdog", daemon=True).start()

    def call(self, function: Callable[[], object]) -> None:
        done: Future[None] = Future()
        self._calls.put((function, done))
        try:
            done.result(self._seconds)
        except TimeoutError:
            self.gave_up = True
            raise Unreachable(f"the client has not answered for {self._seconds:g} s") from None

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for function, done in iter(self._calls.get, None):
            try:
                function()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)
