"""Adds entries to a run's journal, and gathers what must be stored with them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import msgspec
from msgspec import Raw, structs

from keylane.journal import builders, effects, emits, ledger
from keylane.journal import entries as e
from keylane.journal.changes import Change, ClosedWait, Emit, End, Move, WaitRow, Write, as_text
from keylane.journal.conversation import deferrals
from keylane.journal.guardrails import BLOCKED_BY, block_of
from keylane.journal.logs import RunLog
from keylane.journal.receipts import SLOT_NOTICE, RunReporter
from keylane.journal.record import Record
from keylane.journal.requests import Request, owner_name
from keylane.journal.usage import listed_usage
from keylane.journal.values import digest, masked_detail, shown
from keylane.messages.receipts import COMPENSATION, EffectState, Status
from keylane.messages.results import Ending, Result, TokenUsage
from keylane.project.spec import AgentSpec

OPERATOR = "operator"
CHILD_APPROVALS = "child_approvals"  # the kind of write that tells a parent of one
# The id of the model's tool call that the present task answers.
answering: ContextVar[str | None] = ContextVar("answering", default=None)
# The members of a sequence that the present task is within, as `Asked.within` has them.
within: ContextVar[tuple[str, ...]] = ContextVar("within", default=())

_encode = msgspec.json.Encoder().encode


class Recorder:
    """Used by the engine, and by an operator to end a suspended run."""

    unpublished = False  # as the `StopProcessing` of its own code has asked

    def __init__(self, record: Record, now: Callable[[], int], worker: int | None) -> None:
        self.record = record
        self.now = now
        self.stamp = _stamps(record, now)  # a method would make a cycle with the reporter
        self.reporter = RunReporter(record, self.stamp)
        self.journal_bytes = 0  # whoever has read the journal sets it
        self.log = RunLog(
            record.event.run_id, record.event.agent, record.logged, record.event.trace
        )
        if record.seed:
            self.log.secrets |= record.secrets()
        self.tracebacks: tuple[e.Traceback, ...] = ()  # not yet stored
        self.emits: list[Emit] = []  # likewise
        self.writes: list[Write] = []  # likewise
        self._missed = False
        self._worker = worker
        self.version = record.version  # of its latest checkpoint
        self._spent = record.spent  # likewise
        self._entries: list[e.Entry] = []
        self._opened: list[WaitRow] = []
        self._closed: list[ClosedWait] = []

    @property
    def pending(self) -> bool:
        changes = self._entries or self.reporter.outgoing or self._closed or self.writes
        return bool(changes or self.has_said)

    @property
    def has_said(self) -> bool:
        """Whether there are log lines or tracebacks to store."""
        return bool(self.log.lines or self.tracebacks)

    @property
    def entries(self) -> Sequence[e.Entry]:
        """Those that the next `take` has."""
        return self._entries

    def add(self, entry: e.Entry) -> None:
        self.record.apply(entry)
        self._entries.append(entry)

    def catch_up(self, rows: Sequence[e.Row], size: int) -> bool:
        """With what others have added to the journal. Says whether the run may go on as it is."""
        self.record.stored(self.version, self._spent, self.reporter.advancing, self._missed)
        self.journal_bytes += size
        return self.record.read_on(rows)

    def note_miss(self) -> None:
        """Code has asked for a lost field of the context. From any thread."""
        self._missed = True

    def keep_traceback(self, traceback: e.Traceback) -> None:
        self.tracebacks += (traceback,)

    def start(self, spec: AgentSpec, deployment: str, new_seed: str, migrated: bool) -> None:
        """A worker takes the run up. The seed is used only if a plan begins."""
        record = self.record
        seed = None if record.seed and not record.replanning else new_seed
        released, woken = record.quarantine is not None, record.suspended is not None
        if record.seed and record.time_ready(self.now()) > SLOT_NOTICE // 2:
            self.reporter.slot_taken()
        # A call that it has made or inherited is known by the payload as that was.
        collects = spec.collects and not (record.collects or record.seed or record.inherited)
        self.add(e.Started(self.stamp(), deployment, seed, migrated, collects))
        self.reporter.started(spec, bool(seed), released, woken)

    def ask(
        self, kind: str, name: str, request: Request | str | None, after: int = 0
    ) -> e.StepState:
        """The next step. A call that the inherited ledger has keeps its operation id.

        An emit does so only if it was made `after` that time.
        """
        record, at, operation_id, call = self.record, self.stamp(), None, answering.get()
        place = call, within.get() if record.event.trace else ()
        if not isinstance(request, Request):
            operation_id = self.unique("operation") if kind == "notify" else None
            if kind == e.EMIT:
                operation_id = emits.operation_id(record, name, request or "", after)
            self.add(
                e.Asked(at, len(record.steps), kind, name, request, operation_id, None, (), *place)
            )
            return record.steps[-1]
        operation_id = request.operation_id
        if kind == "tool":
            earlier = record.inherited and ledger.earlier_call(record, request)
            operation_id = earlier.asked.operation_id if earlier else self.unique("operation")
        marks = operation_id, request.owners[0] if request.owners else None, request.defaults
        self.add(e.Asked(at, len(record.steps), kind, name, request.digest, *marks, *place))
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
        asked, mark, error = step.asked, None, error and self.log.hide(error)
        if self.reporter.reported:
            self.reporter.send_progress()
        if reports and failure != "abandoned":
            mark = builders.mark(self.record.seed, asked, result, failure)
        outcome = e.Finished(self.stamp(), asked.step, result, failure, error, context, mark, usage)
        self.add(outcome)
        if mark:
            self.reporter.step_finished(asked, outcome)
        return outcome

    def advance(self, step: e.StepState, phase: e.Phase, **fields: Any) -> None:
        if fields.get("error"):
            fields["error"] = self.log.hide(fields["error"])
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
        detail: dict[str, Any] | None = None,
        *,
        question: bool = False,
        wording: str | None = None,
        limit: str | None = None,
        child: str | None = None,
        call: str | None = None,
    ) -> None:
        """An inherited effect is listed under the run that made it, but a `question` is not.

        An approval that has the digest of its `call` outlives the run.
        """
        terms = token, kind, owner, deadline, wording, question, limit, child, bool(call)
        entry = e.Opened(self.stamp(), step.asked.step, *terms)
        self.add(entry)
        self.reporter.wait_opened(entry)
        if kind in e.DECIDED_OUTSIDE:
            origin = None if question else step.origin
            self._opened.append(row := self.wait_row(entry, name, detail, origin))
            row.outlives, row.call = entry.outlives, call
        if kind == "approval" and not entry.outlives and self.record.has_parent:
            self.writes.append(Write(CHILD_APPROVALS, self.record.event.run_id, "{}"))

    def wait_row(
        self, wait: e.Opened, name: str, detail: dict[str, Any] | None, origin: str | None
    ) -> WaitRow:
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
            detail=as_text(detail and masked_detail(detail, self.log.secrets)),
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
            self.offer(token, decision)

    def offer(self, token: str, decision: e.Decision) -> None:
        """Decide a wait's row with the next change, unless someone else already has."""
        self._closed.append(ClosedWait(token, as_text(decision)))

    def ask_operator(self, step: e.StepState, fields: Sequence[str] = ()) -> None:
        """Open the wait in which an operator resolves an unknown effect.

        `fields` are those of the context that the call may have set.
        """
        if step.effect_token in self.record.waits:
            return
        if step.safety == "idempotent" or step.origin:  # this run has not reported it yet
            self.reporter.step_effect(step, self.stamp())
        operation_id, detail = step.asked.operation_id or "", self.effect_detail(step)
        detail |= {"context_fields": fields} if fields else {}
        detail |= {"remedy": remedy} if (remedy := effects.remedy_by_retry(step.safety)) else {}
        self.open_wait(step, step.effect_token, "effect", OPERATOR, None, operation_id, detail)

    def question(self, step: e.StepState, why: str) -> None:
        id, detail = step.asked.operation_id or "", self.effect_detail(step)
        token, detail = self.unique("question"), detail | {"error": why}
        self.reporter.effect(self.stamp(), step.asked, "unknown", None)
        detail["question"] = "stands"
        self.open_wait(step, token, "effect", OPERATOR, None, id, detail, question=True)

    def close_question(self, token: str, decision: e.Decision) -> None:
        step = self.record.steps[self.record.waits[token].opened.step]
        self.close_wait(token, decision)
        state: EffectState = "none" if decision.outcome == "not_happened" else "verified"
        evidence = step.evidence if decision.outcome == "withdrawn" else "operator"
        self.reporter.effect(self.stamp(), step.asked, state, evidence)

    def withdraw_questions(self) -> None:
        record = self.record
        for token in record.open_questions() if record.has_predecessor else ():
            self.close_question(token, e.WITHDRAWN)

    def effect_detail(self, step: e.StepState) -> dict[str, Any]:
        request = shown(self.record.request(step))
        detail: dict[str, Any] = {
            "target": step.asked.name,
            "request": request,
            "error": step.error,
        }
        if step.standing == "disputed" or step.asked.kind == "notify":  # it has one, or needs none
            detail["takes_result"] = False
        return detail | ({"object": name} if (name := owner_name(step.asked)) else {})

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
        if self._entries or self.has_said:
            self.version, self._spent = self.version + 1, spent
            state = self.version, self._worker, spent, self.reporter.advancing
            lines, raised, self.tracebacks = self.log.take(), self.tracebacks, ()
            v: Any = 1 if e.SINCE_VERSION_2.isdisjoint(map(type, self._entries)) else 2
            contents = self._entries, lines, raised, self._missed
            checkpoint = _encode(e.Checkpoint(v, *state, *contents))
            self.journal_bytes += len(checkpoint)
        opened, closed = self._opened, self._closed
        self._entries, self._opened, self._closed = [], [], []
        change = Change(record.event.run_id, checkpoint, self.reporter.take(), opened, closed, move)
        if self.emits:
            change.emits, self.emits = tuple(self.emits), []
        if self.writes:
            change.writes, self.writes = tuple(self.writes), []
        return change

    def end(
        self,
        status: Ending,
        error: str | None = None,
        output: e.Stored = e.NOTHING,
        published: bytes | Raw = e.NULL,
        wraps: bool = False,
        restarted_by: str | None = None,
    ) -> End:
        """`published` is the output's JSON as the results topic carries it.

        A cancelled run has an `error` only if its handlers did not finish.
        """
        record, event, error = self.record, self.record.event, error and self.log.hide(error)
        for step in record.steps:
            if not step.finished:
                self.give_up(step, f"the run ended as {status}")
        self.withdraw_questions()
        for wait in record.outliving_waits() if status == "cancelled" else ():
            self.offer(wait.token, e.WITHDRAWN)
        if status == "cancelled" and error:
            error = f"its compensation is unfinished: {error}"
            self.add(unfinished := e.Delivered(self.stamp(), COMPENSATION, False))
            self.reporter.delivered(unfinished)
        if block_of(record):  # it takes back its promise of a deliverable check
            self.reporter.send(Status, self.stamp(), status="running", expects=())
        if status == "completed" and (self.unpublished or record.unpublished):
            output = structs.replace(output, unpublished=True)
        ended = e.Ended(self.stamp(), status, output, error, wraps, restarted_by)
        self.add(ended)
        result = result_of(record, Raw(published))
        self.reporter.ended(record.admission, ended, result)
        error = as_text(error) if error else None
        used = listed_usage(record.usage)
        return End(event.run_id, status, ended.at, error, record.check_failed, used)


def _stamps(record: Record, now: Callable[[], int]) -> Callable[[], int]:
    """The time, but always later than anything that the run has recorded or reported."""
    last = 0

    def stamp() -> int:
        nonlocal last
        if record.last_at > last:
            last = record.last_at
        last = at if (at := now()) > last else last + 1
        return last

    return stamp


def result_of(record: Record, output: Any) -> Result:
    """The result of a run that has ended, or was dismissed."""
    ended, dismissed = record.ended, record.dismissed
    if ended:
        result = builders.result(record.event, ended, output, record.started_at, record.usage)
        result.context.update(record.restart_links)
        if block := block_of(record):
            result.context[BLOCKED_BY] = block.guardrail
        if ended.status != "cancelled" and deferrals.awaits_approval(record):
            result.context[deferrals.AWAITS_APPROVAL] = True
        if ended.output.unpublished:
            result.context["publish_outbound"] = False
        return result
    assert dismissed
    result = builders.result(record.event, e.Ended(dismissed.at, "cancelled"), output, None)
    return structs.replace(result, context=result.context | dismissed.context)
