"""Runs that were on a worker that was lost. One of them may be why, so each goes on apart.

A suspect has a process to itself, under this worker's lease. If that process dies or freezes,
the suspect did it, and is quarantined. Only where a whole node was lost, which users' code does
not bring about, may those that find no process in time share one. Its loss convicts nobody.
"""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from statistics import median
from typing import Any

import msgspec
import structlog

from keylane import metrics
from keylane.clock import SECOND
from keylane.engine.lifecycle import quarantine_change
from keylane.errors import KeylaneError
from keylane.journal import entries as e
from keylane.journal.changes import Change, Move
from keylane.journal.receipts import SLOT_NOTICE, slot_receipt
from keylane.journal.record import DOES_NOT_FOLD, Record
from keylane.operations.decisions import quarantine_receipts
from keylane.processes.deaths import Death
from keylane.worker.apart_link import ApartProcess
from keylane.worker.host import WorkerHost
from keylane.worker.starter import Starter
from keylane.worker.suspects import Suspect
from keylane.worker.trials import Trials

IDLE_SECONDS = 5
OUTLIVING_SECONDS = 0.5  # whoever kills a whole node may come to the child first
FAILED_STARTS = 2  # in a row, after which the suspects go on in the worker itself
CONVICTED = "after it had lost a worker, a process that ran nothing else"
WAIT_SPAN = 300 * SECOND  # for which the receipt of a wait for a process holds

log = structlog.get_logger()


