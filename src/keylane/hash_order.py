"""Gives every worker the same order of sets, which Python otherwise draws at each start.

A step may return a set, and a workflow that goes through it must do so alike on every replay.
"""

import os
import sys

DEFAULT_SEED = 1_803_652_417


def pin_hash_order(seed: int) -> None:
    """Start this command again with the seed, unless it has it. The process keeps its id."""
    if os.environ.get("PYTHONHASHSEED") != str(seed):
        sys.stdout.flush()
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": str(seed)})
