"""What a node's children start from. It is taken once, before any project code can change it."""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from keylane.project.sources import Snapshot

# Asks a silent child to look at its loop. By default it is ignored, so it can end nothing.
LOOK = signal.SIGURG
# Has a child write its stacks, which needs no GIL, and end.
DUMP = signal.SIGVTALRM


class Launch(NamedTuple):
    directory: Path
    snapshot: Snapshot | None  # the first child reads the files, if nobody has
    environ: dict[str, str]
    cwd: str
    path: list[str]
    log_level: int


def launch_for(directory: Path, hash_seed: int, snapshot: Snapshot | None = None) -> Launch:
    environ = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    level = logging.root.level
    return Launch(directory.resolve(), snapshot, environ, os.getcwd(), list(sys.path), level)
