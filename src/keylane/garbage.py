"""When Python's cycle collector runs in a node's process, and freed memory is given back."""

import ctypes
import gc
import time

THRESHOLDS = 50_000, 20, 20
MAX_DUTY_CYCLE = 0.005
MIN_NEW_OBJECTS = 1000  # so that an idle process is left alone
TRIM_SECONDS = 15


class Collector:
    """Python's own trigger counts objects, but a few dead ones can hold megabytes of payload."""

    def __init__(self) -> None:
        # Spare it what start-up made, and let a batch come and go between its own passes.
        gc.freeze()
        gc.set_threshold(*THRESHOLDS)
        self._next = 0.0
        # glibc keeps what is freed below a block in use, such as each table that a dict outgrows.
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._trim_at = time.monotonic() + TRIM_SECONDS

    def collect_if_due(self) -> None:
        if self._trim and time.monotonic() >= self._trim_at:
            self._trim_at = time.monotonic() + TRIM_SECONDS
            self._trim(ctypes.c_size_t(0))
        new, *passes = gc.get_count()
        if time.monotonic() < self._next or (new < MIN_NEW_OBJECTS and not any(passes)):
            return
        began = time.thread_time()
        gc.collect()
        self._next = time.monotonic() + (time.thread_time() - began) / MAX_DUTY_CYCLE
