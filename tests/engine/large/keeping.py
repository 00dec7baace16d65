"""Workers on the sandbox's store that let large runs rest, under a clock that only a test moves."""

import asyncio

from keylane.agents.code import run_agent
from keylane.clock import SECOND
from keylane.engine.lifecycle import execute_run
from keylane.journal import entries as e
from keylane.journal.changes import as_text
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.journal.values import decode
from keylane.testing.host import MemoryHost, Trial
from keylane.testing.loop import run
from keylane.worker.resting import RestingRuns


class Worker(MemoryHost):
    """Unless it `keeps` runs, it replays each one at every wake."""

    def __init__(self, box, agent, number=1, keeps=True):
        super().__init__(box, box.agents[agent], Trial(), number)
        self.keeps = keeps
        self.resting = RestingRuns(self._read_on)
        self.replays = self.continued = self.rows_read = 0

    async def _read_on(self, run_id, mark):
        first = mark.number + mark.rows
        rows = list(enumerate(self._memory.journals[run_id][first:], first + 1))
        self.rows_read += len(rows)
        return [(n, None if it.startswith('{"type":"checkpoint"') else it) for n, it in rows]

    async def _execute(self, run_id):
        if execution := await self.resting.wake(run_id):
            self.execution = execution
            self.continued += 1
        else:
            self._take_up(run_id)
            execution, journal = self.execution, self._memory.journals[run_id]
            execution.recorder.journal_bytes = sum(len(body.encode()) for body in journal)
            if self.keeps:
                execution.let_rest(len(journal))
            self.replays += 1
            self.rows_read += len(journal)
        await execute_run(execution, run_agent, lambda: self._keep(execution))

    def _keep(self, execution):
        if execution.resting:
            self.resting.keep(execution)

    async def decision(self, token):
        await asyncio.sleep(0)
        self.rows_read += 1
        return self._memory.decision(token)

    async def decisions(self, run_id, tokens):
        await asyncio.sleep(0)
        found = self._memory.decisions(run_id, tokens)
        self.rows_read += len(tokens) + len(found)
        return found

    async def child_answers(self, parent, after):
        await asyncio.sleep(0)
        found = self._memory.children.answers(parent, after)
        self.rows_read += 1 + len(found)
        return found

    def forget(self):
        async def clear():
            self.resting.clear()

        run(clear())


class Clock:
    """It shows whole seconds, so two runs of one story meet their deadlines alike."""

    def __init__(self, memory):
        self.at = memory.now() // SECOND * SECOND
        memory.now = lambda: self.at

    def pass_by(self, moment):
        self.at = max(self.at, (moment // SECOND + 1) * SECOND)


def admit(box, agent, payload):
    event = box.new_event(agent)
    box.memory.admit(event, as_text(payload).encode())
    return event.run_id


def decide(memory, wait, outcome, value=None):
    wait.decision = as_text(e.Decision(v=1, outcome=outcome, by="ana", value=_stored(value)))
    memory.note(wait.waiter, outcome, by="ana", name=wait.name)


def open_children(memory, run_id):
    """The commands of those that it awaits, by the names in their payloads."""
    awaited = {it.holder for it in memory.children.awaited_by[run_id].values() if not it.answer}
    sent = (submit for submit, *_ in memory.children.unsent if submit.event.run_id in awaited)
    return {decode(submit.payload)["name"]: submit for submit in sent}


def end_child(memory, submit, status, output):
    memory.admit(submit.event, bytes(submit.payload))
    recorder = Recorder(Record(memory.rows(submit.event.run_id)), memory.now, None)
    end = recorder.end(status, "no" if status == "failed" else None, _stored(output))
    memory.apply(recorder.take(0, end))


def _stored(value):
    return e.Stored(e.Raw(as_text(value).encode()))
