"""The worker role, as its node sees it: a child process, which is replaced when it is lost.

Users' code runs only there and in that process's own children, so it cannot end another role.
"""

import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from keylane import errors, metrics
from keylane.calls.overruns import interval_for
from keylane.errors import KeylaneError
from keylane.processes.channel import Message
from keylane.processes.child import CANNOT_START, Child
from keylane.processes.deaths import Death
from keylane.processes.launch import Launch, launch_for
from keylane.processes.metrics import ChildMetrics
from keylane.project.sources import Snapshot
from keylane.settings import Settings
from keylane.store import outbox

if TYPE_CHECKING:
    from prometheus_client import Metric

    from keylane.project.model import Project

TICK_SECONDS = 0.25
METRICS_SECONDS = 1
LONGEST_PAUSE = 30  # between starts that fail

log = structlog.get_logger()


class _Process:
    ready = was_ready = False
    working = False  # its lifespan is entered
    retiring = False
    stopping = False
    worker: int | None = None  # its lease
    failure: KeylaneError | None = None
    of_lifespan = False  # that failure
    death: Death | None = None

    def __init__(self, launch: Launch, counts: ChildMetrics, changed: threading.Event) -> None:
        self._counts, self._changed = counts, changed
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._lease = 0.0
        self.counted = threading.Event()
        module = "keylane.worker.service"
        self.child = Child(module, "worker", launch, self._heard, self._ended, with_input=True)

    def start(self, settings: Settings) -> None:
        self._lease = settings.lease_seconds
        self.child.send("start")

    def stop(self) -> None:
        self.stopping = True
        self.child.send("stop")

    def answer(self) -> Message:
        """To the last request. It wakes now and then, so that a stop signal gets through."""
        while True:
            with suppress(queue.Empty):
                if answer := self._answers.get(timeout=1):
                    return answer
                raise self.error()

    def error(self) -> KeylaneError:
        assert self.death
        lines = f"The process that runs the project {self.death.cause}.", self.death.stack
        return self.failure or KeylaneError("\n".join(filter(None, lines)))

    def _heard(self, message: Message) -> None:
        match message:
            case ("alive", ready):
                self.ready, self.was_ready = ready, self.was_ready or ready
                if not self.working:
                    self.working = True
                    self.child.watch(self._lease, interval_for(self._lease))
            case ("outbox", True):
                outbox.hurry()
            case ("outbox", False):
                outbox.outbox_written.set()
            case ("leased", worker):
                self.worker = worker
            case ("metrics", families):
                self._counts.update(self, families)
                self.counted.set()
            case ("retiring",):
                self.retiring = True
                self._changed.set()
            case ("failed", kind, text, exit_status):
                self.failure, self.of_lifespan = _error(kind, text), kind == "LifespanFailed"
                self.failure.exit_status = exit_status
            case _:
                self._answers.put(message)

    def _ended(self, death: Death) -> None:
        self.death, self.ready = death, False
        self._counts.forget(self)
        self._answers.put(())
        self.counted.set()
        self._changed.set()


def _error(kind: str, text: str) -> KeylaneError:
    known: Any = getattr(errors, kind, KeylaneError)
    error: KeylaneError = known.__new__(known)
    error.args = (text,)
    return error


