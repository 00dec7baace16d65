"""Run ids."""

import os
import random
import time

# Its own generator, because users' code may seed the shared one.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def first_id_at(at: int) -> str:
    """Sorts after the ids made before that time (microseconds), and before all later ones."""
    return f"{max(at, 0):014x}"


def new_run_id() -> str:
    """32 hex digits that sort by creation time, so one index finds a run and lists the newest."""
    return f"{time.time_ns() // 1000:014x}{_random.getrandbits(72):018x}"
