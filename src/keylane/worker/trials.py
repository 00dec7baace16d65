"""Suspects in the worker's own process, for when no other starts, as if a lifespan takes a port.

To try one alone here stops all other work. So only those wait for it that have now lost two
workers' processes, which one stray kill does not explain.
"""

import asyncio
from collections.abc import Callable

import msgspec

from keylane.engine.execution import Execution
from keylane.journal.changes import Change
from keylane.journal.entries import Note, decode_journal
from keylane.store.arguments import SEPARATOR
from keylane.worker.executions import Executions
from keylane.worker.fast_path import FastPath
from keylane.worker.host import WorkerHost
from keylane.worker.suspects import Suspect


class Trials:
    open = False  # the worker claims nothing meanwhile
    _noting: asyncio.Future[None] | None = None  # its code may crash before anything else is stored

    def __init__(self, host: WorkerHost, engine: Executions, fast: FastPath) -> None:
        self._host, self._engine, self._fast = host, engine, fast

    def begin(self, waiting: dict[str, Suspect]) -> None:
        """Those that are to be tried stay in `waiting`."""
        for suspect in [each for each in waiting.values() if len(each.record.crashes) < 2]:
            self._start(waiting.pop(suspect.run_id), lambda: None)
        if waiting:
            self.open = True
            for execution, _ in self._engine.owned.values():
                execution.leave()

    def advance(self, waiting: dict[str, Suspect], again: Callable[[], None]) -> None:
        """Start the next, if nothing else runs here. `again` is called when that is over."""
        if self._noting or self._engine.tasks or self._fast.running:
            return
        if not waiting:
            self.open = False
            self._host.writer.claim()
            return
        suspect = waiting.pop(next(iter(waiting)))
        note = msgspec.json.encode(Note(1, self._host.now(), "tried_alone", {}))

        def start(_: object) -> None:
            self._start(suspect, again).leave_when_cleared()
            self._noting = None

        self._noting = self._host.commit(Change(suspect.run_id, note))
        self._noting.add_done_callback(start)

    def _start(self, suspect: Suspect, ended: Callable[[], None]) -> Execution:
        engine = self._engine
        execution = engine.create(decode_journal(suspect.journal.split(SEPARATOR)))
        execution.recorder.journal_bytes = len(suspect.journal.encode())
        engine.start(execution, suspect.claim).add_done_callback(lambda _: ended())
        engine.notify(suspect.run_id, suspect.claim, *suspect.mail)
        return execution
