"""One execution's links to its children: it starts them, hears of their ends, and lets them go.

All of its steps share one query for each notification, which returns only what has ended.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import structs

from keylane import metrics
from keylane.artifacts.folder import ArtifactError
from keylane.clock import SECOND
from keylane.engine.child_rows import (
    ANSWERS_AT_ONCE,
    BY_CODE,
    BY_PARENT,
    WRITE_KIND,
    Answer,
    ChildWrite,
)
from keylane.engine.children import outputs, submits
from keylane.engine.step import Owner, Step
from keylane.errors import StepFailed
from keylane.journal import entries as e
from keylane.journal.changes import Write, as_text
from keylane.journal.record import Record, SalvagedRecord
from keylane.journal.values import digest
from keylane.messages.dispatch import Admit
from keylane.project.problems import suggestion


class Outcome(NamedTuple):
    run_id: str | None  # of the run that answered
    status: Literal["completed", "failed", "cancelled", "refused"]
    output: e.Stored = e.NOTHING
    error: str | None = None


class Watcher(Protocol):
    """A step, or a trigger within a call."""

    def wake(self) -> None: ...


class Children:
    def __init__(self, execution: Owner) -> None:
        self._execution = execution
        self._recorder = execution.recorder
        self._record = execution.recorder.record
        self._answers: dict[str, Answer] = {}
        self._after = 0  # the number of the latest of those
        self._heard = -1  # how many notifications the run had had when it asked
        self._reading = asyncio.Lock()
        self._passed: set[tuple[str, str | None]] = set()  # each id, with its earlier holders
        self._cancelled: set[str] = set()
        # A dict is slow to find its first item once many have left it.
        self._watching = OrderedDict[str, Watcher]()
        self._with_approvals = -1, set[str]()  # as of so many notifications

    async def ask(
        self,
        step: Step,
        id: str,
        name: str,
        payload: bytes,
        *,
        awaited: bool,
        due: int,
        is_new: bool,
    ) -> str:
        """Start a child with the next commit, or join the one that has this `id`.

        Returns its run id. If it `is_new`, no child can have that id yet.
        """
        host = self._execution.host
        if not (agent := await host.agent_named(name)):
            hint = suggestion(name, host.project.agents)
            raise StepFailed(f"the project has no agent named {name[:100]!r}{hint}")
        earlier = None if is_new else await host.child_id(id)
        at = max(due, self._recorder.stamp())
        run_id = submits.child_run_id(at, digest(id.encode()))
        terms = agent, host.names, payload, run_id, at, due >= step.state.asked.at + SECOND
        submit = submits.child_submit(self._record, id, step.state.asked.at, *terms)
        child = submit.event
        assert child.parent
        self._write(
            "start",
            id,
            awaited,
            holder=run_id,
            root=child.parent.root,
            agent=child.agent,
            lane=child.lane,
            tenant=None if child.tenant is None else as_text(child.tenant),
            submit=as_text(submit),
            due=due,
        )
        if awaited:
            self._recorder.reporter.child_awaited(id, child.agent, earlier or run_id)
        return earlier or run_id

    def leave(self, id: str) -> None:
        """Stop awaiting it. It goes on."""
        self._write("stop", id, False)

    def drop(self, id: str, *, awaited: bool = False) -> None:
        """Cancel it, unless its run has other events too."""
        self._cancelled.add(id)
        self._write("stop", id, awaited, cancel=self._cancel_detail())

    def _cancel_detail(self) -> str:
        return as_text({"by": BY_PARENT, "parent": self._record.event.run_id})

    def _write(self, action: Any, id: str, awaited: bool, **fields: Any) -> None:
        data = as_text(ChildWrite(action, id, awaited, **fields))
        if action == "stop" and not awaited:
            self._recorder.reporter.child_left(id, id.startswith(BY_CODE))
        self._recorder.writes.append(Write(WRITE_KIND, self._record.event.run_id, data))

    @contextmanager
    def watching(self, id: str, step: Watcher) -> Iterator[None]:
        """The step may park quietly: it is woken when there is an answer to `look` at."""
        self._watching[id] = step
        try:
            yield
        finally:
            self._watching.pop(id, None)
            self.notified()  # it may have been the one to look

    def notified(self) -> None:
        """One of the watching steps looks for them all."""
        if self._watching and self._heard != self._execution.notifications:
            next(iter(self._watching.values())).wake()

    async def refresh(self) -> None:
        """Read the answers that have come since the last time, if any may have."""
        execution = self._execution
        if self._heard == execution.notifications:
            return
        async with self._reading:
            while (count := execution.notifications) != self._heard:
                answers = await execution.host.child_answers(self._record.event.run_id, self._after)
                for answer in answers:
                    self._after = answer.number
                    if (answer.id, answer.holder) not in self._passed or answer.refusal:
                        self._answers[answer.id] = answer
                        if step := self._watching.get(answer.id):
                            step.wake()
                if len(answers) < ANSWERS_AT_ONCE:
                    self._heard = count

    async def look(self, id: str, *, may_retry: bool = True) -> Outcome | None:
        """What an awaited child has come to. It is told once, and None means that it goes on."""
        await self.refresh()
        if not (answer := self._answers.pop(id, None)):
            return None
        holder = answer.holder
        if answer.refusal:
            metrics.REFUSED_CHILDREN.labels(self._record.event.agent).inc()
            return Outcome(holder, "refused", error=answer.refusal)
        if not (answer.journal and isinstance(answer.journal[0], Admit)):
            return Outcome(holder, "failed", error="it was erased, or its record is no longer kept")
        child = SalvagedRecord(answer.journal)
        if child.ended and child.ended.status == "completed":
            if child.ended.error:  # a recovery has found only that it ended
                return Outcome(holder, "failed", error=child.ended.error)
            try:
                values, output = self._execution.values, child.ended.output
                output = await outputs.adopted(values, output, child.event.run_id)
            except ArtifactError as error:
                return Outcome(holder, "failed", error=f"its output is lost: {error}")
            return Outcome(holder, "completed", output)
        if heir := _heir(child):
            self._follow(answer, child, holder=heir, shared=True)
        elif retry := _retried_as(answer.journal):
            self._follow(answer, child, holder=retry, shared=len(child.events) > 1)
        elif may_retry and self._ended_for_an_earlier_plan(child):
            self._retry(answer, child)
        else:
            return _unhappy(child)
        self._execution.save()
        return None

    async def awaits_approval(self, id: str) -> bool:
        """Of a trigger's child. Its parent is notified if it opens one, or is joined with one."""
        async with self._reading:
            if (count := self._execution.notifications) != self._with_approvals[0]:
                ids = await self._execution.host.children_with_approvals(self._record.event.run_id)
                self._with_approvals = count, set(ids)
                for each in self._watching.keys() & ids:
                    self._watching[each].wake()
        return id in self._with_approvals[1]

    def _follow(self, answer: Answer, child: Record, **fields: Any) -> None:
        self._passed.add((answer.id, answer.holder))
        cancel = self._cancel_detail() if answer.id in self._cancelled else None
        self._write("follow", answer.id, True, cancel=cancel, **fields)
        self._recorder.reporter.child_awaited(answer.id, child.event.agent, fields["holder"])

    def _ended_for_an_earlier_plan(self, child: Record) -> bool:
        """A child that this plan has joined while it was well gets no second chance."""
        record, ending = self._record, child.ended or child.dismissed
        began = record.plan_started_at
        if not (ending and record.has_predecessor):
            return False
        dropped = child.cancel and "parent" in child.cancel.detail
        return (child.event.at if dropped else ending.at) < began

    def _retry(self, answer: Answer, child: Record) -> None:
        own, at = child.event.run_id, self._recorder.stamp()
        ledger = own if child.has_ledger or not child.event.retry_of else child.event.retry_of
        submit = child.linked(submits.child_run_id(at, digest(own.encode())), at, ledger)
        parent = submits.parent_of(self._record.event, answer.id)
        doubt = submits.inherited_doubt(self._record) or submit.event.restored_at
        event = structs.replace(submit.event, parent=parent, restored_at=doubt)
        submit = structs.replace(submit, event=event)
        successor = {"holder": submit.event.run_id, "submit": as_text(submit), "retries": own}
        self._follow(answer, child, shared=len(child.events) > 1, due=0, **successor)