class Apart:
    def __init__(self, host: WorkerHost, starter: Starter, trials: Trials) -> None:
        self.host, self.starter, self._trials = host, starter, trials
        self._waiting: OrderedDict[str, Suspect] = OrderedDict()
        self.processes: set[ApartProcess] = set()
        self._judging: set[asyncio.Task[None]] = set()
        self._failed_starts = 0
        self._draining = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._judging or any(each.runs for each in self.processes))

    def slots_used(self) -> int:
        executing = (run for process in self.processes for run in process.runs.values())
        return len(self._waiting) + sum(not run.lingering for run in executing)

    def take(self, record: Record, journal: str, claim: int) -> None:
        now = self.host.now()
        suspect = Suspect(record, journal, claim, now, now + SLOT_NOTICE)
        if note := record.conviction:
            self._quarantine(record, f"{CONVICTED} {note.detail['cause']}", "")
        elif self._draining:
            self._give_back(suspect)
        else:
            self._waiting[suspect.run_id] = suspect
            self._waiting.move_to_end(suspect.run_id, last=not suspect.was_in_the_stack)
        if len(self._waiting) <= self.host.settings.max_processes:  # it looks at them all
            self.share_out()

    def notify(self, run_id: str, claim: int, count: int, request: str | None) -> None:
        if (suspect := self._waiting.get(run_id)) and suspect.claim == claim:
            suspect.mail = count, request
            if request == "force" or (request == "cancel" and not suspect.record.cancel):
                self._give_back(self._waiting.pop(run_id))  # its next claim may just end it
        for process in self.processes:
            if run_id in process.runs:
                process.send("notify", run_id, claim, count, request)

    def tell(self, *message: Any) -> None:
        for process in self.processes:
            process.send(*message)

    def drain(self) -> None:
        self._draining = True
        while self._waiting:
            self._give_back(self._waiting.popitem()[1])
        self.tell("drain")

    def lose_lease(self) -> list[asyncio.Future[None]]:
        """Each process stores its late results, and ends. These say when."""
        self._draining = True
        self._waiting.clear()
        for task in self._judging:
            task.cancel()
        for process in self.processes:
            process.lose_lease()
        return [process.gone for process in self.processes]

    def _give_back(self, suspect: Suspect) -> None:
        self.commit(Change(suspect.run_id, move=Move(suspect.run_id, "ready")))

    def commit(self, change: Change) -> None:
        self.host.commit(change).add_done_callback(asyncio.Future.exception)  # the writer logs it

    def report(self, now: int) -> None:
        """Called at intervals."""
        self.share_out()
        receipts = []
        for suspect in self._waiting.values():
            if suspect.report_at <= now and suspect.record.seed:
                suspect.report_at = now + WAIT_SPAN // 2
                agent = suspect.record.event.agent
                receipts.append(slot_receipt(agent, suspect.run_id, now, now + WAIT_SPAN))
        if receipts:
            self.commit(Change("", outgoing=receipts))
        for process in self.processes:
            if process.idle and now - process.idle_since > IDLE_SECONDS * SECOND:
                process.stop()

    def share_out(self) -> None:
        if self._trials.open:
            self._trials.advance(self._waiting, self.share_out)
            return
        if not self._waiting:
            return
        living = [each for each in self.processes if not each.stopping]
        shared = next((each for each in living if each.shared), None)
        late = self.host.now() - self.host.lease_seconds * SECOND
        overdue = [run for run in self._waiting.values() if run.since < late and run.may_share]
        if overdue and (shared := shared or next((each for each in living if each.idle), None)):
            shared.shared = True
            for suspect in overdue:
                shared.give(self._waiting.pop(suspect.run_id))
        for process in living:
            if self._waiting and process.idle and not process.shared:
                process.give(self._waiting.pop(next(iter(self._waiting))))
        if not self._waiting:
            return
        own = [each for each in living if not each.shared]
        most = self.host.settings.max_processes + bool(overdue and not shared)
        for _ in range(min(self._wanted(own), most) - len(own)):
            self.processes.add(ApartProcess(self))
        for process in own:
            process.ask_for_room()

    def _wanted(self, processes: list[ApartProcess]) -> int:
        """Their number doubles for as long as the queue would outlast the start of another."""
        if not (ready := [each for each in processes if each.ready]):
            return 1
        queued = len(self._waiting) * median(each.pace for each in ready) / len(ready)
        if queued < min(each.start_took for each in ready):
            return len(ready)
        return len(ready) + min(len(ready), len(self._waiting))

    def started(self) -> None:
        self._failed_starts = 0
        self.share_out()

    def ended(self, process: ApartProcess, death: Death) -> None:
        self.processes.discard(process)
        if not process.ready and (process.failure or not process.stopping):
            self._failed_starts += FAILED_STARTS if process.timed_out else 1
            self._did_not_start(process.failure or f"it {death.cause}")
        elif process.runs:
            self._judging.add(task := asyncio.create_task(self._judge(process, death)))
            task.add_done_callback(self._judging.discard)
        self.share_out()

    def _did_not_start(self, cause: str) -> None:
        """As when the project's import or lifespan takes a port, which the worker already has."""
        log.error("a process for runs that go on apart did not start", cause=cause)
        if self._failed_starts >= FAILED_STARTS and not any(each.ready for each in self.processes):
            self._failed_starts = 0
            self._trials.begin(self._waiting)

    async def _judge(self, process: ApartProcess, death: Death) -> None:
        await asyncio.sleep(OUTLIVING_SECONDS)
        runs, host = list(process.runs), self.host
        detail: dict[str, Any] = {"worker": host.worker, "last_seen": host.now()}
        if not process.failure:
            detail |= {"cause": death.cause, "functions": death.functions}
            metrics.LOST_PROCESSES.labels("apart").inc()
        log.error(
            "a process of runs that go on apart was lost",
            runs=runs,
            cause=process.failure or death.cause,
            **({"exception": death.stack} if death.stack else {}),
        )
        guilty = not (process.shared or process.failure)
        note = msgspec.json.encode(e.Note(1, host.now(), "lease_lost", detail))
        for run_id in runs:
            self.commit(Change(run_id, note, move=None if guilty else Move(run_id, "ready")))
        if guilty:
            await host.writer.settled()
            record = process.runs[runs[0]].record
            with suppress(KeylaneError, msgspec.DecodeError, *DOES_NOT_FOLD):
                record = Record(await host.journal(runs[0]))
            reason = f"{CONVICTED} {death.cause}"
            self._quarantine(record, reason, death.stack)

    def _quarantine(self, record: Record, reason: str, stack: str) -> None:
        at = max(self.host.now(), record.last_at + 1)
        stacks = [e.Traceback(at, "its process", stack)] if stack else []
        change = quarantine_change(record.event.run_id, at, [reason], stacks)
        change.outgoing = quarantine_receipts(record, at)
        self.commit(change)
