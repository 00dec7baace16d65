"""Says where a project's import is, once it has taken a while."""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keylane.calls import frames
from keylane.printable import printable
from keylane.project.sources import Snapshot

SLOW_IMPORT_SECONDS = 5


@contextmanager
def naming_a_slow_import(directory: Path, snapshot: Snapshot) -> Iterator[None]:
    """It may be a large library rather than a hang, so it is left to go on."""
    loading, files = threading.get_ident(), {str(directory / f): f for f in snapshot.sources}

    def report() -> None:
        for frame, line in traceback.walk_stack(frames.current()[loading]):
            if file := files.get(frame.f_code.co_filename):
                where = f"{printable(file)}:{line}"
                logging.warning("%s: still importing after %s s", where, SLOW_IMPORT_SECONDS)
                return

    timer = threading.Timer(SLOW_IMPORT_SECONDS, report)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
