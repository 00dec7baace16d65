"""When Python's cycle collector runs in a node's process."""

import gc
import time

THRESHOLDS = 50_000, 20, 20
MAX_DUTY_CYCLE = 0.005
MIN_NEW_OBJECTS = 1000  # so that an idle process is left alone


class Collector:
    """Python's own trigger counts objects, but a few dead ones can hold megabytes of payload."""

    def __init__(self) -> None:
        # Spare it what start-up made, and let a batch come and go between its own passes.
        gc.freeze()
        gc.set_threshold(*THRESHOLDS)
        self._next = 0.0

    def collect_if_due(self) -> None:
        new, *passes = gc.get_count()
        if time.monotonic() < self._next or (new < MIN_NEW_OBJECTS and not any(passes)):
            return
        began = time.thread_time()
        gc.collect()
        self._next = time.monotonic() + (time.thread_time() - began) / MAX_DUTY_CYCLE