def _heir(child: Record) -> str | None:
    """The run that has taken its event over. A restart does that only under `collect`."""
    return child.collected_into or (_restarted_by(child) if child.collects else None)


def _retried_as(journal: list[e.Row]) -> str | None:
    notes = (row for row in journal if isinstance(row, e.Note) and row.action == "retry")
    return next((note.detail["retried_as"] for note in notes), None)


def _restarted_by(child: Record) -> str | None:
    context = child.dismissed.context if child.dismissed else child.restart_links
    return context.get("restarted_by")


def _unhappy(child: Record) -> Outcome:
    run_id, context = child.event.run_id, child.dismissed.context if child.dismissed else {}
    if child.ended and child.ended.status == "failed":
        return Outcome(run_id, "failed", error=child.ended.error)
    if newer := context.get("superseded_by") or _restarted_by(child):
        why = f"it was superseded by the run {newer}, under its agent's concurrency rule"
    elif context.get("dropped_by_concurrency_rule"):
        why = "it was dropped by its agent's concurrency rule, because its key was busy"
    else:
        by = child.cancel and child.cancel.detail.get("by")
        why = f"it was cancelled by {by}" if by else "it was cancelled"
        why += f", and {child.ended.error}" if child.ended and child.ended.error else ""
    return Outcome(run_id, "cancelled", error=why)
