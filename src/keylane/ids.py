"""Run ids, and the seeds of runs' own ids."""

import os
import random
import time

# Its own generator, because users' code may seed the shared one.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)
_seeds: list[str] = []
os.register_at_fork(after_in_child=_seeds.clear)


def first_id_at(at: int) -> str:
    """Sorts after the ids made before that time (microseconds), and before all later ones."""
    return f"{max(at, 0):014x}"


def time_of(run_id: str) -> int:
    return int(run_id[:14], 16)


def new_run_id() -> str:
    """32 hex digits that sort by creation time, so one index finds a run and lists the newest."""
    return f"{time.time_ns() // 1000:014x}{_random.getrandbits(72):018x}"


def new_seed() -> str:
    """128 secret bits. They are fetched in bulk: each system call lets go of the GIL."""
    try:
        return _seeds.pop()
    except IndexError:
        digits = os.urandom(4096).hex()
        _seeds.extend(digits[start : start + 32] for start in range(32, len(digits), 32))
        return digits[:32]
