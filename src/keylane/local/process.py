"""A server as a child process that cannot outlive its parent."""

import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from keylane.errors import KeylaneError
from keylane.local.files import explain_disk_errors, try_lock

START_SECONDS = 120
STOP_SECONDS = 30
POLL_SECONDS = 0.02
LOG_LINES_SHOWN = 8
# For those that have left the group, as GNU `timeout` and `setsid` do. It needs Linux's /proc.
_KILL_MARKED = (
    'for file in $(grep -lasF -e "$1" /proc/[0-9]*/environ); '
    'do file=${file%/*}; kill -s KILL "${file##*/}"; done'
)


def run_at_exit(script: str, *arguments: str | Path) -> subprocess.Popen[bytes]:
    """A shell that runs `script` when its pipe closes: at the end of a `with`, or of this process.

    It leads a process group of its own, so Ctrl-C does not reach it.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP QUIT TERM; read _; {script}", "keylane", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
        env={"PATH": f"{os.environ.get('PATH', '')}:{os.defpath}"},  # with no mark
    )


class ChildProcess:
    """A child that is sent `orphan_signal` when this process ends, however it ends.

    It joins the process group of a watcher, which signals that group. Ctrl-C reaches neither,
    so the parent decides in which order things stop. Every process that has the `mark` in its
    environment is killed too.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        orphan_signal: signal.Signals = signal.SIGKILL,
        stdin: int | None = subprocess.DEVNULL,
        mark: str = "",
        **options: Any,
    ) -> None:
        script = f"kill -s {orphan_signal.name.removeprefix('SIG')} 0"
        self._watcher = run_at_exit(f"{_KILL_MARKED}; {script}" if mark else script, mark)
        try:
            self.process = subprocess.Popen(
                command, stdin=stdin, process_group=self._watcher.pid, **options
            )
        except BaseException:
            self._watcher.communicate()
            raise

    def end(self, stop_signal: signal.Signals, timeout: float = STOP_SECONDS) -> int:
        """Signal the child, kill it if it takes too long, and give its exit status."""
        self.process.send_signal(stop_signal)
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
        if self._watcher.returncode is None:
            self._watcher.communicate()
        return self.process.wait()


class Server(ABC):
    """Kafka or PostgreSQL, with its data in `folder`. It can be started again after any end."""

    name: ClassVar[str]
    stop_signal: ClassVar[signal.Signals]
    orphan_signal: ClassVar[signal.Signals]

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.log = self.folder / "log"
        self._child: ChildProcess | None = None
        self._lock: IO[bytes] | None = None

    @abstractmethod
    def _launch(self) -> None:
        """Prepare the data if it is new, and `_spawn` the server."""

    @abstractmethod
    def _is_ready(self) -> bool: ...

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} was never started"
        return self._child.process.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def launch(self) -> None:
        """Start without waiting, as the members of a cluster must."""
        self.stop()
        with explain_disk_errors(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self.folder / "lock").open("wb") as self._lock:
                self._await_lock(self._lock)
                if self.log.exists():
                    self.log.replace(self.folder / "log.previous")
                self._launch()

    def wait_ready(self) -> None:
        self._wait_for(self._is_ready)

    def _wait_for(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        try:
            while not is_ready():
                if not self.running:
                    raise self.failure("ended while starting")
                if time.monotonic() > deadline:
                    raise self.failure(f"did not answer within {START_SECONDS} s")
                time.sleep(POLL_SECONDS)
        except BaseException:
            self._end(self.orphan_signal)
            raise

    def stop(self) -> None:
        self._end(self.stop_signal)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def failure(self, what: str) -> KeylaneError:
        lines = self.log.read_text(errors="replace").splitlines()
        # Indented lines are the frames of Java's stack traces.
        causes = [line for line in lines if not line.startswith("\t")][-LOG_LINES_SHOWN:]
        return KeylaneError("\n  ".join([f"Embedded {self.name} {what}. See {self.log}", *causes]))

    def _end(self, stop_signal: signal.Signals) -> int | None:
        return self._child.end(stop_signal) if self._child else None

    def _await_lock(self, lock: IO[bytes]) -> None:
        """Every process of the server inherits the lock, so it is free once they all have gone."""
        deadline = time.monotonic() + STOP_SECONDS
        while not try_lock(lock):
            if time.monotonic() > deadline:
                raise KeylaneError(f"Another {self.name} is still using {self.folder}. Stop it.")
            time.sleep(POLL_SECONDS)

    def _spawn(
        self, command: Sequence[str | Path], keep_open: Sequence[int] = (), **options: Any
    ) -> ChildProcess:
        assert self._lock
        with self.log.open("ab") as log:
            try:
                self._child = ChildProcess(
                    command,
                    self.orphan_signal,
                    stdout=log,
                    stderr=log,
                    pass_fds=(self._lock.fileno(), *keep_open),
                    **options,
                )
            except OSError as error:
                raise KeylaneError(f"Cannot run {command[0]}: {error.strerror}.") from None
        return self._child

    def _format_data(self, command: Sequence[str | Path], **options: Any) -> None:
        """Run the program that makes a new data folder."""
        child = self._spawn(command, **options)
        try:
            status = child.process.wait()
        finally:
            child.end(signal.SIGKILL)
        if status:
            raise self.failure("could not make its data folder")
