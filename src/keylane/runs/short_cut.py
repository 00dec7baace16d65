"""Keeps a worker's short runs, and moves those that are not so short to the general path."""

import asyncio
from collections import deque
from typing import Protocol

from keylane.messages.dispatch import Admit
from keylane.runs.entries import Row
from keylane.runs.execution import Execution
from keylane.runs.host import Host
from keylane.runs.lease import Lease
from keylane.runs.short_run import ShortRun, may_be_short


class GeneralPath(Host, Protocol):
    lease: Lease

    def execution(self, rows: list[Row], claim: int) -> Execution: ...
    def attend(self, execution: Execution) -> None: ...
    def quarantine(self, run_id: str, reason: str) -> None: ...


class ShortCut:
    def __init__(self, host: GeneralPath) -> None:
        self.host = host
        self.running: dict[str, ShortRun] = {}
        self._agents = {name for name, agent in host.project.agents.items() if may_be_short(agent)}
        self._ending: deque[tuple[asyncio.Future[None], ShortRun]] = deque()

    def take(self, rows: list[Row], claim: int) -> bool:
        """Begin the run here if nothing has happened to it yet. Says whether it did."""
        admission = rows[0]
        assert isinstance(admission, Admit)
        event = admission.event
        if len(rows) > 1 or event.retry_of or event.agent not in self._agents:
            return False
        run = ShortRun(self, self.host.project.agents[event.agent], admission, claim)
        self.running[event.run_id] = run
        run.begin()
        return True

    def ends(self, run: ShortRun, stored: asyncio.Future[None]) -> None:
        del self.running[run.run_id]
        self._ending.append((stored, run))

    def forget_stored(self) -> None:
        while self._ending and self._ending[0][0].done():
            stored, run = self._ending.popleft()
            run.call = None  # which refers back to the run, and would keep it in memory
            if refusal := stored.exception():
                self.host.quarantine(run.run_id, str(refusal))

    def detour(self, run: ShortRun) -> None:
        del self.running[run.run_id]
        self.host.attend(self._execution(run))

    def detour_slow(self, begun_before: int) -> None:
        """On the general path they get heartbeats, mail and a handover."""
        for run in [run for run in self.running.values() if run.call and run.began < begun_before]:
            self.detour(run)

    def lose_lease(self) -> None:
        unstored = [run for stored, run in self._ending if not stored.done()]
        for run in (*self.running.values(), *unstored):
            self._execution(run).lose_lease()

    def _execution(self, run: ShortRun) -> Execution:
        rows, begun = run.leave()
        execution = self.host.execution(rows, run.claim)
        execution.begun = begun
        run.pass_progress_to(execution.recorder.reporter.note_progress)
        return execution
