"""One run in a sandbox: how it goes on, and what a test can do to it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from msgspec import Raw, structs

from keylane.agents.context import Context
from keylane.clock import SECOND
from keylane.engine.lifecycle import quarantine_change
from keylane.engine.restarts.carrying import rows_for
from keylane.engine.state.copies import with_state
from keylane.errors import Conflict
from keylane.ids import new_run_id
from keylane.journal import entries as e
from keylane.journal.changes import Change, End, Move, WaitRow, as_text
from keylane.journal.recorder import result_of
from keylane.journal.values import MAX_INLINE_BYTES, encode, pack, stored_forms
from keylane.lanes.keys import lane_id
from keylane.messages.commands import Event, Submit
from keylane.operations import decisions
from keylane.operations.approvals.linking import closing_receipt, linked_submit
from keylane.operations.following import heir_in
from keylane.project.tools import Happened, NotHappened
from keylane.testing.environment import Environment
from keylane.testing.host import MemoryHost, Trial
from keylane.testing.run_view import RunView
from keylane.testing.script import Report, Script

TESTER = "test"
MAX_EXECUTIONS = 10_000
_ENDLESS = f"The run was suspended {MAX_EXECUTIONS} times, and has not ended."


class SandboxRun(RunView):
    """Each method acts as an operator would, lets the run go as far as it can, and returns it."""

    def __init__(
        self,
        environment: Environment,
        event: Event,
        payload: bytes,
        script: Script,
        trial: Trial | None = None,
    ) -> None:
        is_new = not (event.retry_of or event.parent or event.decided) and event.collected is None
        event = environment.routed(event, payload) if is_new else event
        agent = environment.agents.get(event.agent)
        self._queued: deque[SandboxRun] = deque()  # behind it
        self.linked: list[SandboxRun] = []  # that the decisions of its approvals have started
        self._has_key = True
        super().__init__(environment, event)
        self.trial = trial or Trial()
        self.due: int | None = None  # its next timer or deadline
        self._script = script
        self._worker = 1
        self._paused: MemoryHost | None = None
        key, self._family = event.result_key() or event.key, self._memory.family
        self.lane = None if key is None else lane_id(environment.names.original(event.agent), key)
        self._family.enrol(self)
        self._memory.admit(event, payload, bool(is_new and agent and agent.spec.collects))

    def __repr__(self) -> str:
        detail = self.error or "; ".join(self.quarantine)
        return f"<run of {self.record.event.agent}: {self.status}{detail and ': '}{detail}>"

    @property
    def status(self) -> str:
        record = self.record
        if record.ended:
            return record.ended.status
        if record.dismissed or not self._has_key or self._family.is_queued(self.id):
            return "cancelled" if record.dismissed else "queued"
        return "quarantined" if record.quarantine else "waiting"

    @property
    def answer(self) -> SandboxRun:
        """The run whose result a sender that waits would get: the one that has its event."""
        run = self
        while run.status == "cancelled":
            if not (heir := heir_in(result_of(run.record, None).context, run is not self)):
                break
            run = self._family.runs[heir]
        return run

    @property
    def children(self) -> list[SandboxRun]:
        """The runs that it has asked for, in that order."""
        return self._family.children_of(self.id)

    @property
    def descendants(self) -> list[SandboxRun]:
        """Each child, followed by its own descendants."""
        return [*self._family.descendants_of(self.id)]

    def approve(self, token: str | None = None, *, reason: str | None = None) -> SandboxRun:
        """Under `approval.wait: false` it returns the linked run, as `reject` does."""
        return self._go_on(self._approve(self._one("approval", token), True, reason))

    def reject(self, token: str | None = None, *, reason: str | None = None) -> SandboxRun:
        return self._go_on(self._approve(self._one("approval", token), False, reason))

    def withdraw(self, token: str | None = None) -> SandboxRun:
        wait, decision = self._one("approval", token), self._decision("withdrawn")
        if not wait.outlives:
            decisions.check_not_withdrawn(wait, decision)
        self._follow(wait, decision)
        return self

    def _go_on(self, linked: SandboxRun | None) -> SandboxRun:
        if not linked:
            return self.advance()
        self._pass_key()
        return linked

    def _follow(self, wait: WaitRow, decision: e.Decision) -> SandboxRun | None:
        """Decide an approval that outlives it, and queue the linked run."""
        now = self._memory.now()
        self._decide(wait, decision)
        self._memory.apply(Change(self.id, outgoing=[closing_receipt(wait, now)]))
        if decision.outcome == "withdrawn":
            return None
        wait.linked_run = new_run_id()
        submit = linked_submit(self.record, wait.token, decision, wait.linked_run, now)
        given = submit.event, bytes(submit.payload), self._script, self.trial
        self.linked.append(linked := SandboxRun(self._environment, *given))
        self.queue([linked])
        return linked

    def _outliving(self) -> list[WaitRow]:
        waits = (wait for wait in self._memory.waits.values() if wait.outlives)
        return [wait for wait in waits if wait.run_id == self.id and not wait.decision]

    def _follow_script(self) -> None:
        """Once it has ended."""
        for wait in self._outliving():
            if (wait.deadline or 0) <= self._memory.now():
                self._follow(wait, e.EXPIRED)
            elif (yes := self._script.approves(self._shown(wait))) is not None:
                self._approve(wait, yes)

    def signal(self, name: str, value: Any = None) -> SandboxRun:
        """A signal that the run does not wait for yet is kept until it does."""
        decisions.check_signal_name(name)
        self._require("waiting", "quarantined")
        if waits := [wait for wait in self._open("signal") if wait.name == name]:
            self._decide(waits[0], self._signal(value))
            return self.advance()
        self._memory.keep_signal(self.id, name, self._signal(value))
        # That does not wake it, so it goes on only if its timer does.
        if self.due and (self.due <= self._memory.now() or not self._memory.undecided(self.id)):
            self._memory.skip_to(self.due)
            self.advance()
        return self

    def resolve(
        self,
        answer: Happened | NotHappened,
        operation_id: str | None = None,
        *,
        context: Report | None = None,
    ) -> SandboxRun:
        self._resolve(self._one("effect", operation_id), answer, context)
        return self.advance()

    @property
    def next_due(self) -> int | None:
        """Its next timer or deadline, or one of its descendants'."""
        return self._family.next_due(self) if self._family.includes(self.id) else self.due

    def wait(self, seconds: float | None = None) -> SandboxRun:
        """Let time pass: this long, or else until the next deadline or timer."""
        until = self.next_due if seconds is None else self._memory.now() + int(seconds * SECOND)
        while until and self._family.includes(self.id) and 0 < (self.next_due or 0) <= until:
            self._memory.skip_to(self.next_due or 0)
            self._family.go_on(self, until if seconds is not None else None)
            self._pass_key()
        while until and self.due and self.due <= until and self.status == "waiting":
            self._memory.skip_to(self.due)
            self.advance(until if seconds is not None else None)
        deadlines = (wait.deadline or 0 for wait in self._outliving())
        self._memory.skip_to(until or min(deadlines, default=0))
        return self._pass_key()

    def cancel(self, *, force: bool = False) -> SandboxRun:
        if not self._family.is_queued(self.id):
            self._require("waiting", "quarantined")
        detail: Report = {"by": TESTER, **({"force": True} if force else {})}
        if self.ask_to_cancel(detail, quarantined=bool(self.quarantine)):
            return self._advance()._pass_key()
        return self._with_family()._pass_key()

    def ask_to_cancel(self, detail: Report, quarantined: bool = False) -> bool:
        """Says whether its handlers are yet to run. Otherwise it has ended."""
        agent, force = self._environment.agents.get(self._agent), "force" in detail
        has_workflow = not agent or agent.has_workflow
        if self._paused or decisions.leaves_handlers(self.record, has_workflow, quarantined, force):
            self._memory.note(self.id, "cancel", **detail)
            return True
        now, self.due = self._memory.now(), None
        for change in decisions.cancellation(self.record, "cancel", detail, now, has_workflow):
            self._memory.apply(change)
        return False

    def recheck(self) -> SandboxRun:
        self._require("completed")
        self._memory.note(self.id, "recheck", by=TESTER)
        if agent := self._environment.agents.get(self._agent):
            MemoryHost(self._environment, agent, Trial(), self._worker).recheck(self.id)
        return self

    def migrate(self, function: str | None = None) -> SandboxRun:
        return self._choose("migrate", function)

    def replan(self) -> SandboxRun:
        return self._choose("replan")

    def retry(self) -> SandboxRun:
        """Retry a failed run, or reopen a completed one, once. Returns the linked run."""
        self._require("failed", "completed")
        action, done = ("retry", "retried") if self.status == "failed" else ("reopen", "reopened")
        notes = (row for row in self._memory.rows(self.id) if isinstance(row, e.Note))
        if linked := next(filter(None, (it.detail.get("retried_as") for it in notes)), None):
            raise Conflict(f"The run was already {done}, as {linked}: {self!r}")
        submit = self.record.linked(new_run_id(), self._memory.now(), self.id)
        self._memory.note(self.id, action, by=TESTER, retried_as=submit.event.run_id)
        if submit.event.parent:
            return cast("SandboxRun", self._family.retry(submit, self.id))
        return self.related(submit).advance()

    def related(self, submit: Submit) -> SandboxRun:
        """A run with this one's script and crashes."""
        payload = bytes(submit.payload)
        return SandboxRun(self._environment, submit.event, payload, self._script, self.trial)

    def queue(self, later: Iterable[SandboxRun]) -> None:
        """Put runs of its lane behind it."""
        for run in later:
            run._has_key = False
            self._queued.append(run)

    def _pass_key(self) -> SandboxRun:
        run = self
        while (run._queued or run._outliving()) and run.record.ended:
            run._follow_script()
            if not run._queued:
                break
            queued, run._queued = run._queued, deque()
            before, run = run.record, queued.popleft()
            if before.ended and before.ended.restarted_by:
                rows = rows_for(before, before.event.run_id, run.record.admission, before.last_at)
                self._memory.journals[run.id] += map(as_text, rows)
            run._has_key, run._queued = True, run._queued + queued
            run._advance()
        return self

    def advance(self, until: int | None = None) -> SandboxRun:
        """Execute until the run ends, or waits for an answer that the script does not have."""
        holder = self._memory.states.holders.get(self.lane or "", self)
        if holder is not self and self.status == "waiting" and not holder.record.ended:
            holder.queue([self])
        return self._advance(until)._pass_key() if self.status == "waiting" else self

    def _advance(self, until: int | None = None) -> SandboxRun:
        for _ in range(MAX_EXECUTIONS):
            self.take_turn()
            if self._family.includes(self.id):
                return self._with_family(until)
            if not (self.due and self.skips_to_due()) or (until and self.due > until):
                return self
            self._memory.skip_to(self.due)
        raise AssertionError(_ENDLESS)

    def _with_family(self, until: int | None = None) -> SandboxRun:
        if self._family.includes(self.id):
            self._family.go_on(self, until)
            for holder in [*self._memory.states.holders.values()]:
                holder._pass_key()
        return self

    def take_turn(self) -> None:
        """Execute until it ends, or waits for something that the script does not answer."""
        for _ in range(MAX_EXECUTIONS):
            if (move := self._execute()) is None:
                self._lose_worker()
                continue
            suspended = isinstance(move, Move) and not move.quarantine
            self.due = move.due if isinstance(move, Move) and suspended else None
            if not (suspended and self._answer()):
                return
        raise AssertionError(_ENDLESS)

    def skips_to_due(self) -> bool:
        """Whether the clock is put forward to its timer without being asked to."""
        if self._awaited() and not self.record.cancel:
            return False
        return self._script.skip_sleeps or not self._sleeps_until(self.due or 0)

    def _sleeps_until(self, due: int) -> bool:
        record = self.record
        timers = ((wait.kind, wait.deadline) for wait in record.open_waits())
        return ("sleep", due) in timers and due > self._memory.now() and not record.cancel

    def _execute(self) -> Move | End | None:
        self._family.agents = self._environment.agents
        host, agent = self._paused, self._environment.agents.get(self._agent)
        if agent and agent.spec.state and self.lane:
            self._memory.states.holders[self.lane] = self
        if agent and not host:
            host = MemoryHost(self._environment, agent, self.trial, self._worker)
        if host:
            move = host.execute(self.id)
            self._paused = host if host.paused else None
            return move
        change = quarantine_change(self.id, self._memory.now(), ["its agent was removed"])
        change.outgoing = decisions.quarantine_receipts(self.record, self._memory.now())
        self._memory.apply(change)
        return change.move

    def _lose_worker(self) -> None:
        memory, last_seen = self._memory, self._memory.now()
        memory.skip_to(last_seen + int(self._environment.settings.lease_seconds * SECOND))
        memory.note(self.id, "lease_lost", worker=self._worker, last_seen=last_seen)
        self._worker += 1

    def _awaited(self) -> list[WaitRow]:
        return [wait for wait in self._memory.undecided(self.id) if not wait.outlives]

    def _answer(self) -> bool:
        script, waits = self._script, self._awaited()
        for wait in waits:
            if wait.kind == "signal" and wait.name in script.signals:
                self._decide(wait, self._signal(script.signals[wait.name]))
            elif wait.kind == "approval":
                if (yes := script.approves(self._shown(wait))) is not None:
                    self._approve(wait, yes)
            elif wait.kind == "effect" and (answer := script.resolves(self._shown(wait))):
                self._resolve(wait, answer, self._context_set(wait))
        return any(wait.decision for wait in waits)

    def _context_set(self, wait: WaitRow) -> Context | None:
        """By a call that a crash test cut off. Its operator knows all that the call did."""
        context = self.trial.contexts.get(wait.token) if self.trial.crashed else None
        return context if isinstance(context, Context) else None

    def _approve(
        self, wait: WaitRow, approved: bool, reason: str | None = None
    ) -> SandboxRun | None:
        """Returns the linked run, if it starts one."""
        outcome, reason = "approved" if approved else "rejected", decisions.checked_reason(reason)
        if wait.outlives:
            return self._follow(wait, self._decision(outcome, reason=reason))
        self._decide(wait, self._decision(outcome, reason=reason))
        return None

    def _signal(self, value: Any) -> e.Decision:
        data = decisions.checked_value(encode(value, "the value"))
        return self._decision("signalled", value=self._store(data))

    def _resolve(
        self, wait: WaitRow, answer: Happened | NotHappened, context: Report | None = None
    ) -> None:
        """A crash test answers with whatever a tool returned, so it may be a file, or large."""
        happened = isinstance(answer, Happened)
        result = answer.result if isinstance(answer, Happened) else None
        decisions.check_resolution(wait, result is not None or context is not None)
        if isinstance(result, Path):
            stored = e.Stored(file=self._environment.artifacts.put_file(self.id, result))
        else:
            stored = self._store_value(result)
        if isinstance(context, Context):
            fields = with_state(self._store_value(context.changes()), context.state_change())
        else:
            fields = None if context is None else self._store_value(context)
        outcome = "happened" if happened else "not_happened"
        self._decide(wait, self._decision(outcome, value=stored, context=fields))
        receipts = decisions.resolution_receipts(wait, happened, self._memory.now())
        self._memory.apply(Change(self.id, outgoing=receipts))

    def _decide(self, wait: WaitRow, decision: e.Decision) -> None:
        wait.decision = as_text(decision)
        self._memory.note(self.id, decision.outcome, **decisions.decision_detail(wait, decision))

    def _decision(self, outcome: Any, **fields: Any) -> e.Decision:
        return e.Decision(v=1, outcome=outcome, by=TESTER, at=self._memory.now(), **fields)

    def _store_value(self, value: Any) -> e.Stored:
        """With its type, where the engine would keep that."""
        agent = self._environment.agents.get(self._agent)
        if not (agent and agent.has_workflow):
            return self._store(encode(value, "the value"))
        if (packed := pack(value, "the value")).tree is None:
            return self._store(packed.json)
        shown, whole, secrets = stored_forms(packed)
        return structs.replace(self._store(shown), exact=self._store(whole), secrets=secrets)

    def _store(self, data: bytes) -> e.Stored:
        if len(data) > MAX_INLINE_BYTES:
            return e.Stored(artifact=self._environment.artifacts.put_bytes(self.id, data))
        return e.Stored(Raw(data))

    def _choose(self, choice: str, function: str | None = None) -> SandboxRun:
        detail = decisions.choice_detail(TESTER, function)
        decisions.check_choice(self.record, choice, self.status)
        self._memory.note(self.id, choice, **detail)
        return self._advance()._pass_key()

    def _require(self, *statuses: str) -> None:
        if self.status not in statuses:
            raise Conflict(f"The run is not {' or '.join(statuses)}: {self!r}")

    def _one(self, kind: str, name: str | None) -> WaitRow:
        waits = [wait for wait in self._open(kind) if name in (None, wait.token, wait.name)]
        if not waits:
            raise Conflict(f"No such {kind} is open: {self!r}")
        if len(waits) > 1:
            tokens = ", ".join(wait.token for wait in waits)
            raise Conflict(f"Several of the run's {kind}s are open. Name one of {tokens}.")
        return waits[0]
