"""Runs a stdio server, and kills it and its children when the worker is gone, however that ended.

A script: `keeper.py WORKER_PID PROGRAM...`, started as the leader of a new process group.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

POLL_SECONDS = 0.1


def keep(worker: int, command: list[str]) -> None:
    # A polite stop goes to the whole group, and the server may take its time over it.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        server = subprocess.Popen(command)
        os.close(0)
        os.close(1)
        while os.getppid() == worker and server.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                server.wait(POLL_SECONDS)
    except OSError as error:
        sys.stderr.write(f"it cannot be run: {error.strerror}\n")
        sys.stderr.flush()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    keep(int(sys.argv[1]), sys.argv[2:])
