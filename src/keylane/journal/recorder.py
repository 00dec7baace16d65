"""Adds entries to a run's journal, and gathers what must be stored with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from keylane.clock import to_datetime
from keylane.journal import entries as e
from keylane.journal.changes import Change, ClosedWait, End, Move, Outgoing, WaitRow, as_text
from keylane.journal.receipts import ReceiptBuilder
from keylane.journal.record import Record
from keylane.journal.values import shown
from keylane.messages.commands import Finish
from keylane.messages.dispatch import Admit
from keylane.messages.results import Ending, Result

OPERATOR = "operator"
DECIDED_OUTSIDE = ("approval", "signal", "effect")

_encode = msgspec.json.Encoder().encode


class Recorder:
    """Used by a worker for the runs it executes, and by an operator to end a suspended one."""

    def __init__(self, record: Record, now: Callable[[], int], worker: int | None) -> None:
        self.record = record
        self.stamp = partial(_stamp, record, now)  # a method would make a cycle with the reporter
        self.reporter = ReceiptBuilder(record, self.stamp)
        self.journal_bytes = 0  # whoever has read the journal sets it
        self._worker = worker
        self._entries: list[e.Entry] = []
        self._opened: list[WaitRow] = []
        self._closed: list[ClosedWait] = []

    @property
    def pending(self) -> bool:
        return bool(self._entries or self.reporter.outgoing)

    def add(self, entry: e.Entry) -> None:
        self.record.apply(entry)
        self._entries.append(entry)

    def advance(self, step: e.StepState, phase: e.Phase, **fields: Any) -> None:
        entry = e.Advanced(self.stamp(), step.asked.step, phase, **fields)
        self.add(entry)
        # An idempotent call in doubt needs no person while the runtime is still retrying it.
        if entry.state and not (entry.state == "unknown" and step.safety == "idempotent"):
            self.reporter.effect(step, entry.at)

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
        if kind in DECIDED_OUTSIDE:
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
        if wait.opened.kind in DECIDED_OUTSIDE:
            self._closed.append(ClosedWait(token, as_text(decision)))

    def close_doubt(self, token: str, decision: e.Decision) -> None:
        """Take an unknown effect off the operator's list, whichever run put it there."""
        if token in self.record.waits:
            self.close_wait(token, decision)
        else:
            self._closed.append(ClosedWait(token, as_text(decision)))

    def expose(self, step: e.StepState) -> None:
        """Put an unknown effect before an operator."""
        if step.effect_token in self.record.waits:
            return
        if step.safety == "idempotent" or step.origin:  # this run has not reported it yet
            self.reporter.effect(step, self.stamp())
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
            self.expose(step)

    def take(self, spent: int, move: Move | End | None = None) -> Change:
        """Everything since the last time, as one change."""
        record, checkpoint = self.record, None
        if self._entries:
            record.version += 1
            checkpoint = _encode(
                e.Checkpoint(
                    1, record.version, self._worker, spent, record.advancing, self._entries
                )
            )
            self.journal_bytes += len(checkpoint)
        change = Change(
            record.event.run_id,
            checkpoint,
            self.reporter.outgoing,
            self._opened,
            self._closed,
            move,
        )
        self._entries, self.reporter.outgoing, self._opened, self._closed = [], [], [], []
        return change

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
        self.reporter.ended(ended)
        result = result_of(record, Raw(published))
        self.reporter.outgoing.append(finish_command(record.admission, result))
        error = as_text(error) if error else None
        return End(event.run_id, status, ended.at, error, record.check_failed)


def _stamp(record: Record, now: Callable[[], int]) -> int:
    """The time, but always later than anything that the run has recorded."""
    record.last_at = at = max(now(), record.last_at + 1)
    return at


def finish_command(admission: Admit, result: Result) -> Outgoing:
    event = admission.event
    finish = Finish(
        lane=event.lane,
        seq=admission.seq,
        run_id=event.run_id,
        result=Raw(_encode(result)),
        source_key=event.source_key,
    )
    return "commands", event.lane.encode(), _encode(finish)


def result_of(record: Record, output: Any) -> Result:
    """The result of a run that has ended."""
    event, context = record.event, record.event.context()
    if record.ended:
        status, error, at = record.ended.status, record.ended.error, record.ended.at
    else:
        assert record.dismissed
        status, error, at = "cancelled", None, record.dismissed.at
        context |= record.dismissed.context
    return Result(
        run_id=event.run_id,
        agent_name=event.agent,
        status=status,
        output=output,
        error=error,
        started_at=to_datetime(record.started_at) if record.started_at else None,
        ended_at=to_datetime(at),
        token_usage=record.usage,
        context=context,
        source=event.source,
    )
