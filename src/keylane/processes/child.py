"""A parent's hold on one child: it passes on what that says, and ends it if it freezes."""

import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from keylane.local.process import ChildProcess
from keylane.processes.channel import FINISHED, Channel, Message
from keylane.processes.deaths import Death, death_of
from keylane.processes.launch import DUMP, LOOK, Launch

LINEAGE = "KEYLANE_LINEAGE"  # by which all that a child has started is found, and ended with it
CANNOT_START = (OSError, RuntimeError, MemoryError)
MIN_FREEZE_SECONDS = 5  # with a short lease too, a busy machine is no freeze
LAST_WORDS_SECONDS = 1
EXIT_SECONDS = 10  # for a child that has closed its channel

# Imports make little garbage, and looking for it takes a quarter of their time.
_START = "import gc; gc.disable(); from {} import main; gc.freeze(); gc.enable(); main()"


class Child:
    """`heard` and `ended` are called on a thread of its own. It never outlives this process."""

    silent = 0.0  # seconds. Those in which this process was frozen too do not count
    heard_at = math.inf  # by `time.monotonic`
    freeze_limit: float | None = None
    _interval = 0.25
    _finished = False  # it has said so. Users' code, too, can exit with status 0

    def __init__(
        self,
        module: str,
        kind: str,
        launch: Launch,
        heard: Callable[[Message], None],
        ended: Callable[[Death], None],
        *,
        with_input: bool = False,
    ) -> None:
        """One `with_input` reads this process's, unless that is a terminal, which would stop it."""
        mark = secrets.token_hex(16)
        marks = f"{launch.environ.get(LINEAGE, '')} {mark}".strip()
        launch = launch._replace(environ=launch.environ | {"KEYLANE_PROCESS": kind, LINEAGE: marks})
        self._launch, self._heard, self._ended = launch, heard, ended
        with ExitStack() as undo:
            self._dump = undo.enter_context(tempfile.TemporaryFile())
            ours, theirs = socket.socketpair()
            with theirs:
                undo.enter_context(ours)
                self._channel = Channel(ours)
                undo.callback(self._channel.close)
                descriptors = theirs.fileno(), self._dump.fileno()
                # `-P` keeps the working folder from hiding the standard library.
                code = _START.format(module)
                self._child = ChildProcess(
                    [sys.executable, "-P", "-c", code, *map(str, descriptors)],
                    stdin=None if with_input and not os.isatty(0) else subprocess.DEVNULL,
                    mark=mark,
                    pass_fds=descriptors,
                    env=launch.environ,
                    cwd=launch.cwd,
                )
            undo.callback(self._child.end, signal.SIGKILL)
            self.pid = self._child.process.pid
            self.send = self._channel.send
            self.send("launch", launch)
            threading.Thread(target=self._follow, name="child", daemon=True).start()
            undo.pop_all()

    def watch(self, lease: float, interval: float) -> None:
        """From now on it speaks at this interval, or else is frozen."""
        self.silent, self._interval = 0, interval
        self.freeze_limit = max(lease, MIN_FREEZE_SECONDS)

    def kill(self) -> None:
        self._child.process.kill()

    def _follow(self) -> None:
        process, frozen_for = self._child.process, None
        try:
            frozen_for = self._listen()
            if frozen_for:
                process.send_signal(DUMP)
            with suppress(subprocess.TimeoutExpired):
                process.wait(LAST_WORDS_SECONDS if frozen_for else EXIT_SECONDS)
        finally:
            status = self._child.end(signal.SIGKILL)
            self._channel.close()
            with self._dump as dump:
                dump.seek(0)
                stacks = dump.read().decode(errors="replace")
            death = death_of(status, stacks, self._launch.directory, frozen_for)
            self._ended(death._replace(clean=self._finished))

    def _listen(self) -> float | None:
        """Until it ends, or has frozen. Then this says for how long."""
        process = self._child.process
        with suppress(EOFError):
            # A process that it has forked may keep the channel open.
            while (said := self._channel.receive(self._interval)) is not None or (
                process.poll() is None
            ):
                self.silent = self.silent + self._interval if said is None else 0
                for message in said or ():
                    self.heard_at = time.monotonic()
                    self._finished |= message == FINISHED
                    if message != FINISHED:
                        self._heard(message)
                if self.freeze_limit and self.silent >= self.freeze_limit:
                    return self.freeze_limit
                if self.freeze_limit and self.silent > self._interval:
                    process.send_signal(LOOK)
        return None
