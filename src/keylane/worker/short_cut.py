"""Keeps a worker's short runs, and moves those that are not so short to the general path."""

import asyncio
from collections import deque
from typing import Protocol

import msgspec

from keylane.engine.execution import Execution
from keylane.engine.host import Host
from keylane.engine.step import Step
from keylane.journal.changes import Change
from keylane.journal.entries import Row, decode_journal
from keylane.messages.dispatch import Admit
from keylane.worker.fast_path import ShortRun, may_be_short
from keylane.worker.lease import Lease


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
        self._ending: deque[tuple[asyncio.Future[None], ShortRun, ShortRun | None]] = deque()
        # Runs whose attempt is on its way, with the end of the run before them.
        self._ahead: dict[str, ShortRun] = {}

    def take(self, rows: list[Row], claim: int, successor: str | None) -> bool:
        """Begin the run here if nothing has happened to it yet. Says whether it did."""
        if len(rows) > 1 or not (run := self._short_run(rows[0])):
            return False
        self._hold(run, claim, successor)
        run.begin()
        return True

    def take_begun(self, rows: list[Row], claim: int, successor: str | None) -> bool:
        """Make the run's call if its claim stored the attempt. Says whether it did."""
        admission = rows[0]
        assert isinstance(admission, Admit)
        run = self._ahead.get(admission.event.run_id)
        if not run or rows[1:2] != [run.checkpoint]:
            return False
        self._hold(run, claim, successor)
        run.make_call(attempt_stored=True)
        return True

    def _short_run(self, admission: Row) -> ShortRun | None:
        assert isinstance(admission, Admit)
        event = admission.event
        if event.retry_of or event.restored_at or event.agent not in self._agents:
            return None
        return ShortRun(self, self.host.project.agents[event.agent], admission)

    def _hold(self, run: ShortRun, claim: int, successor: str | None) -> None:
        run.claim, run.successor = claim, successor
        self.running[run.run_id] = run

    def end(self, run: ShortRun, ending: Change) -> None:
        del self.running[run.run_id]
        if (successor := self._successor_of(run)) and (attempt := successor.attempt()):
            ending.successor = attempt
            self._ahead[successor.run_id] = successor
        self._ending.append((self.host.commit(ending), run, successor))

    def _successor_of(self, run: ShortRun) -> ShortRun | None:
        try:
            return self._short_run(*decode_journal([run.successor])) if run.successor else None
        except (msgspec.DecodeError, RecursionError, AssertionError):  # its claim quarantines it
            return None

    def forget_stored(self) -> None:
        while self._ending and self._ending[0][0].done():
            stored, run, successor = self._ending.popleft()
            if successor:
                self._ahead.pop(successor.run_id, None)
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

    def lose_lease(self) -> list[Step]:
        unstored = [run for stored, run, _ in self._ending if not stored.done()]
        runs = *self.running.values(), *unstored
        return [step for run in runs for step in self._execution(run).lose_lease()]

    def _execution(self, run: ShortRun) -> Execution:
        rows, begun = run.leave()
        execution = self.host.execution(rows, run.claim)
        execution.begun = begun
        run.pass_progress_to(execution.recorder.reporter.note_progress)
        return execution
