"""Cuts short the second for which confluent-kafka sleeps in each new client that has an `oauth_cb`.

It looks for the token, sleeps, and looks again, ten times at most. The token is there within a
millisecond, and Keylane makes a client for many a single read. A signal ends such a sleep.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_PAUSES = (0.002, 0.005, 0.02, 0.1, 0.3)  # each uses up one of the ten looks


@contextmanager
def woken() -> Iterator[None]:
    sleeper, done = threading.get_ident(), threading.Event()

    def wake() -> None:
        for pause in _PAUSES:
            if done.wait(pause):
                return
            signal.pthread_kill(sleeper, signal.SIGURG)

    if signal.getsignal(signal.SIGURG) is not signal.SIG_DFL:  # the program has its own use for it
        yield
        return
    _catch_signal()
    waker = threading.Thread(target=wake, name="kafka-waker", daemon=True)
    waker.start()
    try:
        yield
    finally:
        done.set()
        waker.join()


@cache
def _catch_signal() -> None:
    """With a handler that does nothing. Python's own can be set only on the main thread."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGURG.value, libc.getpid)
