"""Adds entries to a run's journal, and gathers what must be stored with them."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, structs

from keylane.journal import builders
from keylane.journal import entries as e
from keylane.journal.changes import Change, ClosedWait, End, Move, WaitRow, as_text
from keylane.journal.receipts import SLOT_NOTICE, RunReporter
from keylane.journal.record import Record
from keylane.journal.values import digest, shown
from keylane.messages.results import Ending, Result, TokenUsage
from keylane.project.spec import AgentSpec

OPERATOR = "operator"

_encode = msgspec.json.Encoder().encode


class Recorder:
    """Used by the engine, and by an operator to end a suspended run."""

    def __init__(self, record: Record, now: Callable[[], int], worker: int | None) -> None:
        self.record = record
        self.now = now
        self.stamp = _stamps(record.last_at, now)  # a method would make a cycle with the reporter
        self.reporter = RunReporter(record, self.stamp)
        self.journal_bytes = 0  # whoever has read the journal sets it
        self._worker = worker
        self._version = record.version
        self._entries: list[e.Entry] = []
        self._opened: list[WaitRow] = []
        self._closed: list[ClosedWait] = []

    @property
    def pending(self) -> bool:
        return bool(self._entries or self.reporter.outgoing)

    def add(self, entry: e.Entry) -> None:
        self.record.apply(entry)
        self._entries.append(entry)

    def start(self, spec: AgentSpec, deployment: str, new_seed: str) -> None:
        """A worker takes the run up. The seed is used only if a plan begins."""
        record = self.record
        seed = None if record.seed and not record.replanning else new_seed
        released, woken = record.quarantine is not None, record.suspended is not None
        if record.seed and record.time_ready(self.now()) > SLOT_NOTICE // 2:
            self.reporter.slot_taken()
        self.add(e.Started(self.stamp(), deployment, seed))
        self.reporter.started(spec, bool(seed), released, woken)

    def ask(self, kind: str, name: str, request: str | None) -> e.StepState:
        """The next step. A call that the inherited ledger has keeps its operation id."""
        record, at, operation_id = self.record, self.stamp(), None
        if kind in ("tool", "notify"):
            earlier = record.inherited and record.inherited_call(name, request or "")
            operation_id = earlier.asked.operation_id if earlier else self.unique("operation")
        self.add(e.Asked(at, len(record.steps), kind, name, request, operation_id))
        return record.steps[-1]

    def unique(self, purpose: str) -> str:
        """An id that nobody can guess, and that no other step of any run has."""
        return digest(f"{self.record.seed}/{purpose}/{self.stamp()}".encode())

    def finish(
        self,
        step: e.StepState,
        reports: bool,
        result: e.Stored,
        failure: e.Failure | None = None,
        error: str | None = None,
        context: e.Stored | None = None,
        usage: TokenUsage | None = None,
    ) -> e.Finished:
        """A step's outcome. If it `reports`, that is progress."""
        asked, mark = step.asked, None
        self.reporter.send_progress()
        if reports and failure != "abandoned":
            mark = builders.mark(self.record.seed, asked, result, failure)
        outcome = e.Finished(self.stamp(), asked.step, result, failure, error, context, mark, usage)
        self.add(outcome)
        if mark:
            self.reporter.step_finished(asked, outcome)
        return outcome

    def advance(self, step: e.StepState, phase: e.Phase, **fields: Any) -> None:
        self.move(step, e.Advanced(self.stamp(), step.asked.step, phase, **fields))

    def move(self, step: e.StepState, entry: e.Advanced) -> None:
        self.add(entry)
        # An idempotent call in doubt needs no person while the runtime is still retrying it.
        if entry.state and not (entry.state == "unknown" and step.safety == "idempotent"):
            self.reporter.step_effect(step, entry.at)

    def open_wait(
        self,
        step: e.StepState,
        token: str,
        kind: e.WaitKind,
        owner: str | None,
        deadline: int | None,
        name: str = "",
        detail: object = None,
    ) -> None:
        entry = e.Opened(self.stamp(), step.asked.step, token, kind, owner, deadline)
        self.add(entry)
        self.reporter.wait_opened(entry)
        if kind in e.DECIDED_OUTSIDE:
            self._opened.append(self.wait_row(entry, name, detail, step.origin))

    def wait_row(self, wait: e.Opened, name: str, detail: object, origin: str | None) -> WaitRow:
        event = self.record.event
        return WaitRow(
            token=wait.token,
            run_id=(origin if wait.kind == "effect" else None) or event.run_id,
            waiter=event.run_id,
            agent=event.agent,
            kind=wait.kind,
            name=name,
            owner=wait.owner,
            deadline=wait.deadline,
            detail=as_text(detail),
            opened_at=wait.at,
        )

    def close_wait(self, token: str, decision: e.Decision) -> None:
        wait = self.record.waits[token]
        if wait.decision:
            return
        self.add(e.Closed(self.stamp(), token, decision))
        self.reporter.wait_closed(wait.opened, decision)
        if wait.opened.kind in e.DECIDED_OUTSIDE:
            self._closed.append(ClosedWait(token, as_text(decision)))

    def close_doubt(self, token: str, decision: e.Decision) -> None:
        """Take an unknown effect off the operator's list, whichever run put it there."""
        if token in self.record.waits:
            self.close_wait(token, decision)
        else:
            self._closed.append(ClosedWait(token, as_text(decision)))

    def ask_operator(self, step: e.StepState) -> None:
        """Open the wait in which an operator resolves an unknown effect."""
        if step.effect_token in self.record.waits:
            return
        if step.safety == "idempotent" or step.origin:  # this run has not reported it yet
            self.reporter.step_effect(step, self.stamp())
        operation_id, detail = step.asked.operation_id or "", self.effect_detail(step)
        self.open_wait(step, step.effect_token, "effect", OPERATOR, None, operation_id, detail)

    def effect_detail(self, step: e.StepState) -> dict[str, Any]:
        request = shown(self.record.request(step))
        return {"target": step.asked.name, "request": request, "error": step.error}

    def give_up(self, step: e.StepState, why: str) -> None:
        """Leave an unfinished step: a call in flight becomes unknown, and a wait is withdrawn."""
        if step.effect == "attempted":
            self.advance(step, "cut_off", state="unknown", error=why)
        if step.wait and self.record.waits[step.wait].opened.kind != "effect":
            self.close_wait(step.wait, e.WITHDRAWN)
        if step.effect == "unknown":
            self.ask_operator(step)

    def take(self, spent: int, move: Move | End | None = None) -> Change:
        """Everything since the last time, as one change."""
        record, checkpoint = self.record, None
        if self._entries:
            self._version += 1
            state = self._version, self._worker, spent, self.reporter.advancing
            checkpoint = _encode(e.Checkpoint(1, *state, self._entries))
            self.journal_bytes += len(checkpoint)
        opened, closed = self._opened, self._closed
        self._entries, self._opened, self._closed = [], [], []
        return Change(record.event.run_id, checkpoint, self.reporter.take(), opened, closed, move)

    def end(
        self,
        status: Ending,
        error: str | None = None,
        output: e.Stored = e.NOTHING,
        published: bytes | Raw = e.NULL,
    ) -> End:
        """`published` is the output's JSON as the results topic carries it."""
        record, event = self.record, self.record.event
        for step in record.steps:
            if not step.finished:
                self.give_up(step, f"the run ended as {status}")
        ended = e.Ended(self.stamp(), status, output, error)
        self.add(ended)
        self.reporter.ended(record.admission, ended, result_of(record, Raw(published)))
        error = as_text(error) if error else None
        return End(event.run_id, status, ended.at, error, record.check_failed)


def _stamps(last: int, now: Callable[[], int]) -> Callable[[], int]:
    """The time, but always later than anything that the run has recorded or reported."""

    def stamp() -> int:
        nonlocal last
        last = at if (at := now()) > last else last + 1
        return last

    return stamp


def result_of(record: Record, output: Any) -> Result:
    """The result of a run that has ended, or was dismissed."""
    ended, dismissed = record.ended, record.dismissed
    if ended:
        return builders.result(record.event, ended, output, record.started_at, record.usage)
    assert dismissed
    result = builders.result(record.event, e.Ended(dismissed.at, "cancelled"), output, None)
    return structs.replace(result, context=result.context | dismissed.context)
