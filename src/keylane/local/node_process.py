"""The node of `keylane dev` as a child process, and what the two say to each other."""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import Any, NamedTuple

from keylane.errors import KeylaneError
from keylane.local.process import ChildProcess

# `-P` keeps the working folder off the import path, where it could hide the standard library.
COMMAND = (sys.executable, "-P", "-c", "from keylane.cli.run import dev_node; dev_node()")
STDIN, STDOUT = 0, 1


class Answer(NamedTuple):
    """The child's to each request. A failure may also come unasked, and is its last word."""

    value: Any = None
    failure: str | None = None
    exit_status: int = 1


class NodeProcess:
    def __init__(self, hash_seed: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._child = ChildProcess(
                [*COMMAND, str(theirs.fileno())],
                # If the output is piped, the keyboard may be a pager's.
                stdin=PIPE if os.isatty(STDIN) and os.isatty(STDOUT) else DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
            )
        self._stop_asked_at: float | None = None
        self._input = self._child.process.stdin
        if self._input:
            os.set_blocking(self._input.fileno(), False)

    def send(self, request: object) -> None:
        with suppress(ConnectionError):  # `receive` says how it ended
            self._connection.send(request)

    def receive(self, seconds: float) -> Answer | None:
        """The next answer, if it comes in time. Raises if the child has failed or ended."""
        self._pass_on_typing()
        status = self._child.process.poll()
        try:
            answer = self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            answer = None
            self._wait(seconds)
        if answer and answer.failure:
            error = KeylaneError(answer.failure)
            error.exit_status = answer.exit_status
            raise error
        if not answer and status is not None:
            how = f"signal {-status}" if status < 0 else f"status {status}"
            raise KeylaneError(f"the process that runs the project ended with {how}.")
        return answer

    def stop(self, seconds: float, limit: float) -> bool:
        """Wait that long for it to stop, and say whether it has. After `limit` it is killed."""
        if self._stop_asked_at is None:  # a second signal would cut its calls off
            self._stop_asked_at = time.monotonic()
            self._child.process.send_signal(signal.SIGTERM)
            self._close_input()  # or a debugger's prompt would use up the grace
        if not self._wait(seconds) and time.monotonic() < self._stop_asked_at + limit:
            return False
        self.kill()
        return True

    def kill(self) -> None:
        """Along with every process that it has started."""
        self._child.end(signal.SIGKILL)
        self._connection.close()
        self._close_input()

    def _pass_on_typing(self) -> None:
        """For `breakpoint()`. The child is out of Ctrl-C's reach, so it cannot read the terminal.

        Nor can this process in the background: it would be stopped.
        """
        with suppress(OSError):  # the terminal has gone, or the child does not read
            if (
                self._input
                and os.tcgetpgrp(STDIN) == os.getpgrp()
                and select.select([STDIN], [], [], 0)[0]
            ):
                os.write(self._input.fileno(), os.read(STDIN, select.PIPE_BUF))

    def _close_input(self) -> None:
        if self._input:
            self._input.close()
            self._input = None

    def _wait(self, seconds: float) -> bool:
        with suppress(TimeoutExpired):
            self._child.process.wait(seconds)
        return self._child.process.returncode is not None
