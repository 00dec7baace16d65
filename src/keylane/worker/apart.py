"""Runs that were on a worker that was lost. One of them may be why, so each goes on apart.

A suspect has a process to itself, under this worker's lease. If that process dies or freezes,
the suspect did it, and is quarantined. Only where a whole node was lost, which users' code does
not bring about, may those that find no process in time share one. Its loss convicts nobody.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import structlog

from keylane import metrics
from keylane.calls.overruns import interval_for
from keylane.clock import SECOND
from keylane.engine.lifecycle import quarantine_change
from keylane.errors import KeylaneError
from keylane.journal import entries as e
from keylane.journal.changes import Change, Move
from keylane.journal.receipts import SLOT_NOTICE, slot_receipt
from keylane.journal.record import DOES_NOT_FOLD, Record
from keylane.operations.decisions import quarantine_receipts
from keylane.processes.deaths import Death
from keylane.worker.host import WorkerHost
from keylane.worker.starter import Helper, Starter

IDLE_SECONDS = 5
OUTLIVING_SECONDS = 0.5  # whoever kills a whole node may come to the child first
FAILED_STARTS = 2  # in a row, after which the suspects go on in the worker itself
MAX_CRASHES = 5  # of a run that could not be tried apart
WAIT_SPAN = 300 * SECOND  # for which the receipt of a wait for a process holds

log = structlog.get_logger()


@dataclass(eq=False)
class Suspect:
    record: Record
    journal: str
    claim: int
    since: int
    report_at: int
    mail: tuple[int, str | None] = (0, None)
    lingering: bool = False

    @property
    def run_id(self) -> str:
        return self.record.event.run_id

    @property
    def may_share(self) -> bool:
        return not self.record.crashes and self.record.losses <= 1

    @property
    def was_in_the_stack(self) -> bool:
        """Such a run is tried first."""
        crashes, steps = self.record.crashes, self.record.steps
        functions = crashes[-1].detail.get("functions", ()) if crashes else ()
        return any(s.asked.name.rpartition(".")[2] in functions for s in steps if not s.finished)


class Apart:
    def __init__(
        self, host: WorkerHost, starter: Starter, go_on_here: Callable[[Suspect], None]
    ) -> None:
        self.host, self.starter, self._go_on_here = host, starter, go_on_here
        self._waiting: dict[str, Suspect] = {}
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
        if self._draining:
            self._give_back(suspect)
        elif suspect.was_in_the_stack:
            self._waiting = {suspect.run_id: suspect} | self._waiting
        else:
            self._waiting[suspect.run_id] = suspect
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
        # Their number doubles, so that many quick runs do not start many processes.
        ready = sum(each.ready and not each.shared for each in living)
        most = self.host.settings.max_processes + bool(overdue and not shared)
        wanted = min(ready + len(self._waiting), 2 * ready or 1, most)
        for _ in range(wanted - len(living) + bool(shared)):
            self.processes.add(ApartProcess(self))
        for process in living:
            process.ask_for_room()

    def started(self) -> None:
        self._failed_starts = 0
        self.share_out()

    def ended(self, process: "ApartProcess", death: Death) -> None:
        self.processes.discard(process)
        if not process.ready and (process.failure or not process.stopping):
            self._did_not_start(process.failure or f"it {death.cause}")
        elif process.runs:
            self._judging.add(task := asyncio.create_task(self._judge(process, death)))
            task.add_done_callback(self._judging.discard)
        self.share_out()

    def _did_not_start(self, cause: str) -> None:
        """As when the project's import or lifespan takes a port, which the worker already has."""
        log.error("a process for runs that go on apart did not start", cause=cause)
        self._failed_starts += 1
        if self._failed_starts < FAILED_STARTS or any(each.ready for each in self.processes):
            return
        waiting, self._waiting, self._failed_starts = self._waiting, {}, 0
        for suspect in waiting.values():
            if len(crashes := suspect.record.crashes) < MAX_CRASHES:
                self._go_on_here(suspect)
                continue
            reason = (
                f"it was on {len(crashes)} workers whose process was lost, and no process starts "
                f"in which to try it alone. The last {crashes[-1].detail['cause']}"
            )
            self._quarantine(suspect.record, reason, "")

    async def _judge(self, process: "ApartProcess", death: Death) -> None:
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
            reason = f"after it had lost a worker, a process that ran nothing else {death.cause}"
            self._quarantine(record, reason, death.stack)

    def _quarantine(self, record: Record, reason: str, stack: str) -> None:
        at = max(self.host.now(), record.last_at + 1)
        stacks = [e.Traceback(at, "its process", stack)] if stack else []
        change = quarantine_change(record.event.run_id, at, [reason], stacks)
        change.outgoing = quarantine_receipts(record, at)
        self.commit(change)


class ApartProcess(Helper):
    """Its commits and queries pass through the worker, so it needs no connection and no lease."""

    module = "keylane.worker.apart_process"
    shared = False
    idle_since = 0
    _free = True  # it has said that nothing of its last run is left
    _asked_for_room = False

    def __init__(self, apart: Apart) -> None:
        self._apart, self._host = apart, apart.host
        self.runs: dict[str, Suspect] = {}
        self._answering: set[asyncio.Future[Any]] = set()
        super().__init__(apart.starter)
        self.send("host", self._host.worker)

    @property
    def idle(self) -> bool:
        return self.ready and self._free and not (self.runs or self.stopping)

    def give(self, suspect: Suspect) -> None:
        self.runs[suspect.run_id] = suspect
        self._free = self._asked_for_room = False
        host = self._host
        self.send("take", suspect.journal, suspect.claim, host.lease.clock_offset, host.names)
        self.send("notify", suspect.run_id, suspect.claim, *suspect.mail)

    def ask_for_room(self) -> None:
        """Its run then goes back to the worker as soon as it is cleared."""
        if self.runs and not (self.shared or self._asked_for_room):
            self._asked_for_room = True
            self.send("make_room")

    def lose_lease(self) -> None:
        if not self.runs:
            self.stop()
        self.runs, self.stopping = {}, True
        self.send("lose_lease")

    def on_ready(self) -> None:
        super().on_ready()
        assert self.child
        lease = self._host.lease_seconds
        self.child.watch(lease, interval_for(lease))
        self.idle_since = self._host.now()
        self._apart.started()

    def on_free(self, clean: bool) -> None:
        """What one suspect has left running must not convict the next."""
        if not self.runs:
            self._free, self.idle_since = True, self._host.now()
            if self.shared or not clean:
                self.stop()
            self._apart.share_out()

    def on_commit(self, number: int, change: Change) -> None:
        if suspect := self.runs.get(change.run_id):
            suspect.lingering = getattr(change.move, "state", None) == "lingering" or (
                suspect.lingering and not change.move
            )
            if change.move and not suspect.lingering:
                del self.runs[change.run_id]
        self._answer(number, self._host.commit(change))

    def on_query(self, number: int, name: str, parameters: dict[str, object]) -> None:
        self._answer(number, asyncio.create_task(self._host.pool.query(name, **parameters)))

    def on_confirm_lease(self, number: int) -> None:
        if not self.stopping:
            self._answer(number, asyncio.create_task(self._host.confirm_lease()))

    def _answer(self, number: int, work: asyncio.Future[Any]) -> None:
        def answer(_: object) -> None:
            self._answering.discard(work)
            if not work.cancelled():
                error = work.exception()
                self.send("answer", number, None if error else work.result(), error)

        self._answering.add(work)
        work.add_done_callback(answer)

    def on_end(self, death: Death) -> None:
        for work in list(self._answering):
            work.cancel()
        self._apart.ended(self, death)
