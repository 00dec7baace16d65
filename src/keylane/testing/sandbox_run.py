"""One run in a sandbox: what it has come to, and what a test can do to it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, structs

from keylane.artifacts.store import Artifacts
from keylane.clock import SECOND, to_datetime
from keylane.errors import Conflict
from keylane.ids import new_run_id
from keylane.journal import entries as e
from keylane.journal.changes import Move, WaitRow, as_text
from keylane.journal.entries import Artifact
from keylane.journal.record import Record
from keylane.journal.recorder import Recorder
from keylane.journal.values import MAX_INLINE_BYTES, decode, encode
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.operations.audit import contents
from keylane.project.tools import Happened, NotHappened
from keylane.testing.host import Trial
from keylane.testing.script import Report, Script

if TYPE_CHECKING:
    from keylane.testing.sandbox import Sandbox

TESTER = "test"
MAX_EXECUTIONS = 10_000


class SandboxRun:
    """Each method acts as an operator would, lets the run go as far as it can, and returns it."""

    def __init__(
        self, sandbox: Sandbox, event: Event, payload: bytes, script: Script, trial: Trial
    ) -> None:
        self.id = event.run_id
        self.trial = trial
        self._agent = event.agent
        self._sandbox = sandbox
        self._memory = memory = sandbox.memory
        self._script = script
        self.due: int | None = None  # its next timer or deadline
        self._worker = 1
        admission = Admit(event=event, payload=Raw(payload), seq=0, state="ready", at=event.at)
        memory.journals[self.id].append(as_text(admission))

    def __repr__(self) -> str:
        detail = self.error or "; ".join(self.quarantine)
        return f"<run of {self.record.event.agent}: {self.status}{detail and ': '}{detail}>"

    @property
    def record(self) -> Record:
        return Record(self._memory.rows(self.id))

    @property
    def status(self) -> str:
        record = self.record
        if record.ended:
            return record.ended.status
        return "quarantined" if record.quarantine else "waiting"

    @property
    def output(self) -> Any:
        output = ended.output if (ended := self.record.ended) else e.NOTHING
        return decode(
            self._artifacts.read_bytes(output.artifact) if output.artifact else output.json
        )

    @property
    def error(self) -> str | None:
        return ended.error if (ended := self.record.ended) else None

    @property
    def quarantine(self) -> list[str]:
        return self.record.quarantine or []

    @property
    def elapsed(self) -> float:
        """Seconds by the sandbox's clock, from the event to the latest entry in the record."""
        record = self.record
        return (record.last_at - record.event.at) / SECOND

    @property
    def delivered(self) -> bool | None:
        """What the agent's deliverable check said, if it has run."""
        checks = [each["passed"] for each in self.receipts if each["kind"] == "deliverable"]
        return checks[-1] if checks else None

    @property
    def receipts(self) -> list[Report]:
        return [receipt for receipt in self._memory.receipts if receipt["run_id"] == self.id]

    @property
    def approvals(self) -> list[Report]:
        """The open ones."""
        return [_shown(wait) for wait in self._open("approval")]

    @property
    def steps(self) -> list[Report]:
        return list(self.show()["steps"])

    @property
    def effects(self) -> list[Report]:
        return list(self.show()["effects"])

    def show(self) -> Report:
        """The `context`, `steps`, `effects`, `waits` and `history` of `keylane runs show`."""
        rows = self._memory.rows(self.id)
        return contents(Record(rows), rows, self._memory.waits)

    def read(self, reference: Report) -> bytes:
        """The content of a file or a large value, from its reference in an output."""
        return self._artifacts.read_bytes(msgspec.convert(reference, Artifact))

    def approve(self, token: str | None = None, *, reason: str | None = None) -> SandboxRun:
        self._decide(self._one("approval", token), "approved", reason=reason)
        return self.go_on()

    def reject(self, token: str | None = None, *, reason: str | None = None) -> SandboxRun:
        self._decide(self._one("approval", token), "rejected", reason=reason)
        return self.go_on()

    def signal(self, name: str, value: Any = None) -> SandboxRun:
        """A signal that the run does not wait for yet is kept until it does."""
        self._require("waiting", "quarantined")
        if waits := [wait for wait in self._open("signal") if wait.name == name]:
            self._decide(waits[0], "signalled", value)
        else:
            self._memory.early_signals[self.id, name].append(self._decision("signalled", value))
        return self.go_on()

    def resolve(
        self, answer: Happened | NotHappened, operation_id: str | None = None
    ) -> SandboxRun:
        self._resolve(self._one("effect", operation_id), answer)
        return self.go_on()

    def wait(self, seconds: float | None = None) -> SandboxRun:
        """Let time pass: this long, or else until the next deadline or timer."""
        until = self.due if seconds is None else self._memory.now() + int(seconds * SECOND)
        while until and self.due and self.due <= until and self.status == "waiting":
            self._memory.skip_to(self.due)
            self.go_on(until if seconds is not None else None)
        self._memory.skip_to(until or 0)
        return self

    def cancel(self) -> SandboxRun:
        self._require("waiting", "quarantined")
        self._memory.note(self.id, "cancel", by=TESTER)
        recorder = Recorder(self.record, self._memory.now, None)
        self._memory.apply(recorder.take(recorder.record.spent, recorder.end("cancelled")))
        return self

    def migrate(self, function: str | None = None) -> SandboxRun:
        return self._choose("migrate", **({"function": function} if function else {}))

    def replan(self) -> SandboxRun:
        return self._choose("replan")

    def retry(self) -> SandboxRun:
        """Retry a failed run, or reopen a completed one. Returns the linked run."""
        self._require("failed", "completed")
        record, now = self.record, self._memory.now()
        event = structs.replace(record.event, run_id=new_run_id(), at=now, retry_of=self.id)
        payload = bytes(record.admission.payload)
        return SandboxRun(self._sandbox, event, payload, self._script, Trial()).go_on()

    def go_on(self, until: int | None = None) -> SandboxRun:
        """Execute until the run ends, or waits for an answer that the script does not have."""
        if self.status != "waiting":
            return self
        return self._execute(until)

    def _execute(self, until: int | None = None) -> SandboxRun:
        memory = self._memory
        for _ in range(MAX_EXECUTIONS):
            move = self._sandbox.host(self._agent, self.trial, self._worker).stay(self.id)
            if move is None:
                self._lose_worker()
                continue
            if not isinstance(move, Move) or move.quarantine:
                self.due = None
                return self
            self.due = move.due
            if self._answer():
                continue
            if memory.undecided(self.id) or not move.due or (until and move.due > until):
                return self
            memory.skip_to(move.due)
        raise AssertionError(f"The run was suspended {MAX_EXECUTIONS} times, and has not ended.")

    def _lose_worker(self) -> None:
        memory, last_seen = self._memory, self._memory.now()
        memory.skip_to(last_seen + int(self._sandbox.settings.lease_seconds * SECOND))
        memory.note(self.id, "lease_lost", worker=self._worker, last_seen=last_seen)
        self._worker += 1

    def _answer(self) -> bool:
        script, waits = self._script, self._memory.undecided(self.id)
        for wait in waits:
            if wait.kind == "signal" and wait.name in script.signals:
                self._decide(wait, "signalled", script.signals[wait.name])
            elif wait.kind == "approval" and (yes := script.approves(_shown(wait))) is not None:
                self._decide(wait, "approved" if yes else "rejected")
            elif wait.kind == "effect" and (answer := script.resolves(_shown(wait))):
                self._resolve(wait, answer)
        return any(wait.decision for wait in waits)

    def _resolve(self, wait: WaitRow, answer: Happened | NotHappened) -> None:
        if isinstance(answer, Happened):
            self._decide(wait, "happened", answer.result)
        else:
            self._decide(wait, "not_happened")

    def _decide(
        self, wait: WaitRow, outcome: str, value: Any = None, reason: str | None = None
    ) -> None:
        wait.decision = as_text(self._decision(outcome, value, reason))
        self._memory.note(self.id, outcome, by=TESTER, token=wait.token)

    def _decision(self, outcome: Any, value: Any, reason: str | None = None) -> e.Decision:
        if isinstance(value, Path):
            stored = e.Stored(file=self._artifacts.put_file(self.id, value))
        elif len(data := encode(value, "the value")) > MAX_INLINE_BYTES:
            stored = e.Stored(artifact=self._artifacts.put_bytes(self.id, data))
        else:
            stored = e.Stored(Raw(data))
        at = self._memory.now()
        return e.Decision(v=1, outcome=outcome, by=TESTER, at=at, reason=reason, value=stored)

    def _choose(self, choice: str, **detail: str) -> SandboxRun:
        self._require("quarantined")
        self._memory.note(self.id, choice, by=TESTER, **detail)
        return self._execute()

    def _require(self, *statuses: str) -> None:
        if self.status not in statuses:
            raise Conflict(f"The run is not {' or '.join(statuses)}: {self!r}")

    def _open(self, kind: str) -> list[WaitRow]:
        return [wait for wait in self._memory.undecided(self.id) if wait.kind == kind]

    def _one(self, kind: str, name: str | None) -> WaitRow:
        waits = [wait for wait in self._open(kind) if name in (None, wait.token, wait.name)]
        if not waits:
            raise Conflict(f"No such {kind} is open: {self!r}")
        if len(waits) > 1:
            tokens = ", ".join(wait.token for wait in waits)
            raise Conflict(f"Several of the run's {kind}s are open. Name one of {tokens}.")
        return waits[0]

    @property
    def _artifacts(self) -> Artifacts:
        return Artifacts(self._sandbox.settings)


def _shown(wait: WaitRow) -> Report:
    shown = {"resume_token": wait.token, "owner": wait.owner, **decode(wait.detail)}
    if wait.kind == "effect":
        return shown | {"operation_id": wait.name}
    return shown | {"deadline": to_datetime(wait.deadline or 0)}