class Supervisor:
    """A `Service`. It starts its first process at once, so that the import overlaps the node's."""

    name = "worker"

    def __init__(self, directory: Path, hash_seed: int, snapshot: Snapshot | None = None) -> None:
        self._launch = launch = launch_for(directory, hash_seed, snapshot)
        self._counts = ChildMetrics()
        self._changed = threading.Event()
        self._current: _Process | None = _Process(launch, self._counts, self._changed)
        self._first = self._current
        self._retiring: list[_Process] = []
        self._project: Project | None = None
        self._ailing = False  # it froze or did not start, and no successor works yet
        self._pause = self._start_at = 0.0

    def load(self) -> "Project":
        """Wait for the import, and raise what is wrong with it. This project has no code."""
        if not self._project:
            _, outline, snapshot = self._first.answer()
            self._launch = self._launch._replace(snapshot=snapshot)
            self._project = outline.project()
        assert self._project
        return self._project

    def prepare(self, settings: Settings) -> None:
        """Raise what the worker would refuse of these settings."""
        self._settings = settings
        self._first.child.send("prepare", settings)
        self._first.answer()

    @property
    def entering(self) -> bool:
        """Until the project's lifespan is first open."""
        return not self._first.working

    @property
    def ready(self) -> bool:
        return bool((process := self._current) and process.ready and self.well)

    @property
    def well(self) -> bool:
        """False from when it has failed to advance for half a lease, until a successor works."""
        process = self._current
        if process and process.working and not process.death:
            return process.child.silent < self._settings.lease_seconds / 2
        return not (self._ailing or (process and process.death and process.death.froze))

    def collect(self) -> "list[Metric]":
        """The metrics of the whole node."""
        working = [each for each in self._processes() if each.working and not each.death]
        for process in working:
            process.counted.clear()
            process.child.send("metrics")
        for process in working:
            process.counted.wait(METRICS_SECONDS)
        return self._counts.collect()

    def close(self) -> None:
        for process in self._processes():
            process.child.kill()

    def run(self, stop: threading.Event) -> None:
        from keylane.worker.losses import Losses

        self._losses = Losses(self._settings)
        self._first.start(self._settings)
        while self._processes() or not stop.is_set():
            self._changed.clear()
            for process in self._processes():
                self._tend(process, stop.is_set())
            if not (self._current or stop.is_set()) and time.monotonic() >= self._start_at:
                self._replace()
            if self._processes() or not stop.is_set():
                self._changed.wait(min(TICK_SECONDS, interval_for(self._settings.lease_seconds)))
        self._losses.wait()

    def _processes(self) -> list[_Process]:
        return [*self._retiring, *filter(None, [self._current])]

    def _tend(self, process: _Process, stopping: bool) -> None:
        child, lease = process.child, self._settings.lease_seconds
        if process.death:
            self._bury(process, process.death)
        elif stopping and not process.stopping:
            process.stop()
        elif process.retiring and process is self._current:
            self._stop_retiring()  # so that their threads stay bounded
            self._retiring, self._current = [*self._retiring, process], None
        elif process.worker and time.monotonic() > child.heard_at + lease / 4:
            self._losses.keep_lease(process.worker, 2 * (child.freeze_limit or lease))
        if process is self._current and process.working and not process.death:
            self._ailing = False
            self._pause = 0 if process.was_ready else self._pause

    def _stop_retiring(self) -> None:
        """Until then, one that is being replaced gives its calls as long as they need."""
        for process in self._retiring:
            process.stop()

    def _bury(self, process: _Process, death: Death) -> None:
        self._ailing |= death.froze
        self._retiring = [each for each in self._retiring if each is not process]
        self._current = None if process is self._current else self._current
        if not process.working and not process.stopping:
            if process is self._first:
                raise process.error()
            self._did_not_start(str(process.error()))
        elif process.failure and not process.of_lifespan:
            raise process.failure
        elif process.failure:
            log.error("the worker is started again", cause=str(process.failure))
            self._hold_back()
        elif not death.clean:
            self._lost(process, death)
            if not process.was_ready:
                self._hold_back()

    def _lost(self, process: _Process, death: Death) -> None:
        metrics.LOST_PROCESSES.labels("worker").inc()
        stack = {"exception": death.stack} if death.stack else {}
        pid = process.child.pid
        log.error("the worker's process was lost", pid=pid, cause=death.cause, **stack)
        if process.worker:
            self._losses.release(process.worker, death)

    def _replace(self) -> None:
        try:
            self._current = _Process(self._launch, self._counts, self._changed)
        except CANNOT_START as error:
            self._did_not_start(str(error))
            return
        self._current.child.send("prepare", self._settings)
        self._current.start(self._settings)

    def _did_not_start(self, cause: str) -> None:
        log.error("the worker did not start again", cause=cause)
        self._stop_retiring()  # it may hold what the lifespan needs
        self._ailing = not self._retiring
        self._hold_back()

    def _hold_back(self) -> None:
        self._pause = min(2 * self._pause or 1, LONGEST_PAUSE)
        self._start_at = time.monotonic() + self._pause
