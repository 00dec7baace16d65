"""Keeps the node of `keylane dev` on the latest version of the project that works.

Each version gets a process of its own, since imports cannot be undone: they register metrics and
tables, start threads, and may hang or exit.
"""

import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self

import structlog

from keylane.cli.changes import Changes
from keylane.cli.output import emit_line
from keylane.errors import KeylaneError
from keylane.local.node_process import NodeProcess
from keylane.project.sources import Snapshot
from keylane.settings import Settings

TICK_SECONDS = 0.1
STOP_SECONDS = 65  # besides the grace for calls in flight
START_SECONDS = 30  # for a new version, on top of twice what the last good one took
PATIENT_SECONDS = 5  # after this long a stop is explained, and a start gives way to an edit

log = structlog.get_logger()


_GiveUp = Callable[[float], bool]  # is told how long an answer has been awaited


def _never(_: float) -> bool:
    return False


class _Superseded(Exception):
    """The project has changed again."""


class Reloader:
    def __init__(self, given: Settings) -> None:
        self._directory = given.directory
        self._hash_seed = given.hash_seed
        self._stop_limit = given.grace_seconds + STOP_SECONDS
        self._changes = Changes(self._directory)
        self._good = self._changes.take()
        self._variables: dict[str, str] = {}
        self._tend: Callable[[], None] = lambda: None
        self._live: NodeProcess | None = None  # it was told to start, and may have work
        self._next: NodeProcess | None = None
        self._warnings: list[str] = []
        self._start_took = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def load(self) -> None:
        """Import the first version. This needs no service, and raises if it is invalid."""
        self._load(self._good, _never)

    def start(self, settings: Settings, tend: Callable[[], None]) -> str:
        """Run it, and give its HTTP address. `tend` is called often, whatever is waited for."""
        self._variables, self._tend = dict(settings.variables), tend
        self._check(_never, replacing=False)
        address = self._start(_never)
        self._variables["KEYLANE_HTTP_ADDRESS"] = address  # its port may have been 0
        self._announce()
        return address

    def follow(self) -> NoReturn:
        """Reload at each change. Raises if the live node fails."""
        while True:
            if self._changes.pending():
                self._reload(self._changes.take())
            elif self._live:
                self._live.receive(TICK_SECONDS)
            else:
                time.sleep(TICK_SECONDS)
            self._tend()

    def stop(self) -> None:
        self._tend = lambda: None
        self._drop_next()
        self._stop_live()

    def _reload(self, snapshot: Snapshot) -> None:
        if self._live and snapshot == self._good:
            emit_line(f"Deployment {snapshot.deployment} is live.")
            return
        try:
            self._replace(snapshot, START_SECONDS + 2 * self._start_took)
        except _Superseded:
            self._restore()
        except KeylaneError as error:
            print(f"keylane: {error}", file=sys.stderr)
            if snapshot != self._good:
                self._restore()
            if self._live:
                emit_line(f"Not reloaded. Deployment {self._good.deployment} keeps running.")
        else:
            self._good = snapshot
            self._announce()

    def _restore(self) -> None:
        """Start the last good version again, if it was stopped for one that did not start."""
        try:
            if not self._live:
                self._replace(self._good, float("inf"))
        except _Superseded:
            pass
        except KeylaneError as error:
            print(f"keylane: {error}", file=sys.stderr)
            emit_line("The last good deployment did not start either. Waiting for a change.")

    def _replace(self, snapshot: Snapshot, limit: float) -> None:
        """The old node stops first: its port, and whatever its lifespan holds, cannot be shared."""

        def edited(waited: float) -> bool:
            """With no old node at work, an edit waits for this one unless it seems to hang."""
            return (old is not None or waited > PATIENT_SECONDS) and self._changes.pending()

        def edited_or_late(waited: float) -> bool:
            if waited > limit:
                raise KeylaneError(
                    f"the project was not ready after {limit:.0f} s. If its lifespan needs longer, "
                    "start `keylane dev` again."
                )
            return waited > PATIENT_SECONDS and self._changes.pending()

        old = self._live
        try:
            self._load(snapshot, edited)
            self._check(edited, replacing=True)
        except (KeylaneError, _Superseded):
            self._drop_next()
            raise
        self._stop_live()
        try:
            self._start(edited_or_late)
        except (KeylaneError, _Superseded):
            self._stop_live()
            raise

    def _load(self, snapshot: Snapshot, superseded: _GiveUp) -> None:
        self._next = NodeProcess(self._hash_seed)
        self._warnings = self._ask(self._next, (self._directory, snapshot), superseded)

    def _check(self, superseded: _GiveUp, *, replacing: bool) -> None:
        assert self._next
        self._ask(self._next, (self._variables, replacing), superseded)

    def _start(self, superseded: _GiveUp) -> str:
        assert self._next
        self._live, self._next = self._next, None
        began = time.monotonic()
        address: str = self._ask(self._live, None, superseded)
        self._start_took = time.monotonic() - began
        return address

    def _ask(self, node: NodeProcess, request: object, superseded: _GiveUp) -> Any:
        began = time.monotonic()
        node.send(request)
        while not (answer := node.receive(TICK_SECONDS)):
            self._tend()
            if superseded(time.monotonic() - began):
                raise _Superseded
        return answer.value

    def _drop_next(self) -> None:
        if self._next:
            self._next.kill()
            self._next = None

    def _stop_live(self) -> None:
        explain_at = time.monotonic() + PATIENT_SECONDS
        while self._live and not self._live.stop(TICK_SECONDS, self._stop_limit):
            self._tend()
            if time.monotonic() > explain_at:
                log.info("waiting for calls in flight and the lifespan to end")
                explain_at = float("inf")
        self._live = None

    def _announce(self) -> None:
        for warning in self._warnings:
            emit_line(f"warning: {warning}")
        emit_line(f"Deployment {self._good.deployment} is live.")
